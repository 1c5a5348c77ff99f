/* Byte-level BPE, read from a Hugging Face tokenizer.json. */
#pragma once

#include "finback.h"
#include "text/utf8.h"

fb_status fb_tokens_add(fb_tokens *tokens, int32_t id, fb_error *err);

typedef struct fb_tokenizer fb_tokenizer;

/* `path` names the file. The caller owns *out, which is NULL on failure.
 * An open tokenizer is read-only, so threads may share it. */
fb_status fb_tokenizer_open(const char *path, fb_tokenizer **out, fb_error *err);
void fb_tokenizer_close(fb_tokenizer *tokenizer); /* Accepts NULL. */

/* Appends the ids of `text`, which must be UTF-8. On failure *out keeps its count.
 * A raw prompt takes FB_ENCODE_ADDED | FB_ENCODE_FRAMED, as `tokenizers` does by default. */
fb_status fb_tokenizer_encode(const fb_tokenizer *tokenizer, fb_text text, unsigned flags,
                              fb_tokens *out, fb_error *err);

typedef enum {
    FB_TOKEN_UNUSED,   /* No such id. Models often pad their vocabulary past the tokenizer's. */
    FB_TOKEN_ORDINARY, /* A piece of text. */
    FB_TOKEN_ADDED,    /* An added token that is shown when decoding, such as <think>. */
    FB_TOKEN_SPECIAL,  /* An added token marked special, such as EOS. */
} fb_token_kind;

int32_t fb_tokenizer_size(const fb_tokenizer *tokenizer); /* The highest id plus one. */

/* Both accept any id. The bytes live as long as the tokenizer; an unused id has none. */
fb_token_kind fb_token_kind_of(const fb_tokenizer *tokenizer, int32_t id);
fb_text fb_token_bytes(const fb_tokenizer *tokenizer, int32_t id);

/* The token with exactly these bytes, or -1. An added token wins over an ordinary one. */
int32_t fb_token_find(const fb_tokenizer *tokenizer, fb_text bytes);

/* Appends the tokens' text as valid UTF-8. An unused id is an error. */
fb_status fb_tokenizer_decode(const fb_tokenizer *tokenizer, const int32_t *ids, size_t count,
                              bool keep_special, fb_buffer *out, fb_error *err);
