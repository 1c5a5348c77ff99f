/* The matcher's phases, rollback and limits, the cache, and many threads on one grammar. */
#include <pthread.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "check.h"
#include "trial.h"

/* Ids below 256 are bytes. */
enum { END = 256, THINK, END_THINK, DSML, SILENT, SURE, BRACE_QUOTE, ALSO_SURE, SPACES, COUNT };
enum { WORDS = FB_CEIL_DIV(COUNT, 32) };

static const char prime[] = "{\"type\": \"object\", \"required\": [\"prime\"], "
                            "\"properties\": {\"prime\": {\"type\": \"boolean\"}}}";
static const fb_tool find = {.name = {"find", 4}};

static fb_token_index *vocabulary;

static fb_token_index *make_index(int first_byte)
{
    static const char *const words[] = {"",     "<think>", "</think>", "｜DSML｜", "",
                                        "Sure", "{\"",     "Sure",     "\n    "};
    fb_text tokens[COUNT] = {{0}};
    fb_token_index *index;
    char bytes[256];

    for (int id = first_byte; id < COUNT; id++) {
        if (id < END)
            bytes[id] = (char)id;
        tokens[id] = id < END ? (fb_text){&bytes[id], 1} : fb_text_of(words[id - END]);
    }
    assert_ok(fb_token_index_create(
        &(fb_token_list){tokens, NULL, COUNT, &(int32_t){END}, 1, THINK, END_THINK, DSML}, &index,
        &err));
    return index;
}

static fb_constraint form(fb_answer_kind answer, const char *source)
{
    return (fb_constraint){.answer = answer, .source = fb_text_of(source)};
}

static fb_matcher *start(fb_constraint constraint, fb_match_start where)
{
    fb_grammar *grammar;
    fb_matcher *matcher;

    assert_ok(fb_grammar_compile(&constraint, &grammar, &err));
    assert_ok(fb_matcher_create(grammar, vocabulary, where, &matcher, &err));
    fb_grammar_release(grammar);
    return matcher;
}

/* Also checks the mask against trial, and the verdict against the mask. */
static bool takes(fb_matcher *matcher, int32_t token)
{
    uint32_t mask[WORDS], expected[WORDS];
    bool allowed;

    assert_ok(fb_matcher_fill_mask(matcher, mask, &err));
    assert_ok(mask_by_trial(matcher, COUNT, expected, &err));
    assert_memory_equal(mask, expected, sizeof mask);
    assert_ok(fb_matcher_accept(matcher, token, &allowed, &err));
    assert_int_equal(allowed, mask_has(mask, token));
    return allowed;
}

/* A bar stands for the DSML token. */
static void feed(fb_matcher *matcher, const char *text)
{
    for (; *text; text++)
        if (!takes(matcher, *text == '|' ? DSML : (uint8_t)*text))
            fail_msg("refused at: %s", text);
}

static void test_the_constraint_starts_after_reasoning(void **state)
{
    fb_matcher *matcher = start(form(FB_ANSWER_JSON_SCHEMA, prime), FB_MATCH_FROM_REASONING);

    (void)state;
    feed(matcher, "91 = 7 * 13, so {\"prime\": 0} </think>");
    assert_false(takes(matcher, END));
    assert_true(takes(matcher, END_THINK));
    assert_false(takes(matcher, END_THINK));
    feed(matcher, "{\"prime\": false");
    assert_int_equal(fb_matcher_progress(matcher), FB_MATCH_OPEN);
    feed(matcher, "}");
    assert_int_equal(fb_matcher_progress(matcher), FB_MATCH_COMPLETE);
    assert_true(takes(matcher, END));
    assert_int_equal(fb_matcher_progress(matcher), FB_MATCH_ENDED);
    assert_false(takes(matcher, ' '));
    fb_matcher_free(matcher);
}

