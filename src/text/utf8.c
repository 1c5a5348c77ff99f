#include "text/utf8.h"

#include <string.h>
#include <utf8proc.h>

#include "base/error.h"

#define REPLACEMENT 0xFFFD

fb_text fb_text_of(const char *string)
{
    return (fb_text){string, string ? strlen(string) : 0};
}

bool fb_text_equal(fb_text a, fb_text b)
{
    return a.length == b.length && (a.length == 0 || memcmp(a.data, b.data, a.length) == 0);
}

bool fb_text_starts_with(fb_text text, const char *prefix)
{
    fb_text part = fb_text_of(prefix);

    return text.length >= part.length && fb_text_equal(fb_text_slice(text, 0, part.length), part);
}

bool fb_text_ends_with(fb_text text, const char *suffix)
{
    fb_text part = fb_text_of(suffix);

    return text.length >= part.length &&
           fb_text_equal(fb_text_slice(text, text.length - part.length, text.length), part);
}

/* The length of the character that starts with this byte, or 0 if none does. */
static size_t length_from_lead(uint8_t lead)
{
    if (lead < 0x80)
        return 1;
    return lead < 0xC2 || lead > 0xF4 ? 0 : 2 + (size_t)(lead >= 0xE0) + (size_t)(lead >= 0xF0);
}

/* The second byte's range rules out overlong forms, surrogates and codes past U+10FFFF. */
static bool continues(uint8_t lead, size_t index, uint8_t byte)
{
    uint8_t low = 0x80, high = 0xBF;

    if (index == 1) {
        low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : low;
        high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : high;
    }
    return byte >= low && byte <= high;
}

size_t fb_utf8_valid_length(fb_text text)
{
    const uint8_t *bytes = (const uint8_t *)text.data;
    size_t at = 0;

    while (at < text.length) {
        size_t length = length_from_lead(bytes[at]);

        if (length == 0 || length > text.length - at)
            return at;
        for (size_t i = 1; i < length; i++)
            if (!continues(bytes[at], i, bytes[at + i]))
                return at;
        at += length;
    }
    return at;
}

fb_status fb_utf8_check(fb_text text, fb_error *err)
{
    size_t valid = fb_utf8_valid_length(text);

    if (valid == text.length)
        return FB_OK;
    return fb_fail(err, FB_INVALID, "the text is not UTF-8: byte 0x%02X at offset %zu",
                   (uint8_t)text.data[valid], valid);
}

fb_text_place fb_utf8_place(fb_text text, size_t offset)
{
    fb_text_place place = {1, 1};

    for (size_t i = 0; i < offset; i++) {
        if (text.data[i] == '\n')
            place = (fb_text_place){place.line + 1, 1};
        else
            place.column += (text.data[i] & 0xC0) != 0x80;
    }
    return place;
}

void fb_utf8_add(fb_buffer *out, int32_t code)
{
    uint8_t bytes[4];

    fb_buffer_add(out, bytes, (size_t)utf8proc_encode_char(code, bytes));
}

fb_text fb_utf8_trim(fb_text text, bool (*drop)(int32_t code))
{
    size_t from = 0, to = 0;

    for (size_t at = 0; at < text.length;) {
        const char *next = text.data + at;
        bool kept = !drop(fb_utf8_next(&next));

        if (kept && to == 0)
            from = at;
        at = (size_t)(next - text.data);
        if (kept)
            to = at;
    }
    return fb_text_slice(text, from, to);
}

static void push_byte(fb_utf8_stream *stream, uint8_t byte, fb_buffer *out)
{
    if (stream->count && !continues(stream->bytes[0], stream->count, byte))
        fb_utf8_stream_finish(stream, out);
    stream->bytes[stream->count++] = byte;

    size_t length = length_from_lead(stream->bytes[0]);

    if (length == 0) {
        fb_utf8_stream_finish(stream, out);
    } else if (length == stream->count) {
        fb_buffer_add(out, stream->bytes, length);
        stream->count = 0;
    }
}

void fb_utf8_stream_push(fb_utf8_stream *stream, fb_text bytes, fb_buffer *out)
{
    size_t at = stream->count ? 0 : fb_utf8_valid_length(bytes);

    fb_buffer_add(out, bytes.data, at);
    for (; at < bytes.length; at++)
        push_byte(stream, (uint8_t)bytes.data[at], out);
}

void fb_utf8_stream_finish(fb_utf8_stream *stream, fb_buffer *out)
{
    if (stream->count)
        fb_utf8_add(out, REPLACEMENT);
    stream->count = 0;
}
