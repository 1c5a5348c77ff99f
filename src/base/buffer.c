#include "base/buffer.h"

#include <assert.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

bool fb_grow(void *array, size_t *capacity, size_t count, size_t item_size)
{
    void *items;

    if (count <= *capacity)
        return true;
    count = FB_MAX(count, FB_MAX(2 * *capacity, 8));
    memcpy(&items, array, sizeof items);
    items = reallocarray(items, count, item_size);
    if (!items)
        return false;
    memcpy(array, &items, sizeof items);
    *capacity = count;
    return true;
}

static bool reserve(fb_buffer *buffer, size_t more)
{
    size_t needed = buffer->length + more + 1;

    if (needed > buffer->capacity && !buffer->failed)
        buffer->failed = !FB_GROW(buffer->data, buffer->capacity, needed);
    return !buffer->failed;
}

void fb_buffer_add(fb_buffer *buffer, const void *bytes, size_t length)
{
    if (!reserve(buffer, length))
        return;
    if (length)
        memcpy(buffer->data + buffer->length, bytes, length);
    buffer->length += length;
    buffer->data[buffer->length] = '\0';
}

void fb_buffer_puts(fb_buffer *buffer, const char *text)
{
    fb_buffer_add(buffer, text, strlen(text));
}

void fb_buffer_printf(fb_buffer *buffer, const char *format, ...)
{
    va_list args;
    char *text;
    int length;

    va_start(args, format);
    length = vasprintf(&text, format, args);
    va_end(args);
    if (length < 0) {
        buffer->failed = true;
        return;
    }
    fb_buffer_add(buffer, text, (size_t)length);
    free(text);
}

void fb_buffer_add_choices(fb_buffer *buffer, const char *const *words)
{
    for (size_t i = 0; words[i]; i++)
        fb_buffer_printf(buffer, "%s%s", i == 0 ? "" : words[i + 1] ? ", " : " or ", words[i]);
}

void fb_buffer_truncate(fb_buffer *buffer, size_t length)
{
    assert(length <= buffer->length);
    buffer->length = length;
    if (buffer->data)
        buffer->data[length] = '\0';
}

void fb_buffer_free(fb_buffer *buffer)
{
    free(buffer->data);
    *buffer = (fb_buffer){0};
}
