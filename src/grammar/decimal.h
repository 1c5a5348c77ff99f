/* Sets of JSON numbers, as automata over their spellings. All arithmetic is exact and decimal. */
#pragma once

#include "grammar/dfa.h"

/* The value is 0.digits * 10^point, with no zero at either end of the digits. Zero has none. */
typedef struct {
    bool negative;
    int point;
    fb_text digits;
} fb_decimal;

/* Each spells more than the one before. The last adds exponents to a mantissa from 1 to 9.99... */
typedef enum { FB_NUMERAL_INTEGER, FB_NUMERAL_PLAIN, FB_NUMERAL_SCIENTIFIC } fb_numeral;

enum { FB_SURE_DIGITS = 15 }; /* That a double keeps. */

enum { FB_BELOW = 1, FB_EQUAL = 2, FB_ABOVE = 4, FB_ANY_ORDER = 7 };

/* Takes a valid JSON number. */
fb_decimal fb_decimal_parse(fb_compiler *c, fb_text text);

/* The numerals that stand to `bound` in one of `orders`. */
const fb_dfa *fb_decimal_compare(fb_compiler *c, fb_decimal bound, unsigned orders,
                                 fb_numeral numeral);

/* The numerals that a reader who rounds to doubles will not take for `bound`. */
const fb_dfa *fb_decimal_apart(fb_compiler *c, fb_decimal bound, fb_numeral numeral);

/* Of the numerals without an exponent, accepts the multiples of a positive `step`. */
const fb_dfa *fb_decimal_multiples(fb_compiler *c, fb_decimal step);
