#include "grammar/charset.h"

#include <ctype.h>
#include <pthread.h>
#include <stdlib.h>
#include <utf8proc.h>

#include "base/numbers.h"

void fb_charset_add(fb_compiler *c, fb_charset *set, uint32_t low, uint32_t high)
{
    if (low > high)
        return;
    if (set->count && set->items[set->count - 1].high + 1 == low)
        set->items[set->count - 1].high = high;
    else
        FB_PUSH(c, *set, (fb_range){low, high});
}

void fb_charset_add_all(fb_compiler *c, fb_charset *set, fb_charset more)
{
    for (size_t i = 0; i < more.count; i++)
        fb_charset_add(c, set, more.items[i].low, more.items[i].high);
}

static int compare_ranges(const void *a, const void *b)
{
    return (int)((const fb_range *)a)->low - (int)((const fb_range *)b)->low;
}

void fb_charset_sort(fb_charset *set)
{
    size_t last = 0;

    if (set->count < 2)
        return;
    qsort(set->items, set->count, sizeof *set->items, compare_ranges);
    for (size_t i = 1; i < set->count; i++) {
        if (set->items[i].low <= set->items[last].high + 1)
            set->items[last].high = FB_MAX(set->items[last].high, set->items[i].high);
        else
            set->items[++last] = set->items[i];
    }
    set->count = last + 1;
}

fb_charset fb_charset_invert(fb_compiler *c, fb_charset set)
{
    fb_charset others = {0};
    uint32_t next = 0;

    for (size_t i = 0; i < set.count; i++) {
        if (set.items[i].low > next)
            fb_charset_add(c, &others, next, set.items[i].low - 1);
        next = set.items[i].high + 1;
    }
    fb_charset_add(c, &others, next, FB_LAST_CHAR);
    return others;
}

bool fb_charset_has(fb_charset set, uint32_t character)
{
    size_t low = 0, high = set.count;

    while (low < high) {
        size_t middle = (low + high) / 2;

        if (set.items[middle].high < character)
            low = middle + 1;
        else
            high = middle;
    }
    return low < set.count && set.items[low].low <= character;
}

fb_charset fb_charset_fold_case(fb_compiler *c, fb_charset set)
{
    enum { LAST_CASED = 0x1E943 };
    fb_charset folded = {0};

    fb_charset_add_all(c, &folded, set);
    for (size_t i = 0; i < set.count; i++) {
        int32_t last = (int32_t)FB_MIN(set.items[i].high, LAST_CASED);

        for (int32_t ch = (int32_t)set.items[i].low; ch <= last; ch++) {
            int32_t lower = utf8proc_tolower(ch),
                    other = lower != ch ? lower : utf8proc_toupper(ch);

            fb_spend(c, 4);
            if (other != ch && (other < 0x80) == (ch < 0x80))
                fb_charset_add(c, &folded, (uint32_t)other, (uint32_t)other);
        }
    }
    fb_charset_sort(&folded);
    return folded;
}

fb_charset fb_charset_common(fb_compiler *c, fb_charset a, fb_charset b)
{
    fb_charset common = {0};

    for (size_t i = 0, k = 0; i < a.count && k < b.count;) {
        fb_range x = a.items[i], y = b.items[k];

        fb_charset_add(c, &common, FB_MAX(x.low, y.low), FB_MIN(x.high, y.high));
        i += x.high <= y.high;
        k += y.high <= x.high;
    }
    return common;
}

/* Where each run of one general category starts. Unicode 15 has about 3,300. */
static uint32_t category_starts[8192];
static size_t category_count;

static void find_category_runs(void)
{
    category_count = 1;
    for (int32_t ch = 1; ch <= FB_LAST_CHAR && category_count + 1 < FB_COUNT(category_starts); ch++)
        if (utf8proc_category(ch) != utf8proc_category(ch - 1))
            category_starts[category_count++] = (uint32_t)ch;
    category_starts[category_count] = FB_LAST_CHAR + 1;
}

