/* Constraints inside the engine: where they start, and how they meet drafts and batches. */
#include <jansson.h>
#include <math.h>

#include "engine/harness.h"

enum { END = 1, END_THINK = 501, BLOCK = 5 };

static const char prime_schema[] =
    "{\"type\": \"object\", \"properties\": {\"prime\": {\"type\": \"boolean\"}},"
    "\"required\": [\"prime\"], \"additionalProperties\": false}";

static void open_engine(int32_t threads)
{
    fb_options options = plain_options();

    options.no_speculation = false;
    options.threads = threads;
    reopen(&options);
}

static int32_t token_of(const char *text)
{
    fb_tokens tokens = {0};

    assert_ok(fb_encode(fb_engine_codec(engine), fb_text_of(text), 0, &tokens, &err));

    int32_t first = tokens.ids[0];

    free(tokens.ids);
    return first;
}

static fb_request constrained(bool thinking, fb_answer_kind kind, const char *source)
{
    static const fb_bias soon[] = {{END_THINK, 5}};
    fb_request request = chat_request("Is 91 prime?", thinking, 150);

    request.ignore_eos = false;
    request.biases = soon;
    request.bias_count = FB_COUNT(soon);
    request.constraint = (fb_constraint){.answer = kind, .source = fb_text_of(source)};
    return request;
}

static void assert_holds(const answer *result, const char *format, const char *key)
{
    json_t *value = json_loads(result->parts[FB_DELTA_CONTENT].data, 0, NULL);
    int field;

    assert_int_equal(result->end.finish, FB_FINISH_STOP);
    assert_int_equal(json_unpack(value, format, key, &field), 0);
    json_decref(value);
}

static void the_constraint_starts_after_the_reasoning(void **state)
{
    fb_request request;
    size_t reasoning_bytes = 0;

    (void)state;
    open_engine(1);
    request = constrained(true, FB_ANSWER_JSON_SCHEMA, prime_schema);
    request.n = 6;

    const answer *answers = complete(&request);

    for (int32_t i = 0; i < request.n; i++) {
        assert_holds(&answers[i], "{s:b!}", "prime");
        assert_null(strstr(answers[i].parts[FB_DELTA_REASONING].data, "prime"));
        reasoning_bytes += answers[i].parts[FB_DELTA_REASONING].length;
    }
    assert_true(reasoning_bytes > 0);
}

static int32_t after_thinking;

static void guess_after_thinking(void *user, int32_t position, int32_t count, int32_t *drafts,
                                 float *confidences)
{
    follow_script(user, position, count, drafts, confidences);
    for (int32_t i = 0; i + 1 < count; i++)
        drafts[i + 1] = drafts[i] == END_THINK ? after_thinking : drafts[i + 1];
}

static void drafts_that_cross_the_end_of_thinking_leave_no_trace(void **state)
{
    const char *const guesses[] = {"Sure", "{"};
    int32_t crossed = 0;

    (void)state;
    open_engine(1);

    fb_request request = constrained(true, FB_ANSWER_JSON_SCHEMA, prime_schema);

    for (request.seed = 0; request.seed < 4; request.seed++) {
        set_rig((fb_rig){.fixed = true});

        const answer *expected = complete(&request);

        /* The first token has no drafts, and then they come five to every six tokens. */
        crossed += expected->end.reasoning_tokens > 0 &&
                   (expected->end.reasoning_tokens - 1) % (BLOCK + 1) < BLOCK - 1;
        set_rig((fb_rig){.fixed = true, .fixed_drafts = BLOCK, .revise = guess_after_thinking});
        for (size_t i = 0; i < FB_COUNT(guesses); i++) {
            answer *drafted = submit(&request, NULL);

            after_thinking = token_of(guesses[i]);
            drafted->script = expected;
            drain();
            assert_same(drafted, expected, 1);
            assert_holds(drafted, "{s:b!}", "prime");
        }
    }
    assert_true(crossed > 0);
}

static void a_taste_for_whitespace_still_closes_the_object(void **state)
{
    (void)state;
    open_engine(1);

    const fb_bias biases[] = {{token_of(" "), 40}, {token_of("\n"), 40}, {token_of("}"), 20}};
    fb_request request =
        constrained(false, FB_ANSWER_JSON_SCHEMA,
                    "{\"type\": \"object\", \"properties\": {\"count\": {\"type\": \"integer\"}},"
                    "\"required\": [\"count\"], \"additionalProperties\": false}");

    request.biases = biases;
    request.bias_count = FB_COUNT(biases);
    request.max_tokens = 600;

    const answer *result = complete(&request);

    assert_holds(result, "{s:i!}", "count");
    assert_true(result->count < request.max_tokens / 2);
}

