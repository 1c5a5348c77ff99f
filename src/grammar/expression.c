#include "grammar/expression.h"

#include <assert.h>

#include "base/numbers.h"

fb_expr *fb_expr_new(fb_compiler *c, fb_expr_kind kind, const fb_expr *part)
{
    fb_expr *expr = FB_NEW(c, fb_expr, 1);

    expr->kind = kind;
    if (part)
        FB_PUSH(c, expr->parts, part);
    return expr;
}

fb_expr *fb_expr_chars(fb_compiler *c, fb_charset chars)
{
    fb_expr *expr = fb_expr_new(c, FB_EXPR_CHAR, NULL);

    expr->chars = chars;
    return expr;
}

fb_expr *fb_expr_range(fb_compiler *c, uint32_t low, uint32_t high)
{
    fb_charset chars = {0};

    fb_charset_add(c, &chars, low, high);
    return fb_expr_chars(c, chars);
}

bool fb_expr_has(const fb_expr *expr, fb_expr_kind first)
{
    for (size_t i = 0; i < expr->parts.count; i++)
        if (fb_expr_has(expr->parts.items[i], first))
            return true;
    return expr->kind >= first;
}

/* Leaves *count alone if there are no digits. */
static bool scan_count(fb_scanner *s, const char *blanks, uint32_t *count)
{
    fb_text digits;

    fb_scan_while(s, blanks);
    digits = fb_scan_while(s, FB_DIGITS);
    fb_scan_while(s, blanks);
    for (size_t i = 0; i < digits.length; i++) {
        *count = (i ? *count * 10 : 0) + (uint32_t)(digits.data[i] - '0');
        if (*count > FB_MAX_REPEAT)
            fb_scan_refuse(s, "the count is above the limit of %d", FB_MAX_REPEAT);
    }
    return digits.length > 0;
}

static bool scan_braces(fb_scanner *s, const char *blanks, uint32_t *min, uint32_t *max)
{
    fb_scanner ahead = *s;
    bool counted;

    if (!fb_scan_word(&ahead, "{"))
        return false;
    counted = scan_count(&ahead, blanks, min);
    if (fb_scan_word(&ahead, ","))
        counted |= scan_count(&ahead, blanks, max);
    else
        *max = *min;
    if (!counted || !fb_scan_word(&ahead, "}"))
        return false;
    if (*min > *max)
        fb_scan_refuse(s, "in {%u,%u} the first count is above the second", *min, *max);
    *s = ahead;
    return true;
}

fb_expr *fb_expr_scan_repeat(fb_scanner *s, const fb_expr *part, const char *blanks)
{
    uint32_t min = 0, max = FB_UNBOUNDED;
    fb_expr *repeat;

    if (fb_scan_word(s, "?"))
        max = 1;
    else if (fb_scan_word(s, "+"))
        min = 1;
    else if (!fb_scan_word(s, "*") && !scan_braces(s, blanks, &min, &max))
        return NULL;
    repeat = fb_expr_new(s->c, FB_EXPR_REPEAT, part);
    repeat->min = min;
    repeat->max = max;
    return repeat;
}

/* A short repetition is written out, since calls within calls multiply the matcher's items where a
 * text can be read in many ways. A long one is counted in the register. */
enum { MAX_COPIES = 8, MAX_COPIED_SIZE = 8192 };

static size_t count_copies(const fb_expr *repeat, size_t part_size)
{
    size_t copies = repeat->max == FB_UNBOUNDED ? FB_MAX(repeat->min, 1) : repeat->max;

    return copies == 1 || (copies <= MAX_COPIES && copies * part_size <= MAX_COPIED_SIZE) ? copies
                                                                                          : 0;
}

/* Roughly, in nodes. */
static size_t size_of(fb_compiler *c, const fb_expr *expr)
{
    size_t size = 1 + expr->chars.count, copies;

    fb_spend(c, 1);
    for (size_t i = 0; i < expr->parts.count; i++)
        size += size_of(c, expr->parts.items[i]);
    copies = expr->kind == FB_EXPR_REPEAT ? count_copies(expr, size - 1) : 1;
    return size * FB_MAX(copies, 1);
}

static uint32_t emit_repeat(fb_builder *b, const fb_expr *repeat, uint32_t next)
{
    const fb_expr *part = repeat->parts.items[0];
    size_t copies = count_copies(repeat, size_of(b->c, part));
    uint32_t entry = next;

    if (copies == 0 || repeat->max == FB_UNBOUNDED) {
        uint32_t again = fb_add_node(b), body = fb_expr_emit(b, part, again);

        if (copies-- == 0)
            return fb_emit_call(b, fb_emit_loop(b, body, again, repeat->min, repeat->max), next);
        fb_add_link(b, again, body);
        fb_add_link(b, again, next);
        entry = repeat->min ? body : again;
    }
    for (; copies > 0; copies--) {
        entry = fb_expr_emit(b, part, entry);
        if (copies > repeat->min)
            entry = fb_emit_either(b, entry, next);
    }
    return entry;
}

uint32_t fb_expr_emit(fb_builder *b, const fb_expr *expr, uint32_t next)
{
    uint32_t node;

    switch (expr->kind) {
    case FB_EXPR_CHAR:
        node = fb_add_node(b);
        fb_add_chars(b, node, expr->chars, next);
        return node;
    case FB_EXPR_SEQUENCE:
        for (size_t i = expr->parts.count; i-- > 0;)
            next = fb_expr_emit(b, expr->parts.items[i], next);
        return next;
    case FB_EXPR_CHOICE:
        node = fb_add_node(b);
        for (size_t i = 0; i < expr->parts.count; i++)
            fb_add_link(b, node, fb_expr_emit(b, expr->parts.items[i], next));
        return node;
    case FB_EXPR_REPEAT:
        return emit_repeat(b, expr, next);
    default:
        assert(expr->kind == FB_EXPR_RULE);
        return fb_emit_call(b, expr->rule, next);
    }
}
