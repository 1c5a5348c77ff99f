/* Spans of bytes, and UTF-8. */
#pragma once

#include <jansson.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/buffer.h"
#include "finback.h"

bool fb_text_equal(fb_text a, fb_text b);
bool fb_text_starts_with(fb_text text, const char *prefix);
bool fb_text_ends_with(fb_text text, const char *suffix);

static inline fb_text fb_text_in(const fb_buffer *buffer)
{
    return (fb_text){buffer->data, buffer->length};
}

/* Anything but a string gives the empty text. */
static inline fb_text fb_text_of_json(const json_t *string)
{
    return (fb_text){json_string_value(string), json_string_length(string)};
}

static inline fb_text fb_text_slice(fb_text text, size_t from, size_t to)
{
    return (fb_text){from ? text.data + from : text.data, to - from};
}

/* How many bytes at the start are whole, valid characters. */
size_t fb_utf8_valid_length(fb_text text);
fb_status fb_utf8_check(fb_text text, fb_error *err);

/* Reads the character at *at, which must be valid, and steps over it. */
static inline int32_t fb_utf8_next(const char **at)
{
    const uint8_t *bytes = (const uint8_t *)*at;
    int32_t code = bytes[0];
    int length = 1;

    if (code >= 0x80) {
        length = 2 + (code >= 0xE0) + (code >= 0xF0);
        code &= 0x7F >> length;
        for (int i = 1; i < length; i++)
            code = code << 6 | (bytes[i] & 0x3F);
    }
    *at += length;
    return code;
}

void fb_utf8_add(fb_buffer *out, int32_t code);

/* Valid UTF-8 without the characters at its ends that `drop` accepts. */
fb_text fb_utf8_trim(fb_text text, bool (*drop)(int32_t code));

typedef struct {
    size_t line, column; /* From 1. Columns count characters. */
} fb_text_place;

fb_text_place fb_utf8_place(fb_text text, size_t offset);

/* Turns bytes that arrive in pieces into valid UTF-8. Starts zeroed. An unfinished character waits
 * here for its next piece; bytes that can never form one become U+FFFD, as in Python. */
typedef struct {
    uint8_t bytes[4], count;
} fb_utf8_stream;

void fb_utf8_stream_push(fb_utf8_stream *stream, fb_text bytes, fb_buffer *out);
void fb_utf8_stream_finish(fb_utf8_stream *stream, fb_buffer *out);
