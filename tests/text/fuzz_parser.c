/* libFuzzer target for the output parser. Run it in the repository's root.
 *
 * The first two bytes choose the options. Each later byte is a byte token, a marker, or a whole
 * tag, so that the fuzzer reaches the inside of a calls block at once. */
#include <assert.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "text/parser.h"

static const char *const tags[] = {
    FB_THINK,
    FB_END_THINK,
    FB_DSML,
    "<" FB_DSML " calls>\n",
    "<" FB_DSML " invoke name=\"",
    "<" FB_DSML " parameter name=\"",
    "\" string=\"true\">",
    "\" string=\"false\">",
    "</" FB_DSML " parameter>\n",
    "</" FB_DSML " invoke>\n",
    "</" FB_DSML " calls>",
    "<｜end▁of▁sentence｜>",
};

#define FIRST_TAG (256 - FB_COUNT(tags))

static fb_tokenizer *tokenizer;
static fb_tokens meanings[256];

static void require(fb_status status)
{
    if (status != FB_OK)
        abort();
}

static void prepare(void)
{
    require(fb_tokenizer_open("tests/data/tiny/tokenizer.json", &tokenizer, NULL));
    for (size_t byte = 0; byte < FIRST_TAG; byte++)
        require(fb_tokens_add(&meanings[byte],
                              fb_token_find(tokenizer, (fb_text){&(char){(char)byte}, 1}), NULL));
    for (size_t i = 0; i < FB_COUNT(tags); i++)
        require(fb_tokenizer_encode(tokenizer, fb_text_of(tags[i]), FB_ENCODE_ADDED,
                                    &meanings[FIRST_TAG + i], NULL));
}

/* Deltas are valid UTF-8, come in the order of an answer's parts, and name their calls in turn. */
static void check(fb_deltas deltas, int *part, int32_t *calls)
{
    for (size_t i = 0; i < deltas.count; i++) {
        const fb_delta *delta = &deltas.items[i];
        int now = delta->kind == FB_DELTA_REASONING ? 0 : delta->kind == FB_DELTA_CONTENT ? 1 : 2;

        *calls += delta->kind == FB_DELTA_CALL;
        assert(fb_utf8_valid_length(delta->text) == delta->text.length);
        assert(delta->text.length > 0 || delta->kind == FB_DELTA_CALL);
        assert(now >= *part);
        assert(now < 2 || (*calls > 0 && delta->call == *calls - 1));
        *part = now;
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const fb_text stops[] = {{"aab", 3}, {"\n<x", 3}, {"é\n", 3}};
    fb_parser *parser;
    fb_deltas deltas;
    int32_t calls = 0;
    int part = 0;

    if (!tokenizer)
        prepare();
    if (size < 2)
        return 0;

    fb_parser_options options = {
        .format = {.start = data[0] % (FB_PHASE_OPENING + 1),
                   .trim_newlines = data[1] & 1,
                   .reasoning = data[1] & 2,
                   .tools = data[1] & 4,
                   .keep_special = data[1] & 8},
        .keep_stop = data[1] & 16,
        .min_tokens = data[1] & 32,
        .stops = stops,
        .stop_count = data[1] >> 6,
    };

    require(fb_parser_open(tokenizer, &options, &parser, NULL));
    for (size_t i = 2; i < size; i++) {
        for (size_t j = 0; j < meanings[data[i]].count; j++) {
            require(fb_parser_push(parser, meanings[data[i]].ids[j], &deltas, NULL));
            check(deltas, &part, &calls);
        }
    }
    require(fb_parser_finish(parser, &deltas, NULL));
    check(deltas, &part, &calls);
    assert((fb_parser_end(parser, false) == FB_ANSWER_TOOL_CALLS) == (calls > 0));
    fb_parser_close(parser);
    return 0;
}
