/* What needs no oracle, or cannot pass through JSON. The rest is in tests/python. */
#include <pthread.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "check.h"
#include "text/chat.h"
#include "text/token_classes.h"

#define TINY "tests/data/tiny"

static int open_tiny(void **state)
{
    return fb_tokenizer_open(TINY "/tokenizer.json", (fb_tokenizer **)state, NULL);
}

static int close_tiny(void **state)
{
    fb_tokenizer_close(*state);
    return 0;
}

static void tokens_are_found_by_id_and_by_bytes(void **state)
{
    const fb_tokenizer *tokenizer = *state;

    assert_int_equal(fb_tokenizer_size(tokenizer), 512);
    for (int32_t id = 0; id < 512; id++)
        assert_int_equal(fb_token_find(tokenizer, fb_token_bytes(tokenizer, id)), id);
    assert_int_equal(fb_token_find(tokenizer, fb_text_of("<think>x")), -1);
    assert_int_equal(fb_token_find(tokenizer, fb_text_of(NULL)), -1);
    assert_int_equal(fb_token_kind_of(tokenizer, 1), FB_TOKEN_SPECIAL);
    assert_int_equal(fb_token_kind_of(tokenizer, 100), FB_TOKEN_ORDINARY);
    assert_int_equal(fb_token_kind_of(tokenizer, 500), FB_TOKEN_ADDED);
    assert_int_equal(fb_token_kind_of(tokenizer, -1), FB_TOKEN_UNUSED);
    assert_int_equal(fb_token_bytes(tokenizer, 512).length, 0);
}

static void invalid_utf8_is_refused(void **state)
{
    static const char *const texts[] = {"ab\xFF",         "ab\xC0\x80",         "ab\xE4\xB8",
                                        "ab\xED\xA0\x80", "ab\xF4\x90\x80\x80", "ab\xE0\x9F\x80"};
    fb_tokens tokens = {0};
    fb_chat *chat;

    assert_ok(fb_chat_open(TINY, *state, &chat, &err));
    for (size_t i = 0; i < FB_COUNT(texts); i++) {
        fb_message message = {.content = fb_text_of(texts[i])};
        fb_tool tool = {.name = fb_text_of("f"), .description = message.content};
        fb_conversation conversation = {.messages = &message, .message_count = 1};

        assert_fails(fb_tokenizer_encode(*state, message.content, FB_ENCODE_ADDED, &tokens, &err),
                     FB_INVALID, "offset 2");
        assert_fails(fb_chat_render(chat, &conversation, &tokens, NULL, NULL, &err), FB_INVALID,
                     "messages[0]: the text is not UTF-8");
        message.content = fb_text_of("Hi");
        conversation.tools = &tool;
        conversation.tool_count = 1;
        assert_fails(fb_chat_render(chat, &conversation, &tokens, NULL, NULL, &err), FB_INVALID,
                     "not UTF-8");
        assert_int_equal(tokens.count, 0);
    }
    fb_chat_close(chat);
    free(tokens.ids);
}

static void the_tiny_vocabulary_has_412_classes(void **state)
{
    int32_t classes[512], count;

    assert_ok(fb_token_classes(*state, 512, classes, &count, &err));
    assert_int_equal(count, 412);
    assert_int_equal(classes[fb_token_find(*state, fb_text_of(" the"))],
                     classes[fb_token_find(*state, fb_text_of("The"))]);
}

static void the_phase_follows_the_markers(void **state)
{
    static const struct {
        const char *text;
        fb_phase phase;
    } steps[] = {{"", FB_PHASE_OPENING},         {"<think>Hm.", FB_PHASE_REASONING},
                 {"</think>", FB_PHASE_CONTENT}, {"Yes.\n\n<", FB_PHASE_CONTENT},
                 {"｜DSML｜", FB_PHASE_CALLS},   {" calls>\n</｜DSML｜ calls>", FB_PHASE_AFTER}};
    fb_parser_options options = {.format = {FB_PHASE_OPENING, .reasoning = true, .tools = true}};
    fb_tokens tokens = {0};
    fb_parser *parser;
    fb_deltas deltas;

    assert_ok(fb_parser_open(*state, &options, &parser, &err));
    for (size_t i = 0, pushed = 0; i < FB_COUNT(steps); i++) {
        assert_ok(
            fb_tokenizer_encode(*state, fb_text_of(steps[i].text), FB_ENCODE_ADDED, &tokens, &err));
        for (; pushed < tokens.count; pushed++)
            assert_ok(fb_parser_push(parser, tokens.ids[pushed], &deltas, &err));
        assert_int_equal(fb_parser_phase(parser), steps[i].phase);
    }
    fb_parser_close(parser);
    free(tokens.ids);
}

typedef struct {
    const fb_tokenizer *tokenizer;
    pthread_t thread;
    fb_tokens tokens;
} worker;

static void *encode_often(void *argument)
{
    worker *self = argument;

    for (int i = 0; i < 2000; i++)
        fb_tokenizer_encode(self->tokenizer, fb_text_of("The thing, 12345 我的<think> é\n\n"),
                            FB_ENCODE_ADDED, &self->tokens, NULL);
    return NULL;
}

static void threads_share_a_tokenizer(void **state)
{
    worker alone = {.tokenizer = *state}, workers[4] = {alone, alone, alone, alone};

    encode_often(&alone);
    assert_true(alone.tokens.count > 2000);
    for (size_t i = 0; i < FB_COUNT(workers); i++)
        assert_int_equal(pthread_create(&workers[i].thread, NULL, encode_often, &workers[i]), 0);
    for (size_t i = 0; i < FB_COUNT(workers); i++) {
        pthread_join(workers[i].thread, NULL);
        assert_int_equal(workers[i].tokens.count, alone.tokens.count);
        assert_memory_equal(workers[i].tokens.ids, alone.tokens.ids,
                            alone.tokens.count * sizeof(int32_t));
        free(workers[i].tokens.ids);
    }
    free(alone.tokens.ids);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(tokens_are_found_by_id_and_by_bytes),
        cmocka_unit_test(invalid_utf8_is_refused),
        cmocka_unit_test(the_tiny_vocabulary_has_412_classes),
        cmocka_unit_test(the_phase_follows_the_markers),
        cmocka_unit_test(threads_share_a_tokenizer),
    };

    return cmocka_run_group_tests(tests, open_tiny, close_tiny);
}
