/* Sets of Unicode characters, and their UTF-8 form. */
#pragma once

#include "grammar/compiler.h"

enum { FB_LAST_CHAR = 0x10FFFF, FB_FIRST_SURROGATE = 0xD800, FB_LAST_SURROGATE = 0xDFFF };

typedef struct {
    uint32_t low, high; /* Inclusive. */
} fb_range;

/* Starts zeroed. Sorted and without overlaps if added to in order, or after fb_charset_sort. */
typedef FB_LIST(fb_range) fb_charset;

void fb_charset_add(fb_compiler *c, fb_charset *set, uint32_t low, uint32_t high);
void fb_charset_add_all(fb_compiler *c, fb_charset *set, fb_charset more);
void fb_charset_sort(fb_charset *set);
fb_charset fb_charset_fold_case(fb_compiler *c, fb_charset set);

/* These take sorted sets. */
fb_charset fb_charset_invert(fb_compiler *c, fb_charset set);
fb_charset fb_charset_common(fb_compiler *c, fb_charset a, fb_charset b);
bool fb_charset_has(fb_charset set, uint32_t character);

/* The characters of a general category such as Lu, L or Letter. Refuses other names. */
fb_charset fb_charset_category(fb_compiler *c, fb_text name);

/* Strings of `length` digits, each from its own range: UTF-8 bytes, or hexadecimal digits. */
typedef struct {
    int length;
    uint8_t low[5], high[5];
} fb_digit_run;

typedef FB_LIST(fb_digit_run) fb_digit_runs;

/* Adds the runs that spell exactly the numbers in `range`, with `length` digits of `bits` bits.
 * The first digit takes whatever bits remain. */
void fb_digit_runs_add(fb_compiler *c, fb_digit_runs *runs, fb_range range, int length, int bits);

/* The runs of bytes that spell the set in UTF-8. Surrogates have no spelling. */
fb_digit_runs fb_charset_utf8(fb_compiler *c, fb_charset set);

/* Reads exactly `digits` hexadecimal digits, or returns false and leaves *cursor. */
bool fb_take_hex(const char **cursor, const char *end, int digits, uint32_t *value);

/* Reads what follows \u: four digits, and the second half of a surrogate pair if it is there. */
bool fb_take_utf16(const char **cursor, const char *end, uint32_t *character);
