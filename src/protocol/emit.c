#include "protocol/emit.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>

#include "text/python_json.h"

static void emit_string(fb_buffer *out, fb_text text)
{
    fb_utf8_stream stream = {0};
    fb_buffer mended = {0};

    if (fb_utf8_valid_length(text) < text.length) {
        fb_utf8_stream_push(&stream, text, &mended);
        fb_utf8_stream_finish(&stream, &mended);
        out->failed |= mended.failed;
        text = fb_text_in(&mended);
    }
    fb_python_json_string(out, text);
    fb_buffer_free(&mended);
}

/* value / 10^places */
static void emit_decimal(fb_buffer *out, int64_t value, int places)
{
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    char digits[24], *end = digits + sizeof digits, *at = end;

    do {
        *--at = (char)('0' + rest % 10);
        if (--places == 0)
            *--at = '.';
    } while ((rest /= 10) || places >= 0);
    if (value < 0)
        *--at = '-';
    fb_buffer_add(out, at, (size_t)(end - at));
}

/* Nine digits give a float's bits back. JSON has no infinity; OpenAI writes -9999.
 * An answer may have millions, so the usual ones avoid printf. They are scaled by at most 10^12,
 * which is exact in a double, so their digits are the same as its. */
static void emit_logprob(fb_buffer *out, double value)
{
    int places = 0;
    int64_t digits;

    if (!isfinite(value))
        value = -9999;
    if (fabs(value) < 1e-4 || fabs(value) >= 1e8) {
        fb_buffer_printf(out, value == trunc(value) ? "%.1f" : "%.9g", value);
        return;
    }
    for (; fabs(value) < 1e8; places++)
        value *= 10;
    for (digits = llrint(value); places > 1 && digits % 10 == 0; places--)
        digits /= 10;
    emit_decimal(out, digits, places);
}

static void emit_argument(fb_buffer *out, char kind, va_list *args)
{
    const char *string;

    switch (kind) {
    case 's':
        string = va_arg(*args, const char *);
        if (string)
            emit_string(out, fb_text_of(string));
        else
            fb_buffer_puts(out, "null");
        break;
    case 't':
        emit_string(out, va_arg(*args, fb_text));
        break;
    case 'r':
        fb_buffer_puts(out, va_arg(*args, const char *));
        break;
    case 'd':
    case 'l':
        emit_decimal(out, kind == 'd' ? va_arg(*args, int) : va_arg(*args, int64_t), 0);
        break;
    case 'b':
        fb_buffer_puts(out, va_arg(*args, int) ? "true" : "false");
        break;
    case 'f':
        emit_logprob(out, va_arg(*args, double));
        break;
    default:
        assert(kind == ',');
        fb_buffer_add(out, ",", va_arg(*args, size_t) != 0);
    }
}

void fb_emit(fb_buffer *out, const char *pattern, ...)
{
    va_list args;

    va_start(args, pattern);
    while (*pattern) {
        char literal[64];
        size_t length = 0;

        for (; *pattern && *pattern != '%' && length < sizeof literal; pattern++)
            literal[length++] = (char)(*pattern == '\'' ? '"' : *pattern);
        if (length > 0) {
            fb_buffer_add(out, literal, length);
        } else {
            emit_argument(out, pattern[1], &args);
            pattern += 2;
        }
    }
    va_end(args);
}

void fb_emit_ids(fb_buffer *out, const int32_t *ids, size_t count)
{
    fb_emit(out, "[");
    for (size_t i = 0; i < count; i++)
        fb_emit(out, "%,%d", i, ids[i]);
    fb_emit(out, "]");
}
