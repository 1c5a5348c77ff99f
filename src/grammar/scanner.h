/* A cursor over the source text of a constraint, shared by the three parsers. */
#pragma once

#include "grammar/compiler.h"

typedef struct {
    fb_compiler *c;
    const char *start, *at, *end;
} fb_scanner;

/* The next byte, or -1 at the end. */
static inline int fb_scan_peek(const fb_scanner *s)
{
    return s->at < s->end ? (uint8_t)*s->at : -1;
}

/* Steps over `word` if it comes next. */
static inline bool fb_scan_word(fb_scanner *s, const char *word)
{
    size_t length = strlen(word);

    if ((size_t)(s->end - s->at) < length || memcmp(s->at, word, length) != 0)
        return false;
    s->at += length;
    return true;
}

/* Steps over the bytes that are in `set`, and returns them. */
fb_text fb_scan_while(fb_scanner *s, const char *set);

fb_scanner fb_scanner_over(fb_compiler *c, fb_text text);

/* As fb_scanner_over for text from outside: skips a byte-order mark and demands UTF-8. */
fb_scanner fb_scanner_open(fb_compiler *c, fb_text text);

/* Refuses, giving the cursor's line and column. */
_Noreturn void fb_scan_refuse(const fb_scanner *s, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

#define FB_DIGITS "0123456789"
#define FB_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ"
