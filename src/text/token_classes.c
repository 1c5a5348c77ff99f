#include "text/token_classes.h"

#include <string.h>
#include <utf8proc.h>

#include "base/error.h"
#include "text/bpe.h"
#include "text/unicode.h"

/* DeepSeek's normaliser shields a lone space from trimming by turning it into this, and back. */
#define SPACE_STAND_IN 0xE000

typedef struct {
    fb_buffer decomposed, folded, key;
} workspace;

/* Drops marks, lowers the case and makes each run of ASCII white space one space. */
static void fold(fb_text text, fb_buffer *out)
{
    bool in_space = false;

    for (const char *at = text.data; at < text.data + text.length;) {
        int32_t code = fb_utf8_next(&at);
        bool space = code == ' ' || code == '\t' || code == '\r' || code == '\n';

        if (fb_char_class(code) == FB_CHAR_MARK)
            continue;
        if (!space || !in_space)
            fb_utf8_add(out, space ? ' ' : utf8proc_tolower(code));
        in_space = space;
    }
}

/* Tokens with equal keys share a class. The key may borrow from the workspace. */
static fb_text key_of(fb_text token, bool added, workspace *work)
{
    fb_buffer_truncate(&work->decomposed, 0);
    fb_buffer_truncate(&work->folded, 0);
    fb_buffer_truncate(&work->key, 0);

    /* A part of a character has no text to fold, and keeps its spelling in tokenizer.json. */
    if (fb_utf8_valid_length(token) < token.length ||
        memmem(token.data, token.length, "\uFFFD", 3)) {
        if (added)
            return token;
        for (size_t i = 0; i < token.length; i++)
            fb_utf8_add(&work->key, fb_byte_to_letter((uint8_t)token.data[i]));
        return fb_text_in(&work->key);
    }

    fb_unicode_normalize(token, FB_NFKD, &work->decomposed);
    if (work->decomposed.length)
        fold(fb_text_in(&work->decomposed), &work->folded);

    fb_text text = fb_text_in(&work->folded);

    if (!fb_text_equal(text, fb_text_of(" ")))
        text = fb_utf8_trim(text, fb_char_is_space);
    if (text.length == 0)
        return token;
    for (const char *at = text.data; at < text.data + text.length;) {
        int32_t code = fb_utf8_next(&at);

        fb_utf8_add(&work->key, code == SPACE_STAND_IN ? ' ' : code);
    }
    return fb_text_in(&work->key);
}

fb_status fb_token_classes(const fb_tokenizer *tokenizer, int32_t vocab_size, int32_t *classes,
                           int32_t *class_count, fb_error *err)
{
    fb_string_table seen = {0};
    fb_status status = FB_OK;
    workspace work = {0};

    for (int32_t id = 0; id < vocab_size && status == FB_OK; id++) {
        bool added = fb_token_kind_of(tokenizer, id) != FB_TOKEN_ORDINARY;
        fb_text key = key_of(fb_token_bytes(tokenizer, id), added, &work);

        classes[id] = fb_string_table_add(&seen, key, (int32_t)seen.count);
        if (classes[id] < 0 || work.decomposed.failed || work.folded.failed || work.key.failed)
            status = fb_fail(err, FB_NO_MEMORY, "no memory for the token classes");
    }
    *class_count = (int32_t)seen.count;
    fb_string_table_free(&seen);
    fb_buffer_free(&work.decomposed);
    fb_buffer_free(&work.folded);
    fb_buffer_free(&work.key);
    return status;
}
