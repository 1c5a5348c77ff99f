/* A cache hit from any tier gives the bits of a cold run. */
#include "engine/harness.h"

enum { LENGTH = 700, WHOLE_PAGES = 640 };

static fb_options caching_options(void)
{
    fb_options options = plain_options();

    options.no_speculation = options.no_prefix_caching = false;
    return options;
}

static void open_drafting(const fb_options *options)
{
    reopen(options);
    set_rig((fb_rig){.fixed = true, .fixed_drafts = 5, .overlap = true});
}

/* Under a salt of its own, so that it finds nothing and leaves nothing that others find. */
static const answer *complete_cold(fb_request request)
{
    static int32_t salt;
    const answer *cold;

    salt++;
    request.cache_salt = (fb_text){(const char *)&salt, sizeof salt};
    cold = complete(&request);
    assert_int_equal(cold->end.cached_tokens, 0);
    return cold;
}

static int32_t cached_in_same(const fb_request *request, const answer *expected)
{
    const answer *result = complete(request);

    assert_same(result, expected, 1);
    return result->end.cached_tokens;
}

static fb_request with_new_ending(const fb_request *request, int32_t kept, int32_t added)
{
    int32_t *tokens = random_tokens(kept + added);

    memcpy(tokens, request->prompt, kept * sizeof *tokens);
    return request_for(tokens, kept + added, request->max_tokens);
}

static void a_hit_restores_the_windows(void **state)
{
    static const int32_t cuts[] = {127, 128, 129, 257};
    fb_options options = caching_options();

    (void)state;
    options.max_num_seqs = 1;
    open_drafting(&options);

    fb_request a = request_for(random_tokens(LENGTH), LENGTH, 8), b = with_new_ending(&a, 0, 300);
    const answer *first = complete(&a);

    complete(&b);
    assert_int_equal(cached_in_same(&a, first), WHOLE_PAGES);
    for (size_t i = 0; i < FB_COUNT(cuts); i++) {
        fb_request cut = with_new_ending(&a, cuts[i], 9);

        cached_in_same(&cut, complete_cold(cut));
    }
}

/* Here the pages reach further back than the windows' replay, and no snapshot is at the branch.
 * Of two requests that arrive together, only the first replays. */
static void pages_alone_resume_exactly(void **state)
{
    fb_options options = caching_options();

    (void)state;
    options.max_model_len = 2048;
    open_drafting(&options);

    fb_request a = request_for(random_tokens(1800), 1800, 6), b = with_new_ending(&a, 1500, 21);
    fb_request c = with_new_ending(&a, 1510, 4);

    complete(&a);

    const answer *cold = complete_cold(b), *first = submit(&b, NULL), *second = complete(&c);

    drain();
    assert_in_range(first->end.cached_tokens, 1, 1407);
    assert_same(first, cold, 1);
    assert_int_equal(second->end.cached_tokens, 1408);
    assert_same(second, complete_cold(c), 1);
    assert_int_equal(cached_in_same(&b, cold), 1408);
}

static void each_tier_gives_the_cold_bits(void **state)
{
    fb_options options = caching_options();

    (void)state;
    options.no_host_cache = false;
    options.host_cache_bytes = 16 << 20;
    open_drafting(&options);

    fb_request request = request_for(random_tokens(LENGTH), LENGTH, 12);
    const answer *cold = complete(&request);

    fb_rig_evict(engine, false);
    assert_int_equal(cached_in_same(&request, cold), WHOLE_PAGES);
    assert_int_equal(fb_engine_stats(engine).host_tokens, WHOLE_PAGES);

    options.kv_store = test_folder();
    open_drafting(&options);
    assert_int_equal(cached_in_same(&request, cold), 0);
    open_drafting(&options);
    assert_int_equal(cached_in_same(&request, cold), WHOLE_PAGES);
    assert_int_equal(fb_engine_stats(engine).store_tokens, WHOLE_PAGES);
}

static void other_weights_miss_in_the_store(void **state)
{
    fb_options options = caching_options();

    (void)state;
    options.kv_store = test_folder();
    reopen(&options);

    fb_request request = request_for(random_tokens(130), 130, 1);

    complete(&request);
    options.dummy_weights = true;
    for (int32_t run = 0; run < 2; run++) {
        reopen(&options);
        assert_int_equal(complete(&request)->end.cached_tokens, 128 * run);
    }
}

static void a_prefix_that_arrives_together_is_computed_once(void **state)
{
    fb_options options = caching_options();

    (void)state;
    open_drafting(&options);

    fb_request a = request_for(random_tokens(400), 400, 5), b = with_new_ending(&a, 300, 150);

    a.n = 3;

    const answer *samples = submit(&a, NULL), *sibling = complete(&b);

    assert_int_equal(samples[0].end.cached_tokens, 0);
    assert_int_equal(samples[1].end.cached_tokens, 384);
    assert_int_equal(samples[2].end.cached_tokens, 384);
    assert_int_equal(sibling->end.cached_tokens, 256);
    options.no_prefix_caching = true;
    reopen(&options);
    assert_same(samples, complete(&a), a.n);
    assert_same(sibling, complete(&b), 1);
}

