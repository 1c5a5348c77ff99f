/* Regular expressions to deterministic automata, by Thompson's and the subset construction. */
#include <stdlib.h>

#include "grammar/dfa.h"

enum { MATCH = 0, NO_STATE = UINT32_MAX };

typedef struct {
    const fb_expr *test; /* A character or an anchor, or NULL to pass freely. */
    uint32_t next, other;
    uint32_t visit;
} nfa_state;

typedef struct {
    fb_compiler *c;
    FB_LIST(nfa_state) states;
    fb_ids stack, reached;
    uint32_t visit;
} nfa;

static uint32_t add_state(nfa *n, const fb_expr *test, uint32_t next, uint32_t other)
{
    FB_PUSH(n->c, n->states, (nfa_state){test, next, other, 0});
    return (uint32_t)n->states.count - 1;
}

static uint32_t add_expr(nfa *n, const fb_expr *expr, uint32_t next);

static uint32_t add_repeat(nfa *n, const fb_expr *repeat, uint32_t next)
{
    const fb_expr *part = repeat->parts.items[0];
    uint32_t entry = next, copies = repeat->min;

    if (repeat->max == FB_UNBOUNDED) {
        uint32_t again = add_state(n, NULL, next, NO_STATE), body = add_expr(n, part, again);

        n->states.items[again].other = body;
        entry = copies ? body : again;
        copies -= copies > 0;
    } else {
        for (uint32_t i = repeat->min; i < repeat->max; i++)
            entry = add_state(n, NULL, add_expr(n, part, entry), next);
    }
    while (copies--)
        entry = add_expr(n, part, entry);
    return entry;
}

static uint32_t add_expr(nfa *n, const fb_expr *expr, uint32_t next)
{
    uint32_t entry = NO_STATE;

    fb_spend(n->c, 2);
    switch (expr->kind) {
    case FB_EXPR_SEQUENCE:
        for (size_t i = expr->parts.count; i-- > 0;)
            next = add_expr(n, expr->parts.items[i], next);
        return next;
    case FB_EXPR_CHOICE:
        for (size_t i = 0; i < expr->parts.count; i++)
            entry = add_state(n, NULL, add_expr(n, expr->parts.items[i], next), entry);
        return entry;
    case FB_EXPR_REPEAT:
        return add_repeat(n, expr, next);
    case FB_EXPR_AHEAD:
        fb_refuse(n->c, "lookahead is supported only at the start, right after ^");
    default:
        return add_state(n, expr, next, NO_STATE);
    }
}

static int compare_ids(const void *a, const void *b)
{
    uint32_t x = *(const uint32_t *)a, y = *(const uint32_t *)b;

    return (x > y) - (x < y);
}

static void sort_ids(fb_compiler *c, fb_ids ids)
{
    fb_spend(c, 8 * ids.count);
    if (ids.count > 1)
        qsort(ids.items, ids.count, sizeof *ids.items, compare_ids);
}

/* Empties the stack into `reached`: the states that wait for a character or for the end. */
static void close_over(nfa *n, bool at_begin, bool at_end)
{
    n->visit++;
    n->reached.count = 0;
    while (n->stack.count) {
        uint32_t id = n->stack.items[--n->stack.count];
        nfa_state *state;

        if (id == NO_STATE || n->states.items[id].visit == n->visit)
            continue;
        state = &n->states.items[id];
        state->visit = n->visit;
        fb_spend(n->c, 2);
        if (id == MATCH || (state->test && state->test->kind == FB_EXPR_CHAR) ||
            (state->test && state->test->kind == FB_EXPR_END && !at_end)) {
            FB_PUSH(n->c, n->reached, id);
        } else if (!state->test || state->test->kind == FB_EXPR_END || at_begin) {
            FB_PUSH(n->c, n->stack, state->next);
            FB_PUSH(n->c, n->stack, state->other);
        }
    }
}

/* `matched`, if not NO_STATE, is the state from which any text matches. */
static uint32_t subset_state(nfa *n, fb_dfa_builder *b, uint32_t matched, bool at_begin)
{
    close_over(n, at_begin, false);
    if (matched != NO_STATE && n->states.items[matched].visit == n->visit) {
        FB_PUSH(n->c, n->stack, matched); /* The other threads no longer matter. */
        close_over(n, false, false);
    }
    sort_ids(n->c, n->reached);
    if (at_begin) /* Keeps the start apart from later states with the same members. */
        FB_PUSH(n->c, n->reached, NO_STATE);
    return fb_dfa_state(b, n->reached.items, n->reached.count * sizeof *n->reached.items);
}

