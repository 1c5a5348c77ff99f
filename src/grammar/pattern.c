/* Regular expressions to deterministic automata, by Thompson's and the subset construction. */
#include <stdlib.h>

#include "grammar/dfa.h"

enum { MATCH = 0, NO_STATE = UINT32_MAX };

/* What lies on one side of a position. */
typedef enum { EDGE, WORD, NOT_WORD, NOT_ASCII, UNKNOWN } side;

typedef struct {
    const fb_expr *test; /* A character or an assertion, or NULL to pass freely. */
    uint32_t next, other;
    uint32_t visit;
} nfa_state;

typedef struct {
    fb_compiler *c;
    FB_LIST(nfa_state) states;
    fb_ids stack, reached, cuts;
    fb_charset word;  /* Empty unless there are word boundaries. */
    uint32_t matched; /* The state from which any text matches, or NO_STATE. */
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
        fb_refuse(n->c,
                  "lookahead is supported only at the start, right after ^, and in ^((?!X).)*$");
    default:
        if (expr->kind == FB_EXPR_BOUNDARY)
            n->word = expr->chars;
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

static side side_of(const nfa *n, uint32_t character)
{
    if (n->word.count && character >= 0x80)
        return NOT_ASCII;
    return fb_charset_has(n->word, character) ? WORD : NOT_WORD;
}

static bool holds(const fb_expr *assertion, side before, side after)
{
    if (assertion->kind != FB_EXPR_BOUNDARY)
        return (assertion->kind == FB_EXPR_BEGIN ? before : after) == EDGE;
    if (assertion->among_ascii && (before == NOT_ASCII || after == NOT_ASCII))
        return false;
    return ((before == WORD) != (after == WORD)) != assertion->negated;
}

/* Empties the stack into `reached`: the states that wait for a character, or to know what follows.
 */
static void close_over(nfa *n, side before, side after)
{
    n->visit++;
    n->reached.count = 0;
    while (n->stack.count) {
        uint32_t id = n->stack.items[--n->stack.count];
        const fb_expr *test;

        if (id == NO_STATE || n->states.items[id].visit == n->visit)
            continue;
        test = n->states.items[id].test;
        n->states.items[id].visit = n->visit;
        fb_spend(n->c, 2);
        if (id == MATCH || (test && test->kind == FB_EXPR_CHAR) ||
            (test && test->kind != FB_EXPR_BEGIN && after == UNKNOWN)) {
            FB_PUSH(n->c, n->reached, id);
        } else if (!test || holds(test, before, after)) {
            FB_PUSH(n->c, n->stack, n->states.items[id].next);
            FB_PUSH(n->c, n->stack, n->states.items[id].other);
        }
    }
}

static void close_members(nfa *n, fb_ids members, side before, side after)
{
    for (size_t m = 0; m < members.count; m++)
        FB_PUSH(n->c, n->stack, members.items[m]);
    close_over(n, before, after);
}

/* A state's key is its sorted members, and then what lies before it. */
static uint32_t subset_state(nfa *n, fb_dfa_builder *b, side before)
{
    close_over(n, before, UNKNOWN);
    if (n->matched != NO_STATE && n->states.items[n->matched].visit == n->visit) {
        FB_PUSH(n->c, n->stack, n->matched); /* The other threads no longer matter. */
        before = NOT_WORD;
        close_over(n, before, UNKNOWN);
    }
    sort_ids(n->c, n->reached);
    FB_PUSH(n->c, n->reached, before);
    return fb_dfa_state(b, n->reached.items, n->reached.count * sizeof *n->reached.items);
}

static fb_charset chars_of(const nfa *n, uint32_t id)
{
    const fb_expr *test = n->states.items[id].test;

    return test && test->kind == FB_EXPR_CHAR ? test->chars : (fb_charset){0};
}

static void add_cuts(nfa *n, fb_charset chars)
{
    for (size_t i = 0; i < chars.count; i++) {
        FB_PUSH(n->c, n->cuts, chars.items[i].low);
        FB_PUSH(n->c, n->cuts, chars.items[i].high + 1);
    }
}

/* Cuts the characters into ranges that the members treat alike. */
static void find_cuts(nfa *n, fb_ids members, side before)
{
    n->cuts.count = 0;
    for (size_t m = 0; m < members.count; m++)
        add_cuts(n, chars_of(n, members.items[m]));
    for (side after = WORD; after <= NOT_WORD && n->word.count; after++) {
        close_members(n, members, before, after);
        for (size_t m = 0; m < n->reached.count; m++)
            add_cuts(n, chars_of(n, n->reached.items[m]));
        add_cuts(n, after == WORD ? n->word : (fb_charset){&(fb_range){0, 0x7F}, 1, 1});
    }
    sort_ids(n->c, n->cuts);
}

static void add_subset_edges(nfa *n, fb_dfa_builder *b, fb_ids members, side before)
{
    find_cuts(n, members, before);
    for (size_t i = 0; i + 1 < n->cuts.count; i++) {
        uint32_t low = n->cuts.items[i], end = n->cuts.items[i + 1];
        fb_ids readers = members;

        if (low == end)
            continue;
        if (n->word.count) {
            close_members(n, members, before, side_of(n, low));
            readers = n->reached;
        }
        fb_spend(n->c, 2 * readers.count);
        for (size_t m = 0; m < readers.count; m++)
            if (fb_charset_has(chars_of(n, readers.items[m]), low))
                FB_PUSH(n->c, n->stack, n->states.items[readers.items[m]].next);
        if (n->stack.count)
            fb_dfa_add_edge(b, low, end - 1, subset_state(n, b, side_of(n, low)));
    }
}

/* Any text may come before the match if open_start, and after it if open_end. */
static const fb_dfa *determinize(fb_compiler *c, const fb_expr *expr, bool open_start,
                                 bool open_end)
{
    fb_expr *any_text = fb_expr_new(c, FB_EXPR_REPEAT, fb_expr_range(c, 0, FB_LAST_CHAR));
    fb_dfa_builder b = {.c = c};
    nfa n = {.c = c, .matched = NO_STATE};
    uint32_t end = add_state(&n, NULL, NO_STATE, NO_STATE), start;

    any_text->max = FB_UNBOUNDED;
    if (open_end)
        end = n.matched = add_expr(&n, any_text, end);
    start = add_expr(&n, expr, end);
    FB_PUSH(c, n.stack, open_start ? add_expr(&n, any_text, start) : start);
    subset_state(&n, &b, EDGE);
    for (const fb_memo_entry *state; (state = fb_dfa_next(&b));) {
        fb_ids members = {(uint32_t *)state->key, state->key_bytes / sizeof(uint32_t) - 1, 0};
        side before = members.items[members.count];

        add_subset_edges(&n, &b, members, before);
        close_members(&n, members, before, EDGE);
        fb_dfa_close_state(&b, n.states.items[MATCH].visit == n.visit);
    }
    return fb_dfa_finish(&b);
}

/* Rewrites ((?!X)C)*$, the usual way to say "without X", as C*$. Returns the texts without X. */
static const fb_dfa *take_exclusion(fb_compiler *c, fb_expr *rest, bool ends_anchored)
{
    const fb_expr *repeat, *step, *ahead;
    const fb_dfa *found;
    fb_expr *plain;

    if (rest->kind != FB_EXPR_SEQUENCE ||
        !(rest->parts.count == 2 ? rest->parts.items[1]->kind == FB_EXPR_END
                                 : rest->parts.count == 1 && ends_anchored))
        return fb_dfa_anything();
    repeat = rest->parts.items[0];
    step = repeat->kind == FB_EXPR_REPEAT ? repeat->parts.items[0] : NULL;
    if (!step || step->kind != FB_EXPR_SEQUENCE || step->parts.count != 2 ||
        step->parts.items[1]->kind != FB_EXPR_CHAR)
        return fb_dfa_anything();
    ahead = step->parts.items[0];
    /* An X that holds an assertion or may be empty could match at the very end, which is not tried.
     */
    if (ahead->kind != FB_EXPR_AHEAD || !ahead->negated ||
        fb_expr_has(ahead->parts.items[0], FB_EXPR_BEGIN))
        return fb_dfa_anything();
    found = determinize(c, ahead->parts.items[0], true, true);
    if (found->distance[0] == 0)
        return fb_dfa_anything();
    plain = fb_expr_new(c, FB_EXPR_REPEAT, step->parts.items[1]);
    plain->min = repeat->min;
    plain->max = repeat->max;
    *rest = *fb_expr_new(c, FB_EXPR_SEQUENCE, plain);
    FB_PUSH(c, rest->parts, fb_expr_new(c, FB_EXPR_END, NULL));
    return fb_dfa_not(c, found);
}

const fb_dfa *fb_dfa_from_regex(fb_compiler *c, const fb_expr *expr, fb_regex_use use)
{
    const fb_dfa *conditions = fb_dfa_anything();
    bool search = use & FB_REGEX_SEARCH, anchored = !search;
    fb_expr rest = *expr;

    /* Alternatives, and a group around the whole, each have a start of their own. */
    if (expr->kind == FB_EXPR_SEQUENCE && expr->parts.count == 1 &&
        expr->parts.items[0]->kind <= FB_EXPR_CHOICE)
        return fb_dfa_from_regex(c, expr->parts.items[0], use);
    if (expr->kind == FB_EXPR_CHOICE && fb_expr_has(expr, FB_EXPR_AHEAD)) {
        const fb_dfa *any = fb_dfa_from_strings(c, NULL, 0);

        for (size_t i = 0; i < expr->parts.count; i++)
            any = fb_dfa_or(c, any, fb_dfa_from_regex(c, expr->parts.items[i], use));
        return any;
    }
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
    if (anchored)
        conditions = fb_dfa_and(c, conditions, take_exclusion(c, &rest, !search));
    return fb_dfa_and(c, conditions, determinize(c, &rest, !anchored, search));
}

const fb_dfa *fb_dfa_from_pattern(fb_compiler *c, fb_text source, fb_regex_use use)
{
    return fb_dfa_from_regex(c, fb_regex_parse(fb_scanner_over(c, source), use), use);
}

const fb_dfa *fb_patterns_find(fb_compiler *c, fb_patterns *patterns, fb_text source, bool agreed)
{
    fb_memo_entry *entry = fb_memo_at(c, &patterns->by_source[agreed], source.data, source.length);

    if (!entry->constant)
        entry->constant =
            fb_dfa_from_pattern(c, source, FB_REGEX_SEARCH | (agreed ? FB_REGEX_AGREED : 0));
    return entry->constant;
}
