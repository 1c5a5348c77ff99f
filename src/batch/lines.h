/* Reads a file line by line, as often as needed, in memory that does not grow with the file. */
#pragma once

#include <sys/types.h>

#include "text/utf8.h"

/* Set the first three and zero the rest. */
typedef struct {
    int fd;
    const char *path;
    size_t limit_bytes;

    char *bytes;
    size_t start, end, capacity;
    off_t offset; /* Of bytes[end] in the file. */
    uint64_t number;
} fb_lines;

typedef struct {
    fb_text text;    /* Without a byte-order mark or white space at its ends. */
    uint64_t number; /* From 1; 0 at the end of the file. */
    off_t offset;
    bool too_long; /* It passed the limit, and has no text. */
    bool ended;    /* A newline follows it. */
} fb_line;

/* Skips blank lines. The text lasts until the next call. */
fb_status fb_lines_next(fb_lines *lines, fb_line *out, fb_error *err);
void fb_lines_rewind(fb_lines *lines);
void fb_lines_free(fb_lines *lines); /* Leaves the descriptor open. */
