#include "batch/lines.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"

enum { READ_BYTES = 1 << 18 };

/* Reads on, keeping the bytes from `start`. *got is 0 at the end of the file. */
static fb_status refill(fb_lines *lines, size_t *got, fb_error *err)
{
    size_t held = lines->end - lines->start;

    if (!FB_GROW(lines->bytes, lines->capacity, held + READ_BYTES))
        return fb_fail(err, FB_NO_MEMORY, "%s: no memory for a line", lines->path);
    memmove(lines->bytes, lines->bytes + lines->start, held);

    ssize_t count = pread(lines->fd, lines->bytes + held, READ_BYTES, lines->offset);

    if (count < 0)
        return fb_fail(err, FB_IO, "%s: %s", lines->path, strerror(errno));
    *got = (size_t)count;
    lines->start = 0;
    lines->end = held + *got;
    lines->offset += count;
    return FB_OK;
}

static bool is_blank(char byte)
{
    return byte == ' ' || byte == '\t' || byte == '\r';
}

static fb_text trim(fb_text text)
{
    size_t from = fb_text_starts_with(text, "\xEF\xBB\xBF") ? 3 : 0, to = text.length;

    while (from < to && is_blank(text.data[from]))
        from++;
    while (from < to && is_blank(text.data[to - 1]))
        to--;
    return fb_text_slice(text, from, to);
}

static fb_status read_line(fb_lines *lines, fb_line *out, fb_error *err)
{
    size_t length = 0, got = 1; /* The first `length` bytes that are held have no newline. */

    *out = (fb_line){.offset = lines->offset - (off_t)(lines->end - lines->start)};
    while (got) {
        size_t held = lines->end - lines->start;
        const char *newline =
            held > length ? memchr(lines->bytes + lines->start + length, '\n', held - length)
                          : NULL;

        length = newline ? (size_t)(newline - lines->bytes) - lines->start : held;
        if (length > lines->limit_bytes || out->too_long) {
            out->too_long = true;
            lines->start += length;
            length = 0;
        }
        out->ended = newline != NULL;
        if (out->ended)
            break;
        FB_TRY(refill(lines, &got, err));
    }
    if (out->ended || length || out->too_long)
        out->number = ++lines->number;
    out->text = trim((fb_text){lines->bytes + lines->start, length});
    lines->start += length + out->ended;
    return FB_OK;
}

fb_status fb_lines_next(fb_lines *lines, fb_line *out, fb_error *err)
{
    do
        FB_TRY(read_line(lines, out, err));
    while (out->number && !out->text.length && !out->too_long);
    return FB_OK;
}

void fb_lines_rewind(fb_lines *lines)
{
    lines->start = lines->end = lines->number = 0;
    lines->offset = 0;
}

void fb_lines_free(fb_lines *lines)
{
    free(lines->bytes);
}