fb_charset fb_charset_category(fb_compiler *c, fb_text name)
{
    static const char *const long_names[][2] = {
        {"Letter", "L"},    {"Uppercase_Letter", "Lu"}, {"Lowercase_Letter", "Ll"}, {"Mark", "M"},
        {"Number", "N"},    {"Decimal_Number", "Nd"},   {"Punctuation", "P"},       {"Symbol", "S"},
        {"Separator", "Z"},
    };
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    fb_charset set = {0};

    for (size_t i = 0; i < FB_COUNT(long_names); i++)
        if (fb_text_equal(name, fb_text_of(long_names[i][0])))
            name = fb_text_of(long_names[i][1]);
    pthread_once(&once, find_category_runs);
    fb_spend(c, 4 * category_count);
    for (size_t i = 0; i < category_count && (name.length == 1 || name.length == 2); i++)
        if (!memcmp(utf8proc_category_string((int32_t)category_starts[i]), name.data, name.length))
            fb_charset_add(c, &set, category_starts[i], category_starts[i + 1] - 1);
    if (set.count == 0)
        fb_refuse(c, "\\p{%.*s} is not a Unicode general category", FB_QUOTE(name));
    return set;
}

void fb_digit_runs_add(fb_compiler *c, fb_digit_runs *runs, fb_range range, int length, int bits)
{
    fb_digit_run run = {.length = length};

    if (range.low > range.high)
        return;
    /* Once a digit varies, those after it must take every value. Split until that holds. */
    for (int i = 1; i < length; i++) {
        uint32_t tail = (1u << (bits * i)) - 1, split;

        if ((range.low & ~tail) == (range.high & ~tail))
            break;
        if (range.low & tail)
            split = range.low | tail;
        else if ((range.high & tail) != tail)
            split = (range.high & ~tail) - 1;
        else
            continue;
        fb_digit_runs_add(c, runs, (fb_range){range.low, split}, length, bits);
        fb_digit_runs_add(c, runs, (fb_range){split + 1, range.high}, length, bits);
        return;
    }
    for (int i = 0; i < length; i++) {
        int shift = bits * (length - 1 - i);
        uint32_t mask = i == 0 ? 0xFF : (1u << bits) - 1;

        run.low[i] = (uint8_t)(range.low >> shift & mask);
        run.high[i] = (uint8_t)(range.high >> shift & mask);
    }
    FB_PUSH(c, *runs, run);
}

fb_digit_runs fb_charset_utf8(fb_compiler *c, fb_charset set)
{
    static const struct {
        uint32_t low, high;
        uint8_t length, lead;
    } forms[] = {{0, 0x7F, 1, 0},
                 {0x80, 0x7FF, 2, 0xC0},
                 {0x800, FB_FIRST_SURROGATE - 1, 3, 0xE0},
                 {FB_LAST_SURROGATE + 1, 0xFFFF, 3, 0xE0},
                 {0x10000, FB_LAST_CHAR, 4, 0xF0}};
    fb_digit_runs runs = {0};

    for (size_t i = 0; i < set.count; i++) {
        for (size_t f = 0; f < FB_COUNT(forms); f++) {
            fb_range part = {FB_MAX(set.items[i].low, forms[f].low),
                             FB_MIN(set.items[i].high, forms[f].high)};
            size_t first = runs.count;

            fb_digit_runs_add(c, &runs, part, forms[f].length, 6);
            for (size_t r = first; r < runs.count; r++) {
                for (int k = 0; k < forms[f].length; k++) {
                    runs.items[r].low[k] |= k ? 0x80 : forms[f].lead;
                    runs.items[r].high[k] |= k ? 0x80 : forms[f].lead;
                }
            }
        }
    }
    return runs;
}

bool fb_take_hex(const char **cursor, const char *end, int digits, uint32_t *value)
{
    if (end - *cursor < digits)
        return false;
    *value = 0;
    for (int i = 0; i < digits; i++) {
        int digit = (uint8_t)(*cursor)[i];

        if (!isxdigit(digit))
            return false;
        *value = *value << 4 | (uint32_t)(digit <= '9' ? digit - '0' : (digit | 0x20) - 'a' + 10);
    }
    *cursor += digits;
    return true;
}

bool fb_take_utf16(const char **cursor, const char *end, uint32_t *character)
{
    if (!fb_take_hex(cursor, end, 4, character))
        return false;
    if (*character >> 10 == 0xD800 >> 10 && end - *cursor >= 6 && !memcmp(*cursor, "\\u", 2)) {
        const char *after = *cursor + 2;
        uint32_t second;

        if (fb_take_hex(&after, end, 4, &second) && second >> 10 == 0xDC00 >> 10) {
            *character = 0x10000 + ((*character & 0x3FF) << 10 | (second & 0x3FF));
            *cursor = after;
        }
    }
    return true;
}