static void test_drafts_cross_the_end_of_reasoning(void **state)
{
    fb_matcher *matcher = start(form(FB_ANSWER_JSON_SCHEMA, prime), FB_MATCH_FROM_REASONING);

    (void)state;
    assert_true(takes(matcher, END_THINK));
    assert_false(takes(matcher, SURE));
    assert_true(takes(matcher, '{'));
    assert_false(takes(matcher, '{'));
    fb_matcher_rollback(matcher, 2);
    assert_true(takes(matcher, SURE));
    assert_true(takes(matcher, END_THINK));
    assert_true(takes(matcher, BRACE_QUOTE));
    feed(matcher, "prime\":true}");
    assert_true(takes(matcher, END));
    fb_matcher_free(matcher);
}

static void test_a_model_may_open_its_own_reasoning(void **state)
{
    fb_matcher *matcher = start(form(FB_ANSWER_REGEX, "(Sure)+"), FB_MATCH_FROM_OPENING);

    (void)state;
    assert_true(takes(matcher, ALSO_SURE));
    assert_false(takes(matcher, THINK));
    fb_matcher_rollback(matcher, 1);
    assert_true(takes(matcher, THINK));
    feed(matcher, "Hm.");
    assert_true(takes(matcher, END_THINK));
    assert_false(takes(matcher, 'H'));
    fb_matcher_free(matcher);
}

static void test_whitespace_is_bounded(void **state)
{
    static const int32_t favourites[] = {SPACES, '\n', ' ', '\t', '\r', END, '}'};
    fb_matcher *matcher =
        start(form(FB_ANSWER_JSON_SCHEMA, "{\"type\": \"object\", \"required\": [\"count\"], "
                                          "\"properties\": {\"count\": {\"type\": \"integer\"}}}"),
              FB_MATCH_FROM_CONTENT);
    const char *rest = "{\"count\":7";

    (void)state;
    for (int steps = 0; fb_matcher_progress(matcher) != FB_MATCH_ENDED; steps++) {
        size_t i = 0;

        assert_true(steps < 80);
        while (i < FB_COUNT(favourites) && !takes(matcher, favourites[i]))
            i++;
        if (i == FB_COUNT(favourites))
            assert_true(takes(matcher, *rest++));
    }
    fb_matcher_free(matcher);
}

static void test_a_block_is_held_once_it_opens(void **state)
{
    (void)state;
    for (int thinking = 0; thinking < 2; thinking++) {
        fb_matcher *matcher = start((fb_constraint){.tools = &find, .tool_count = 1},
                                    thinking ? FB_MATCH_FROM_REASONING : FB_MATCH_FROM_CONTENT);

        feed(matcher, "a < b |, so\n\n<");
        assert_true(takes(matcher, SILENT));
        assert_true(fb_matcher_allows_all(matcher));
        feed(matcher, "|");
        assert_false(fb_matcher_allows_all(matcher));
        assert_false(takes(matcher, END));
        feed(matcher, " calls>\n<| invoke name=\"");
        assert_false(takes(matcher, 'g'));
        feed(matcher, "find\">\n\n</");
        assert_false(takes(matcher, 0xFF));
        feed(matcher, "| invoke>\n</| calls>");
        assert_false(takes(matcher, '\n'));
        assert_true(takes(matcher, END));
        fb_matcher_free(matcher);
    }
}

static void test_a_required_call_follows_reasoning(void **state)
{
    fb_matcher *matcher = start(
        (fb_constraint){
            .tools = &find, .tool_count = 1, .call_required = true, .single_call = true},
        FB_MATCH_FROM_REASONING);

    (void)state;
    assert_false(takes(matcher, END));
    assert_true(takes(matcher, END_THINK));
    assert_false(takes(matcher, SURE));
    feed(matcher, "\n\n<| calls>\n<| invoke name=\"find\">\n\n</| invoke>\n<");
    assert_false(takes(matcher, DSML));
    fb_matcher_free(matcher);
}

