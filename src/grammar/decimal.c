#include "grammar/decimal.h"

#include <ctype.h>
#include <stdlib.h>

#include "base/numbers.h"

fb_decimal fb_decimal_parse(fb_compiler *c, fb_text text)
{
    fb_scanner s = fb_scanner_over(c, text);
    char *digits = FB_NEW(c, char, text.length);
    bool negative = fb_scan_word(&s, "-"), in_fraction = false;
    long point = 0, exponent = 0;
    size_t count = 0;

    for (; s.at < s.end && tolower(*s.at) != 'e'; s.at++) {
        if (*s.at == '.') {
            in_fraction = true;
        } else if (count || *s.at != '0') {
            digits[count++] = *s.at;
            point += !in_fraction;
        } else {
            point -= in_fraction;
        }
    }
    while (count && digits[count - 1] == '0')
        count--;
    if (count == 0)
        return (fb_decimal){0};
    fb_scan_while(&s, "eE+");
    for (int sign = fb_scan_word(&s, "-") ? -1 : 1; s.at < s.end && labs(exponent) < INT32_MAX;)
        exponent = 10 * exponent + sign * (*s.at++ - '0');
    point += exponent;
    if (point > FB_MAX_DECIMAL_PLACES || (long)count - point > FB_MAX_DECIMAL_PLACES)
        fb_refuse(c, "the number passes the limit of %d digits on one side of the point",
                  FB_MAX_DECIMAL_PLACES);
    return (fb_decimal){negative, (int)point, {digits, count}};
}

typedef enum {
    START,
    AFTER_MINUS,
    AFTER_ZERO,
    IN_INTEGER,
    AFTER_POINT,
    IN_FRACTION,
    AFTER_E,
    AFTER_E_SIGN,
    IN_EXPONENT,
    FINISHED,
    FAILED,
} numeral_phase;

/* What the characters so far say about a numeral's order against the bound. */
typedef struct {
    int16_t phase, negative, nonzero;
    int16_t point;    /* As in fb_decimal, clamped once it is beyond the bound's. */
    int16_t matched;  /* Significant digits that equal the bound's. */
    int16_t order;    /* Of the digits, from the first that differs: -1, 0 or 1. */
    int16_t exponent; /* Its sign, then its first digit times ten plus that sign. */
} comparison;

static int sign_of(int value)
{
    return (value > 0) - (value < 0);
}

static int digit_order(const comparison *x, const fb_decimal *bound)
{
    return x->order ? x->order : -((size_t)x->matched < bound->digits.length);
}

static int order_at(const comparison *x, const fb_decimal *bound, int point)
{
    int sign = !x->nonzero ? 0 : x->negative ? -1 : 1;
    int bound_sign = !bound->digits.length ? 0 : bound->negative ? -1 : 1;

    if (sign != bound_sign)
        return sign_of(sign - bound_sign);
    return sign * (point != bound->point ? sign_of(point - bound->point) : digit_order(x, bound));
}

/* The exponent's value if `digit`, or nothing when it is negative, follows its first digit. */
static int exponent_of(const comparison *x, int digit)
{
    int first = abs(x->exponent) / 10;

    return sign_of(x->exponent) * (digit < 0 ? first : 10 * first + digit);
}

static void add_digit(comparison *x, const fb_decimal *bound, char digit, bool in_fraction)
{
    if (!x->nonzero && digit == '0') {
        x->point = FB_MAX(x->point - 1, FB_MIN(bound->point, 1) - 1);
        return;
    }
    x->nonzero = true;
    if (!in_fraction)
        x->point = FB_MIN(x->point + 1, FB_MAX(bound->point, 1) + 1);
    if (!x->order) {
        bool more = (size_t)x->matched < bound->digits.length;

        x->order = sign_of(digit - (more ? bound->digits.data[x->matched] : '0'));
        x->matched = x->order ? 0 : x->matched + more;
    }
    /* Once the point has decided, forget all else, unless an exponent may yet move it. */
    if (in_fraction && x->point != bound->point && x->point != 1) {
        x->point =
            x->point > bound->point ? FB_MAX(bound->point, 1) + 1 : FB_MIN(bound->point, 1) - 1;
        x->matched = 0;
        x->order = 1;
    }
}

static comparison advance(comparison x, const fb_decimal *bound, fb_numeral numeral, char ch)
{
    numeral_phase phase = x.phase;
    bool digit = isdigit(ch), whole = phase == AFTER_ZERO || phase == IN_INTEGER;

    if (phase == START && ch == '-')
        return (comparison){AFTER_MINUS, .negative = true};
    if (phase <= AFTER_MINUS && ch == '0' && !(x.negative && numeral == FB_NUMERAL_INTEGER)) {
        x.phase = AFTER_ZERO;
    } else if (digit && (phase == IN_INTEGER || (phase <= AFTER_MINUS && ch != '0'))) {
        x.phase = IN_INTEGER;
        add_digit(&x, bound, ch, false);
    } else if (ch == '.' && whole && numeral != FB_NUMERAL_INTEGER) {
        x.phase = AFTER_POINT;
    } else if (digit && (phase == AFTER_POINT || phase == IN_FRACTION)) {
        x.phase = IN_FRACTION;
        add_digit(&x, bound, ch, true);
    } else if (tolower(ch) == 'e' && (whole || phase == IN_FRACTION) && x.nonzero && x.point == 1 &&
               numeral == FB_NUMERAL_SCIENTIFIC) {
        x = (comparison){AFTER_E, x.negative, true, .order = digit_order(&x, bound), .exponent = 1};
        x.matched = x.order ? 0 : bound->digits.length;
    } else if (phase == AFTER_E && (ch == '+' || ch == '-')) {
        x.phase = AFTER_E_SIGN;
        x.exponent = ch == '+' ? 1 : -1;
    } else if (digit && (phase == AFTER_E || phase == AFTER_E_SIGN)) {
        x.phase = IN_EXPONENT;
        x.exponent *= 10 * (ch - '0') + 1;
    } else if (digit && phase == IN_EXPONENT) {
        x = (comparison){FINISHED, .order = order_at(&x, bound, 1 + exponent_of(&x, ch - '0'))};
    } else {
        x.phase = FAILED;
    }
    return x;
}

