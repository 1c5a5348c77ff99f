#include "text/unicode.h"

#include <stdlib.h>
#include <utf8proc.h>

#include "base/numbers.h"

enum { L = FB_CHAR_LETTER, M = FB_CHAR_MARK, N = FB_CHAR_NUMBER, S = FB_CHAR_SYMBOL };

typedef struct {
    int32_t first, last;
    unsigned char_class;
} char_range;

/* Characters added from Unicode 15 to 16. The `tokenizers` library knows them, and the utf8proc
 * of a stable distribution may not. */
static const char_range recent[] = {
    {0x897, 0x897, M},     {0xCF3, 0xCF3, M},     {0xECE, 0xECE, M},     {0x1B4E, 0x1B4F, S},
    {0x1B7F, 0x1B7F, S},   {0x1C89, 0x1C8A, L},   {0x2427, 0x2429, S},   {0x2FFC, 0x2FFF, S},
    {0x31E4, 0x31E5, S},   {0x31EF, 0x31EF, S},   {0xA7CB, 0xA7CD, L},   {0xA7DA, 0xA7DC, L},
    {0x105C0, 0x105F3, L}, {0x10D40, 0x10D49, N}, {0x10D4A, 0x10D65, L}, {0x10D69, 0x10D6D, M},
    {0x10D6E, 0x10D6E, S}, {0x10D6F, 0x10D85, L}, {0x10D8E, 0x10D8F, S}, {0x10EC2, 0x10EC4, L},
    {0x10EFC, 0x10EFF, M}, {0x1123F, 0x11240, L}, {0x11241, 0x11241, M}, {0x11380, 0x11389, L},
    {0x1138B, 0x1138B, L}, {0x1138E, 0x1138E, L}, {0x11390, 0x113B5, L}, {0x113B7, 0x113B7, L},
    {0x113B8, 0x113C0, M}, {0x113C2, 0x113C2, M}, {0x113C5, 0x113C5, M}, {0x113C7, 0x113CA, M},
    {0x113CC, 0x113D0, M}, {0x113D1, 0x113D1, L}, {0x113D2, 0x113D2, M}, {0x113D3, 0x113D3, L},
    {0x113D4, 0x113D5, S}, {0x113D7, 0x113D8, S}, {0x113E1, 0x113E2, M}, {0x116D0, 0x116E3, N},
    {0x11B00, 0x11B09, S}, {0x11BC0, 0x11BE0, L}, {0x11BE1, 0x11BE1, S}, {0x11BF0, 0x11BF9, N},
    {0x11F00, 0x11F01, M}, {0x11F02, 0x11F02, L}, {0x11F03, 0x11F03, M}, {0x11F04, 0x11F10, L},
    {0x11F12, 0x11F33, L}, {0x11F34, 0x11F3A, M}, {0x11F3E, 0x11F42, M}, {0x11F43, 0x11F4F, S},
    {0x11F50, 0x11F59, N}, {0x11F5A, 0x11F5A, M}, {0x1342F, 0x1342F, L}, {0x13440, 0x13440, M},
    {0x13441, 0x13446, L}, {0x13447, 0x13455, M}, {0x13460, 0x143FA, L}, {0x16100, 0x1611D, L},
    {0x1611E, 0x1612F, M}, {0x16130, 0x16139, N}, {0x16D40, 0x16D6C, L}, {0x16D6D, 0x16D6F, S},
    {0x16D70, 0x16D79, N}, {0x18CFF, 0x18CFF, L}, {0x1B132, 0x1B132, L}, {0x1B155, 0x1B155, L},
    {0x1CC00, 0x1CCEF, S}, {0x1CCF0, 0x1CCF9, N}, {0x1CD00, 0x1CEB3, S}, {0x1D2C0, 0x1D2D3, N},
    {0x1DF25, 0x1DF2A, L}, {0x1E030, 0x1E06D, L}, {0x1E08F, 0x1E08F, M}, {0x1E4D0, 0x1E4EB, L},
    {0x1E4EC, 0x1E4EF, M}, {0x1E4F0, 0x1E4F9, N}, {0x1E5D0, 0x1E5ED, L}, {0x1E5EE, 0x1E5EF, M},
    {0x1E5F0, 0x1E5F0, L}, {0x1E5F1, 0x1E5FA, N}, {0x1E5FF, 0x1E5FF, S}, {0x1F6DC, 0x1F6DC, S},
    {0x1F774, 0x1F776, S}, {0x1F77B, 0x1F77F, S}, {0x1F7D9, 0x1F7D9, S}, {0x1F8B2, 0x1F8BB, S},
    {0x1F8C0, 0x1F8C1, S}, {0x1FA75, 0x1FA77, S}, {0x1FA87, 0x1FA89, S}, {0x1FA8F, 0x1FA8F, S},
    {0x1FAAD, 0x1FAAF, S}, {0x1FABB, 0x1FABF, S}, {0x1FAC6, 0x1FAC6, S}, {0x1FACE, 0x1FACF, S},
    {0x1FADA, 0x1FADC, S}, {0x1FADF, 0x1FADF, S}, {0x1FAE8, 0x1FAE9, S}, {0x1FAF7, 0x1FAF8, S},
    {0x1FBCB, 0x1FBEF, S}, {0x2B739, 0x2B739, L}, {0x2EBF0, 0x2EE5D, L}, {0x31350, 0x323AF, L},
};