/* Each count is a new state, so the chart outgrows its allowance several times on the way. */
static void test_rollback_outlives_collection(void **state)
{
    enum { LENGTH = 30000 };
    fb_matcher *matcher = start(form(FB_ANSWER_EBNF, "root ::= \"(\" x{30000} \")\"\nx ::= [a-z]"),
                                FB_MATCH_FROM_CONTENT);
    bool allowed;

    (void)state;
    feed(matcher, "(");
    for (int done = 0; done < LENGTH; done += 10) {
        int drafts = FB_MIN(FB_MATCHER_MAX_ROLLBACK, LENGTH - done);

        for (int i = 0; i < drafts; i++) {
            assert_ok(fb_matcher_accept(matcher, 'a', &allowed, &err));
            assert_true(allowed);
        }
        fb_matcher_rollback(matcher, (size_t)drafts - 10);
    }
    assert_false(takes(matcher, 'a'));
    feed(matcher, ")");
    fb_matcher_free(matcher);
}

static void test_dead_ends_and_limits_are_errors(void **state)
{
    fb_token_index *without_digits = make_index('A');
    fb_constraint digit = form(FB_ANSWER_REGEX, "\\d");
    fb_matcher *matcher;
    fb_grammar *grammar;
    uint32_t mask[WORDS];
    bool allowed;

    (void)state;
    assert_ok(fb_grammar_compile(&digit, &grammar, &err));
    assert_fails(fb_matcher_create(grammar, vocabulary, FB_MATCH_FROM_CALLS, &matcher, &err),
                 FB_INVALID, "no tools");
    assert_ok(fb_matcher_create(grammar, without_digits, FB_MATCH_FROM_CONTENT, &matcher, &err));
    assert_fails(fb_matcher_fill_mask(matcher, mask, &err), FB_INVALID, "dead end");
    fb_matcher_free(matcher);
    fb_grammar_release(grammar);
    fb_token_index_free(without_digits);

    matcher = start(form(FB_ANSWER_REGEX, "b(a?){1000000}"), FB_MATCH_FROM_CONTENT);
    assert_fails(fb_matcher_accept(matcher, 'b', &allowed, &err), FB_INVALID, "the limit of");
    fb_matcher_free(matcher);
}

static fb_grammar *cached(fb_grammar_cache *cache, fb_constraint constraint)
{
    fb_grammar *grammar;

    assert_ok(fb_grammar_cache_compile(cache, &constraint, &grammar, &err));
    return grammar;
}

static void test_the_cache_tells_constraints_apart(void **state)
{
    const fb_text one[] = {{"ab", 2}, {"c", 1}}, other[] = {{"a", 1}, {"bc", 2}};
    const fb_tool strict = {.name = find.name, .strict = true};
    const fb_constraint all[] = {
        form(FB_ANSWER_REGEX, "true"),
        form(FB_ANSWER_JSON_SCHEMA, "true"),
        {.answer = FB_ANSWER_CHOICE, .choices = one, .choice_count = 2},
        {.answer = FB_ANSWER_CHOICE, .choices = other, .choice_count = 2},
        {.tools = &find, .tool_count = 1},
        {.tools = &strict, .tool_count = 1},
        {.tools = &find, .tool_count = 1, .call_required = true},
        {.tools = &find, .tool_count = 1, .single_call = true},
    };
    fb_grammar *grammars[FB_COUNT(all)];
    fb_grammar_cache *cache;

    (void)state;
    assert_ok(fb_grammar_cache_create(1 << 20, &cache, &err));
    for (size_t i = 0; i < FB_COUNT(all); i++) {
        grammars[i] = cached(cache, all[i]);
        for (size_t k = 0; k < i; k++)
            assert_ptr_not_equal(grammars[i], grammars[k]);
    }
    for (size_t i = 0; i < FB_COUNT(all); i++) {
        assert_ptr_equal(cached(cache, all[i]), grammars[i]);
        fb_grammar_release(grammars[i]);
        fb_grammar_release(grammars[i]);
    }
    fb_grammar_cache_free(cache);
}