static unsigned final_order(const comparison *x, const fb_decimal *bound)
{
    switch (x->phase) {
    case AFTER_ZERO:
    case IN_INTEGER:
    case IN_FRACTION:
        return 1u << (1 + order_at(x, bound, x->point));
    case IN_EXPONENT:
        return 1u << (1 + order_at(x, bound, 1 + exponent_of(x, -1)));
    case FINISHED:
        return 1u << (1 + x->order);
    default:
        return 0;
    }
}

const fb_dfa *fb_decimal_compare(fb_compiler *c, fb_decimal bound, unsigned orders,
                                 fb_numeral numeral)
{
    fb_dfa_builder b = {.c = c};
    comparison x = {.phase = START};

    fb_dfa_state(&b, &x, sizeof x);
    for (const fb_memo_entry *state; (state = fb_dfa_next(&b));) {
        comparison last = {.phase = FAILED};
        uint32_t target = 0;

        memcpy(&x, state->key, sizeof x);
        for (const char *ch = "+-." FB_DIGITS "Ee"; *ch; ch++) {
            comparison next = advance(x, &bound, numeral, *ch);

            if (next.phase == FAILED)
                continue;
            if (memcmp(&next, &last, sizeof next) != 0)
                target = fb_dfa_state(&b, &next, sizeof next);
            last = next;
            fb_dfa_add_edge(&b, (uint32_t)*ch, (uint32_t)*ch, target);
        }
        fb_dfa_close_state(&b, final_order(&x, &bound) & orders);
    }
    return fb_dfa_finish(&b);
}

/* Moves the magnitude by one in its 15th digit, which doubles are sure to notice. */
static fb_decimal nudge(fb_compiler *c, fb_decimal value, int direction)
{
    char *digits = FB_NEW(c, char, FB_SURE_DIGITS + 1); /* With room for a carry. */
    size_t count = FB_SURE_DIGITS + 1;
    int64_t scaled = 0;

    for (size_t i = 0; i < FB_SURE_DIGITS; i++)
        scaled = 10 * scaled + (i < value.digits.length ? value.digits.data[i] - '0' : 0);
    scaled += direction + (direction > 0 && value.digits.length > FB_SURE_DIGITS);
    for (size_t i = count; i-- > 0; scaled /= 10)
        digits[i] = (char)('0' + scaled % 10);
    for (value.point++; *digits == '0'; digits++, count--)
        value.point--;
    while (digits[count - 1] == '0')
        count--;
    value.digits = (fb_text){digits, count};
    return value;
}

const fb_dfa *fb_decimal_apart(fb_compiler *c, fb_decimal bound, fb_numeral numeral)
{
    fb_decimal below = {true, -49, FB_TEXT("1")}, above = {false, -49, FB_TEXT("1")};

    if (bound.digits.length) {
        below = nudge(c, bound, bound.negative ? 1 : -1);
        above = nudge(c, bound, bound.negative ? -1 : 1);
    }
    return fb_dfa_or(c, fb_decimal_compare(c, below, FB_BELOW | FB_EQUAL, numeral),
                     fb_decimal_compare(c, above, FB_ABOVE | FB_EQUAL, numeral));
}

const fb_dfa *fb_decimal_multiples(fb_compiler *c, fb_decimal step)
{
    /* Scaled by 10^places the step is an integer, the modulus. */
    int places = FB_MAX((int)step.digits.length - step.point, 0);
    struct {
        int32_t remainder, places; /* Read after the point, or -1 before it. */
    } x = {0, -1}, next;
    fb_dfa_builder b = {.c = c};
    int32_t modulus = 0;

    for (int i = 0; i < step.point + places; i++) {
        modulus = 10 * modulus + ((size_t)i < step.digits.length ? step.digits.data[i] - '0' : 0);
        if (modulus > FB_MAX_DFA_STATES)
            fb_refuse(c, "its digits make a number above the limit of %d", FB_MAX_DFA_STATES);
    }
    if (modulus == 0 || step.negative)
        fb_refuse(c, "expected a number above zero");
    fb_dfa_state(&b, &x, sizeof x);
    for (const fb_memo_entry *state; (state = fb_dfa_next(&b));) {
        memcpy(&x, state->key, sizeof x);
        for (const char *ch = "-." FB_DIGITS; *ch; ch++) {
            next = x;
            if (*ch == '.') {
                next.places = FB_MAX(x.places, 0);
            } else if (*ch != '-' && x.places < places) {
                next.remainder = (10 * x.remainder + *ch - '0') % modulus;
                next.places += x.places >= 0;
            } else if (*ch > '0') {
                continue;
            }
            fb_dfa_add_edge(&b, (uint32_t)*ch, (uint32_t)*ch, fb_dfa_state(&b, &next, sizeof next));
        }
        for (int i = FB_MAX(x.places, 0); i < places && x.remainder; i++)
            x.remainder = 10 * x.remainder % modulus;
        fb_spend(c, (size_t)places);
        fb_dfa_close_state(&b, x.remainder == 0);
    }
    return fb_dfa_finish(&b);
}