static int compare_to_range(const void *key, const void *item)
{
    const int32_t *code = key;
    const char_range *range = item;

    return (*code > range->last) - (*code < range->first);
}

bool fb_char_is_space(int32_t code)
{
    return (fb_char_class(code) & FB_CHAR_SPACE) != 0;
}

unsigned fb_char_class(int32_t code)
{
    /* utf8proc lists the categories of each major class together. */
    utf8proc_category_t category = utf8proc_category(code);

    if (category == UTF8PROC_CATEGORY_CN) {
        const char_range *range =
            bsearch(&code, recent, FB_COUNT(recent), sizeof *recent, compare_to_range);

        return range ? range->char_class : FB_CHAR_OTHER;
    }
    if (category <= UTF8PROC_CATEGORY_LO)
        return FB_CHAR_LETTER;
    if (category <= UTF8PROC_CATEGORY_ME)
        return FB_CHAR_MARK;
    if (category <= UTF8PROC_CATEGORY_NO)
        return FB_CHAR_NUMBER;
    if (category <= UTF8PROC_CATEGORY_SO)
        return FB_CHAR_SYMBOL;
    if (code == '\r' || code == '\n')
        return FB_CHAR_NEWLINE;
    if (category <= UTF8PROC_CATEGORY_ZP || (code >= '\t' && code <= '\f') || code == 0x85)
        return FB_CHAR_BLANK;
    return FB_CHAR_OTHER;
}

#define LONGEST_DECOMPOSITION 18 /* U+FDFA */

/* Working memory for normalising. */
typedef struct {
    int32_t *codes;
    uint64_t *keys; /* For sorting: combining class, then position, then the code. */
    size_t count, capacity, key_capacity;
} code_list;

static int combining_class(int32_t code)
{
    return utf8proc_get_property(code)->combining_class;
}

static int compare_keys(const void *a, const void *b)
{
    const uint64_t *left = a, *right = b;

    return (*left > *right) - (*left < *right);
}

/* Canonical ordering. utf8proc's own is a bubble sort, which a long run of marks would stall. */
static bool order_marks(code_list *list)
{
    for (size_t start = 0; start < list->count; start++) {
        int32_t *run = list->codes + start;
        size_t length = 0;

        while (start + length < list->count && combining_class(run[length]))
            length++;
        start += length;
        if (length < 2)
            continue;
        if (!FB_GROW(list->keys, list->key_capacity, length))
            return false;
        for (size_t i = 0; i < length; i++)
            list->keys[i] = (uint64_t)combining_class(run[i]) << 56 | i << 24 | (uint64_t)run[i];
        qsort(list->keys, length, sizeof *list->keys, compare_keys);
        for (size_t i = 0; i < length; i++)
            run[i] = (int32_t)(list->keys[i] & 0xFFFFFF);
    }
    return true;
}

/* Normalises one stretch of text, and says whether there was memory for it. */
static bool normalize(fb_text text, fb_normal_form form, code_list *list, fb_buffer *out)
{
    utf8proc_option_t options = UTF8PROC_DECOMPOSE | (form == FB_NFKD ? UTF8PROC_COMPAT : 0);

    list->count = 0;
    for (const char *at = text.data; at < text.data + text.length;) {
        if (!FB_GROW(list->codes, list->capacity, list->count + LONGEST_DECOMPOSITION))
            return false;
        list->count += (size_t)utf8proc_decompose_char(fb_utf8_next(&at), list->codes + list->count,
                                                       LONGEST_DECOMPOSITION, options, NULL);
    }
    if (!order_marks(list))
        return false;
    for (size_t start = 0, end; start < list->count; start = end) {
        int32_t *codes = list->codes + start;

        /* utf8proc 2.8 swallows U+11A7 after a Hangul syllable, so it must not see both at once. */
        for (end = start + 1; end < list->count && list->codes[end] != 0x11A7;)
            end++;

        utf8proc_ssize_t count = (utf8proc_ssize_t)(end - start);

        if (form == FB_NFC)
            count = utf8proc_normalize_utf32(codes, count, UTF8PROC_COMPOSE | UTF8PROC_STABLE);
        for (utf8proc_ssize_t i = 0; i < count; i++)
            fb_utf8_add(out, codes[i]);
    }
    return true;
}

static size_t skip_while(fb_text text, size_t at, bool ascii)
{
    while (at < text.length && ((uint8_t)text.data[at] < 0x80) == ascii)
        at++;
    return at;
}

void fb_unicode_normalize(fb_text text, fb_normal_form form, fb_buffer *out)
{
    code_list list = {0};

    /* ASCII is copied, but for the last character of a run: a mark may combine with it. */
    for (size_t at = 0; at < text.length && !out->failed;) {
        size_t ascii_end = skip_while(text, at, true), end = skip_while(text, ascii_end, false);
        size_t start = ascii_end - (ascii_end > at);

        fb_buffer_add(out, text.data + at, start - at);
        if (!normalize(fb_text_slice(text, start, end), form, &list, out))
            out->failed = true;
        at = end;
    }
    free(list.codes);
    free(list.keys);
}