static void batches_drafts_and_threads_change_nothing(void **state)
{
    static const fb_text choices[] = {{"yes", 3}, {"no, it is not", 13}};
    const fb_tool tool = {.name = fb_text_of("test"), .parameters = fb_text_of(prime_schema)};

    (void)state;
    open_engine(1);

    fb_request requests[] = {
        constrained(true, FB_ANSWER_JSON_SCHEMA, prime_schema),
        constrained(false, FB_ANSWER_REGEX, "([a-z]{2,5} ){6}\\d+\\."),
        constrained(false, FB_ANSWER_EBNF, "root ::= \"(\" root \")\" root | [a-c]"),
        constrained(false, FB_ANSWER_JSON_OBJECT, NULL),
        constrained(true, FB_ANSWER_CHOICE, NULL),
        constrained(true, FB_ANSWER_FREE, NULL),
        constrained(false, FB_ANSWER_FREE, NULL),
    };
    const answer *expected[FB_COUNT(requests)];
    answer *answers[FB_COUNT(requests)];

    requests[2].max_tokens = requests[3].max_tokens = requests[6].max_tokens = 40;
    requests[4].constraint.choices = choices;
    requests[4].constraint.choice_count = FB_COUNT(choices);
    requests[5].constraint = (fb_constraint){
        .tools = &tool, .tool_count = 1, .call_required = true, .single_call = true};
    requests[5].format.tools = true;
    requests[5].max_tokens = 300;
    set_rig((fb_rig){.fixed = true});
    for (size_t i = 0; i < FB_COUNT(requests); i++)
        expected[i] = complete(&requests[i]);
    assert_int_equal(expected[5]->end.finish, FB_FINISH_TOOL_CALLS);
    assert_string_equal(expected[5]->parts[FB_DELTA_CALL].data, "test");

    open_engine(3);
    for (int scripted = 0; scripted <= 1; scripted++) {
        set_rig((fb_rig){.fixed = true,
                         .fixed_drafts = BLOCK,
                         .overlap = true,
                         .revise = scripted ? follow_script : NULL});
        for (size_t i = 0; i < FB_COUNT(requests); i++) {
            answers[i] = submit(&requests[i], NULL);
            answers[i]->script = expected[i];
        }
        drain();
        for (size_t i = 0; i < FB_COUNT(requests); i++)
            assert_same(answers[i], expected[i], 1);
    }
}

static void a_dead_end_fails_that_request_alone(void **state)
{
    (void)state;
    open_engine(1);

    const fb_bias ban = {token_of("7"), -INFINITY};
    fb_request stuck = constrained(false, FB_ANSWER_REGEX, "4567"), other = stuck;

    stuck.biases = &ban;

    const answer *failed = submit(&stuck, NULL), *result = complete(&other);

    assert_int_equal(failed->end.finish, FB_FINISH_ERROR);
    assert_non_null(strstr(failed->error.message, "no token can follow"));
    assert_string_equal(failed->parts[FB_DELTA_CONTENT].data, "456");
    assert_string_equal(result->parts[FB_DELTA_CONTENT].data, "4567");

    other.constraint.source = fb_text_of("(a");
    assert_fails(fb_submit(engine, &other, NULL, &err), FB_INVALID, "regex");
}

static void min_tokens_yield_only_to_a_complete_constraint(void **state)
{
    static const fb_bias eager = {END, 50};

    (void)state;
    open_engine(1);

    fb_request request = constrained(false, FB_ANSWER_REGEX, "7{1,6}");

    request.biases = &eager;
    assert_string_equal(complete(&request)->parts[FB_DELTA_CONTENT].data, "7");
    request.min_tokens = 4;
    assert_string_equal(complete(&request)->parts[FB_DELTA_CONTENT].data, "7777");
    request.min_tokens = 9;
    assert_string_equal(complete(&request)->parts[FB_DELTA_CONTENT].data, "777777");
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        on_tiny(the_constraint_starts_after_the_reasoning),
        on_both(drafts_that_cross_the_end_of_thinking_leave_no_trace, TINY),
        on_tiny(a_taste_for_whitespace_still_closes_the_object),
        on_both(batches_drafts_and_threads_change_nothing, TINY),
        on_tiny(a_dead_end_fails_that_request_alone),
        on_tiny(min_tokens_yield_only_to_a_complete_constraint),
    };

    return run_subject_tests(tests, argc, argv);
}
