/* A model's tokenizer and chat format, and the tokens that end its answers. */
#pragma once

#include "text/chat.h"

#define FB_MAX_END_TOKENS 16 /* In one file. */

struct fb_codec {
    fb_tokenizer *tokenizer; /* NULL only with dummy weights. */
    fb_chat *chat;           /* NULL if the format is unknown, */
    fb_error chat_error;     /* for this reason. */
    int32_t end_tokens[2 * FB_MAX_END_TOKENS + 1];
    int32_t end_count;
};

/* fb_codec_open, for a folder. If `optional`, it may lack a tokenizer. */
fb_status fb_codec_read(const char *folder, bool optional, fb_codec **out, fb_error *err);

/* Fails if there is no tokenizer. */
fb_status fb_codec_require(const fb_codec *codec, fb_error *err);

bool fb_codec_ends(const fb_codec *codec, int32_t token);