/* There are more samples than seats, and the first is gone before the last start. */
static void samples_run_their_prompt_once(void **state)
{
    enum { SAMPLES = 9 };
    static const int32_t lengths[] = {100, 101, 128, 255, 300};
    fb_options options = plain_options();
    fb_request requests[FB_COUNT(lengths)];
    const answer *expected[FB_COUNT(lengths)];

    (void)state;
    reopen(&options);
    for (size_t i = 0; i < FB_COUNT(lengths); i++) {
        requests[i] = request_for(random_tokens(lengths[i]), lengths[i], 4);
        requests[i].n = SAMPLES;
        requests[i].prompt_logprobs = i == 1 ? 1 : -1;
        expected[i] = complete(&requests[i]);
    }
    options = caching_options();
    options.max_num_seqs = 4;
    for (int32_t drafts = 0; drafts <= 5; drafts += 5) {
        reopen(&options);
        set_rig((fb_rig){.fixed = true, .fixed_drafts = drafts, .overlap = true});
        for (size_t i = 0; i < FB_COUNT(lengths); i++) {
            const answer *samples = submit(&requests[i], NULL);
            int32_t rows = 0, own = 2 - lengths[i] % 2, decoded = requests[i].max_tokens - 1;

            for (; fb_wait(engine, 0); rows += fb_rig_rows(engine))
                step_once();
            assert_same(samples, expected[i], SAMPLES);
            if (drafts == 0)
                assert_int_equal(rows, lengths[i] + (SAMPLES - 1) * own + SAMPLES * decoded);
        }
    }
}

static const char *random_words(int32_t count)
{
    char *text = test_alloc(count, 2);

    for (int32_t i = 0; i < count; i++) {
        text[2 * i] = (char)('a' + test_random(26));
        text[2 * i + 1] = ' ';
    }
    return text;
}

static const answer *reply_to(const fb_message *messages, size_t count)
{
    static const fb_bias end_thinking = {501, 4};
    fb_conversation conversation = {.messages = messages, .message_count = count};
    fb_request request = request_for(NULL, 0, 24);
    fb_tokens prompt = {0};
    const answer *reply;

    conversation.tools = &(fb_tool){.name = fb_text_of("look")}; /* So that reasoning is kept. */
    conversation.tool_count = 1;
    assert_ok(fb_render(fb_engine_codec(engine), &conversation, &prompt, &request.format, &err));
    request.prompt = prompt.ids;
    request.prompt_count = prompt.count;
    request.biases = &end_thinking;
    request.bias_count = 1;
    reply = complete(&request);
    free(prompt.ids);
    return reply;
}

static void an_agent_reuses_its_conversation(void **state)
{
    enum { TURNS = 10, SYSTEM_WORDS = 15000, TURN_WORDS = 40 };
    fb_options options = caching_options();
    fb_message messages[2 * TURNS + 1] = {
        {.role = FB_ROLE_SYSTEM, .content = fb_text_of(random_words(SYSTEM_WORDS))}};

    (void)state;
    options.max_model_len = 32768;
    options.max_num_seqs = 1;
    reopen(&options);
    for (int sends_reasoning = 0; sends_reasoning <= 1; sends_reasoning++) {
        int32_t before = 0;

        for (size_t count = 1; count < FB_COUNT(messages); count += 2) {
            messages[count] = (fb_message){.content = fb_text_of(random_words(TURN_WORDS))};

            const answer *reply = reply_to(messages, count + 1);
            const fb_buffer *parts = reply->parts;

            assert_true(reply->end.cached_tokens >= 0.95 * before);
            before = reply->end.prompt_tokens;
            messages[count + 1] = (fb_message){
                .role = FB_ROLE_ASSISTANT,
                .content = fb_text_of(parts[FB_DELTA_CONTENT].data),
                .reasoning = fb_text_of(sends_reasoning ? parts[FB_DELTA_REASONING].data : NULL)};
        }
        print_message("the last prompt has %d tokens\n", before);
        assert_true(before >= 20000);
    }
    for (int question = 0; question < 3; question++) {
        messages[1].content = fb_text_of(random_words(TURN_WORDS));

        const answer *reply = reply_to(messages, 2);

        assert_true(reply->end.cached_tokens >= 0.95 * reply->end.prompt_tokens);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        on_both(a_hit_restores_the_windows, TINY),
        on_both(a_hit_restores_the_windows, DENSE),
        on_both(pages_alone_resume_exactly, TINY),
        on_both(each_tier_gives_the_cold_bits, TINY),
        on_both(each_tier_gives_the_cold_bits, DENSE),
        on_tiny(other_weights_miss_in_the_store),
        on_both(a_prefix_that_arrives_together_is_computed_once, TINY),
        on_both(a_prefix_that_arrives_together_is_computed_once, DENSE),
        on_both(samples_run_their_prompt_once, TINY),
        on_both(samples_run_their_prompt_once, DENSE),
        subject_test(an_agent_reuses_its_conversation, SHALLOW, CPU),
    };

    return run_subject_tests(tests, argc, argv);
}