static fb_charset chars_of(const nfa *n, uint32_t id)
{
    return id == MATCH ? (fb_charset){0} : n->states.items[id].test->chars;
}

static void add_subset_edges(nfa *n, fb_dfa_builder *b, fb_ids members, fb_ids *cuts,
                             uint32_t matched)
{
    cuts->count = 0;
    for (size_t m = 0; m < members.count; m++) {
        fb_charset chars = chars_of(n, members.items[m]);

        for (size_t i = 0; i < chars.count; i++) {
            FB_PUSH(n->c, *cuts, chars.items[i].low);
            FB_PUSH(n->c, *cuts, chars.items[i].high + 1);
        }
    }
    sort_ids(n->c, *cuts);
    for (size_t i = 0; i + 1 < cuts->count; i++) {
        uint32_t low = cuts->items[i], end = cuts->items[i + 1];

        if (low == end)
            continue;
        fb_spend(n->c, 2 * members.count);
        for (size_t m = 0; m < members.count; m++)
            if (fb_charset_has(chars_of(n, members.items[m]), low))
                FB_PUSH(n->c, n->stack, n->states.items[members.items[m]].next);
        if (n->stack.count)
            fb_dfa_add_edge(b, low, end - 1, subset_state(n, b, matched, false));
    }
}

/* Any text may come before the match if open_start, and after it if open_end. */
static const fb_dfa *determinize(fb_compiler *c, const fb_expr *expr, bool open_start,
                                 bool open_end)
{
    fb_expr *any_text = fb_expr_new(c, FB_EXPR_REPEAT, fb_expr_range(c, 0, FB_LAST_CHAR));
    fb_dfa_builder b = {.c = c};
    fb_ids cuts = {0};
    nfa n = {.c = c};
    uint32_t end = add_state(&n, NULL, NO_STATE, NO_STATE), matched = NO_STATE, start;

    any_text->max = FB_UNBOUNDED;
    if (open_end)
        end = matched = add_expr(&n, any_text, end);
    start = add_expr(&n, expr, end);
    FB_PUSH(c, n.stack, open_start ? add_expr(&n, any_text, start) : start);
    subset_state(&n, &b, matched, true);
    for (const fb_memo_entry *state; (state = fb_dfa_next(&b));) {
        bool is_start = state == b.keys.items[0];
        fb_ids members = {(uint32_t *)state->key, state->key_bytes / sizeof(uint32_t) - is_start,
                          0};

        add_subset_edges(&n, &b, members, &cuts, matched);
        for (size_t m = 0; m < members.count; m++)
            FB_PUSH(c, n.stack, members.items[m]);
        close_over(&n, is_start, true);
        fb_dfa_close_state(&b, n.states.items[MATCH].visit == n.visit);
    }
    return fb_dfa_finish(&b);
}

const fb_dfa *fb_dfa_from_regex(fb_compiler *c, const fb_expr *expr, fb_regex_use use)
{
    const fb_dfa *conditions = fb_dfa_anything();
    bool anchored = use == FB_REGEX_WHOLE;
    fb_expr rest = *expr;

    /* Lookahead from the start is one more condition on the whole text. */
    for (; rest.kind == FB_EXPR_SEQUENCE && rest.parts.count; rest.parts.count--) {
        const fb_expr *first = rest.parts.items[0];

        if (first->kind == FB_EXPR_AHEAD && anchored) {
            const fb_dfa *ahead = determinize(c, first->parts.items[0], false, true);

            conditions = fb_dfa_and(c, conditions, first->negated ? fb_dfa_not(c, ahead) : ahead);
        } else if (first->kind == FB_EXPR_BEGIN) {
            anchored = true;
        } else {
            break;
        }
        rest.parts.items++;
    }
    return fb_dfa_and(c, conditions, determinize(c, &rest, !anchored, use == FB_REGEX_SEARCH));
}

const fb_dfa *fb_dfa_from_pattern(fb_compiler *c, fb_text source, fb_regex_use use)
{
    return fb_dfa_from_regex(c, fb_regex_parse(fb_scanner_over(c, source), use), use);
}