static void test_the_cache_drops_the_least_recently_used(void **state)
{
    fb_grammar *used, *unused, *again;
    fb_grammar_cache *cache;

    (void)state;
    assert_ok(fb_grammar_cache_create(4096, &cache, &err));
    used = cached(cache, form(FB_ANSWER_REGEX, "used"));
    unused = cached(cache, form(FB_ANSWER_REGEX, "unused"));
    for (int i = 0; i < 100; i++) {
        char source[] = {(char)('a' + i / 10), (char)('a' + i % 10), 0};

        fb_grammar_release(cached(cache, form(FB_ANSWER_REGEX, source)));
        again = cached(cache, form(FB_ANSWER_REGEX, "used"));
        assert_ptr_equal(again, used);
        fb_grammar_release(again);
    }
    again = cached(cache, form(FB_ANSWER_REGEX, "unused"));
    assert_ptr_not_equal(again, unused);
    fb_grammar_cache_free(cache);
    fb_grammar_release(again);
    fb_grammar_release(used);
    fb_grammar_release(unused);
}

typedef struct {
    fb_grammar_cache *cache;
    uint64_t digest; /* Of all the masks. Zero after a failure. */
} walker;

static void *walk(void *argument)
{
    const fb_constraint constraint =
        form(FB_ANSWER_JSON_SCHEMA,
             "{\"type\": \"array\", \"minItems\": 99, \"items\": {\"type\": \"string\", "
             "\"anyOf\": [{\"format\": \"date\"}, {\"pattern\": \"^\\\\p{Lu}$\"}]}}");
    walker *w = argument;
    fb_matcher *matcher = NULL;
    fb_grammar *grammar;
    unsigned seed = 1;
    bool going =
        fb_grammar_cache_compile(w->cache, &constraint, &grammar, NULL) == FB_OK &&
        fb_matcher_create(grammar, vocabulary, FB_MATCH_FROM_CONTENT, &matcher, NULL) == FB_OK;

    for (int step = 0; step < 2000 && going; step++) {
        int32_t token = rand_r(&seed) % COUNT;
        uint32_t mask[WORDS];

        going = fb_matcher_fill_mask(matcher, mask, NULL) == FB_OK;
        while (going && !mask_has(mask, token))
            token = (token + 1) % COUNT;
        for (int i = 0; i < WORDS && going; i++)
            w->digest = w->digest * 31 + mask[i];
        going = going && fb_matcher_accept(matcher, token, &going, NULL) == FB_OK && going;
    }
    w->digest = going ? w->digest : 0;
    fb_matcher_free(matcher);
    fb_grammar_release(grammar);
    return NULL;
}

static void test_threads_share_a_cache_and_a_grammar(void **state)
{
    enum { THREADS = 8 };
    walker walkers[THREADS], alone = {0};
    pthread_t threads[THREADS];

    (void)state;
    assert_ok(fb_grammar_cache_create(16 << 20, &alone.cache, &err));
    for (int round = 0; round < 2; round++) { /* They race to compile, then share one grammar. */
        for (int i = 0; i < THREADS; i++) {
            walkers[i] = (walker){.cache = alone.cache};
            assert_int_equal(pthread_create(&threads[i], NULL, walk, &walkers[i]), 0);
        }
        alone.digest = 0;
        walk(&alone);
        for (int i = 0; i < THREADS; i++)
            pthread_join(threads[i], NULL);
        assert_int_not_equal(alone.digest, 0);
        for (int i = 0; i < THREADS; i++)
            assert_int_equal(walkers[i].digest, alone.digest);
    }
    fb_grammar_cache_free(alone.cache);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_threads_share_a_cache_and_a_grammar),
        cmocka_unit_test(test_the_constraint_starts_after_reasoning),
        cmocka_unit_test(test_drafts_cross_the_end_of_reasoning),
        cmocka_unit_test(test_a_model_may_open_its_own_reasoning),
        cmocka_unit_test(test_whitespace_is_bounded),
        cmocka_unit_test(test_a_block_is_held_once_it_opens),
        cmocka_unit_test(test_a_required_call_follows_reasoning),
        cmocka_unit_test(test_rollback_outlives_collection),
        cmocka_unit_test(test_dead_ends_and_limits_are_errors),
        cmocka_unit_test(test_the_cache_tells_constraints_apart),
        cmocka_unit_test(test_the_cache_drops_the_least_recently_used),
    };
    int failures;

    vocabulary = make_index(0);
    failures = cmocka_run_group_tests(tests, NULL, NULL);
    fb_token_index_free(vocabulary);
    return failures;
}
