#include "protocol/emit.h"

#include <assert.h>
#include <math.h>
#include <stdarg.h>
#include <string.h>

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

static void emit_integer(fb_buffer *out, int64_t value)
{
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    char digits[20], *end = digits + sizeof digits, *at = end;

    do
        *--at = (char)('0' + rest % 10);
    while (rest /= 10);
    if (value < 0)
        *--at = '-';
    fb_buffer_add(out, at, (size_t)(end - at));
}

/* Nine digits give a float's bits back. JSON has no infinity; OpenAI writes -9999. */
static void emit_logprob(fb_buffer *out, double value)
{
    if (!isfinite(value))
        value = -9999;
    fb_buffer_printf(out, value == trunc(value) ? "%.1f" : "%.9g", value);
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
        emit_integer(out, kind == 'd' ? va_arg(*args, int) : va_arg(*args, int64_t));
        break;
    case 'b':
        fb_buffer_puts(out, va_arg(*args, int) ? "true" : "false");
        break;
    case 'f':
        emit_logprob(out, va_arg(*args, double));
        break;
    default:
        assert(kind == ',');
        fb_buffer_puts(out, va_arg(*args, size_t) ? "," : "");
    }
}

void fb_emit(fb_buffer *out, const char *template, ...)
{
    va_list args;

    va_start(args, template);
    while (*template) {
        size_t start = out->length, length = strcspn(template, "%");

        fb_buffer_add(out, template, length);
        for (size_t at = start; at < out->length; at++)
            if (out->data[at] == '\'')
                out->data[at] = '"';
        template += length;
        if (*template) {
            emit_argument(out, template[1], &args);
            template += 2;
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
