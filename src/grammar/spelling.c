#include "grammar/spelling.h"

#include "base/numbers.h"

static uint32_t emit_hex_digit(fb_builder *b, uint8_t low, uint8_t high, uint32_t next)
{
    uint32_t node = fb_add_node(b);

    if (low <= 9)
        fb_add_edge(b, node, '0' + low, '0' + FB_MIN(high, 9), next);
    if (high >= 10) {
        fb_add_edge(b, node, 'a' + FB_MAX(low, 10) - 10, 'a' + high - 10, next);
        fb_add_edge(b, node, 'A' + FB_MAX(low, 10) - 10, 'A' + high - 10, next);
    }
    return node;
}

/* Returns a path for the four digits of each UTF-16 unit from low to high. */
static uint32_t emit_units(fb_builder *b, uint32_t low, uint32_t high, uint32_t next)
{
    fb_digit_runs runs = {0};
    uint32_t entry;

    if (low > high)
        return FB_NOWHERE;
    entry = fb_add_node(b);
    fb_digit_runs_add(b->c, &runs, (fb_range){low, high}, 4, 4);
    for (size_t r = 0; r < runs.count; r++) {
        uint32_t node = next;

        for (int i = 3; i >= 0; i--)
            node = emit_hex_digit(b, runs.items[r].low[i], runs.items[r].high[i], node);
        fb_add_link(b, entry, node);
    }
    return entry;
}

/* Adds what may follow \u for the characters in `range`. */
static void add_unit_escapes(fb_builder *b, uint32_t from, fb_range range)
{
    fb_add_link(b, from,
                emit_units(b, range.low, FB_MIN(range.high, FB_FIRST_SURROGATE - 1), FB_RETURN));
    fb_add_link(b, from,
                emit_units(b, FB_MAX(range.low, FB_LAST_SURROGATE + 1), FB_MIN(range.high, 0xFFFF),
                           FB_RETURN));
    /* Beyond that, pairs: the first and last leading units may each cover only part of a block. */
    for (uint32_t low = FB_MAX(range.low, 0x10000), high; low <= range.high; low = high + 1) {
        uint32_t second;

        high = FB_MIN(range.high, low | 0x3FF);
        if ((low & 0x3FF) == 0 && high < range.high)
            high = ((range.high + 1) & ~0x3FFu) - 1;
        second = emit_units(b, 0xDC00 | (low & 0x3FF), 0xDC00 | (high & 0x3FF), FB_RETURN);
        fb_add_link(b, from,
                    emit_units(b, 0xD800 + ((low - 0x10000) >> 10),
                               0xD800 + ((high - 0x10000) >> 10),
                               fb_emit_bytes(b, FB_TEXT("\\u"), second)));
    }
}

static void add_escapes(fb_builder *b, uint32_t from, fb_charset set)
{
    static const char names[] = "\"\\/bfnrt", meanings[] = "\"\\/\b\f\n\r\t";
    uint32_t after_backslash = fb_add_node(b), after_u = fb_add_node(b);

    fb_add_edge(b, from, '\\', '\\', after_backslash);
    fb_add_edge(b, after_backslash, 'u', 'u', after_u);
    for (size_t i = 0; names[i]; i++)
        if (fb_charset_has(set, (uint8_t)meanings[i]))
            fb_add_edge(b, after_backslash, names[i], names[i], FB_RETURN);
    for (size_t i = 0; i < set.count; i++)
        add_unit_escapes(b, after_u, set.items[i]);
}

/* The rule for a set's spellings of more than one byte. Most states of an automaton share one. */
static uint32_t long_spellings(fb_builder *b, fb_charset set, fb_spelling spelling)
{
    fb_memo_entry *entry =
        fb_memo_at(b->c, &b->charset_rules[spelling], set.items, set.count * sizeof *set.items);

    if (!entry->id) {
        uint32_t rule = fb_add_node(b);
        fb_charset wide = {0};

        for (size_t i = 0; i < set.count; i++)
            fb_charset_add(b->c, &wide, FB_MAX(set.items[i].low, 0x80), set.items[i].high);
        fb_add_chars(b, rule, wide, FB_RETURN);
        if (spelling == FB_SPELL_JSON)
            add_escapes(b, rule, set);
        entry->id = rule;
    }
    return entry->id;
}

static void add_clipped_edge(fb_builder *b, uint32_t from, fb_range range, fb_range clip,
                             uint32_t to)
{
    uint32_t low = FB_MAX(range.low, clip.low), high = FB_MIN(range.high, clip.high);

    if (low <= high)
        fb_add_edge(b, from, (uint8_t)low, (uint8_t)high, to);
}

/* Adds the one-byte spellings in `range`, and collects the characters that have longer ones.
 * Printable ASCII is written as \u00XX only where every character is allowed. */
static void add_short_spellings(fb_builder *b, uint32_t from, fb_range range, fb_spelling spelling,
                                uint32_t to, fb_charset *longer)
{
    static const fb_range plain[] = {{' ', '!'}, {'#', '['}, {']', 0x7F}};
    static const fb_range escaped[] = {
        {0, 0x1F}, {'"', '"'}, {'/', '/'}, {'\\', '\\'}, {0x7F, FB_LAST_CHAR}};

    if (spelling == FB_SPELL_RAW) {
        add_clipped_edge(b, from, range, (fb_range){0, 0x7F}, to);
        fb_charset_add(b->c, longer, FB_MAX(range.low, 0x80), range.high);
        return;
    }
    for (size_t i = 0; i < FB_COUNT(plain); i++)
        add_clipped_edge(b, from, range, plain[i], to);
    if (range.low == 0 && range.high == FB_LAST_CHAR)
        fb_charset_add(b->c, longer, range.low, range.high);
    else
        for (size_t i = 0; i < FB_COUNT(escaped); i++)
            fb_charset_add(b->c, longer, FB_MAX(range.low, escaped[i].low),
                           FB_MIN(range.high, escaped[i].high));
}

static void add_long_spellings(fb_builder *b, uint32_t from, fb_charset *longer,
                               fb_spelling spelling, uint32_t to)
{
    if (longer->count)
        fb_add_link(b, from,
                    fb_emit_op(b, FB_OP_CALL, long_spellings(b, *longer, spelling), 0, to));
    longer->count = 0;
}

uint32_t fb_spell_literal(fb_builder *b, fb_text text, fb_spelling spelling, uint32_t next)
{
    uint32_t entry = fb_add_node(b), node = entry;
    fb_charset longer = {0};

    for (const char *at = text.data; (size_t)(at - text.data) < text.length;) {
        uint32_t character = fb_utf8_next(&at), after = fb_add_node(b);

        add_short_spellings(b, node, (fb_range){character, character}, spelling, after, &longer);
        add_long_spellings(b, node, &longer, spelling, after);
        node = after;
    }
    fb_add_link(b, node, next);
    return entry;
}

typedef struct {
    fb_builder *b;
    const fb_dfa *dfa;
    fb_spelling spelling;
    uint32_t min, max;
    bool counted;
    /* [min][states] Row k: the fewest characters to acceptance, given that k are to be written. */
    uint32_t *shortest;
    uint32_t first_node; /* State s is node first_node + s. */
    /* By target, for the state being written: */
    uint32_t *sources;
    fb_charset *longer;
} speller;

/* Row k follows from row k - 1: one character, then at least k - 1 more. */
static void find_shortest(speller *s)
{
    const fb_dfa *dfa = s->dfa;
    size_t rows = FB_MAX(s->min, 1);

    s->shortest = fb_allocate(s->b->c, rows, dfa->count * sizeof *s->shortest);
    memcpy(s->shortest, dfa->distance, dfa->count * sizeof *s->shortest);
    for (size_t k = 1; k < rows; k++) {
        uint32_t *row = s->shortest + k * dfa->count;
        const uint32_t *previous = row - dfa->count;

        fb_spend(s->b->c, dfa->first_edge[dfa->count]);
        for (uint32_t state = 0; state < dfa->count; state++) {
            row[state] = FB_UNBOUNDED;
            FB_EACH_EDGE (edge, dfa, state)
                if (fb_dfa_edge_is_real(edge) && previous[edge->target] != FB_UNBOUNDED)
                    row[state] = FB_MIN(row[state], previous[edge->target] + 1);
        }
    }
}

/* Whether the text can end within its bounds if character number `count`, from 0, enters `target`.
 */
static bool can_finish(const speller *s, uint32_t count, uint32_t target)
{
    uint32_t owed = s->min > count + 1 ? s->min - count - 1 : 0;
    uint32_t rest = s->shortest[(size_t)owed * s->dfa->count + target];

    return rest != FB_UNBOUNDED && (s->max == FB_UNBOUNDED || (uint64_t)count + 1 + rest <= s->max);
}

/* Returns a node that is reached from `from`, counting one character, only at the counts from which
 * entering `target` can still end well. *enters is whether the count zero is among them. */
static uint32_t add_guard(const speller *s, uint32_t from, uint32_t target, bool *enters)
{
    fb_builder *b = s->b;
    uint32_t source = fb_add_node(b), rest = s->dfa->distance[target];
    uint32_t count =
        fb_emit_op(b, FB_OP_COUNT, s->max == FB_UNBOUNDED ? s->min : s->max, 0, source);
    fb_charset counts = {0};

    if (s->dfa == fb_dfa_anything()) {
        fb_charset_add(b->c, &counts, 0, s->max - 1);
    } else {
        fb_spend(b->c, s->min);
        for (uint32_t i = 0; i < s->min; i++)
            if (can_finish(s, i, target))
                fb_charset_add(b->c, &counts, i, i);
        if (s->max > rest)
            fb_charset_add(b->c, &counts, s->min, s->max - 1 - rest);
    }
    for (size_t i = 0; i < counts.count; i++)
        fb_add_link(b, from,
                    fb_emit_op(b, FB_OP_WITHIN, counts.items[i].low, counts.items[i].high, count));
    *enters |= fb_charset_has(counts, 0);
    return source;
}

/* Returns whether a first character could leave this state. */
static bool add_state(const speller *s, uint32_t state)
{
    const fb_dfa *dfa = s->dfa;
    uint32_t node = s->first_node + state;
    bool enters = false;

    FB_EACH_EDGE (edge, dfa, state) {
        uint32_t target = edge->target;

        if (!fb_dfa_is_live(dfa, target) || !fb_dfa_edge_is_real(edge))
            continue;
        if (!s->sources[target])
            s->sources[target] = s->counted ? add_guard(s, node, target, &enters) : node;
        add_short_spellings(s->b, s->sources[target], (fb_range){edge->low, edge->high},
                            s->spelling, s->first_node + target, &s->longer[target]);
    }
    FB_EACH_EDGE (edge, dfa, state) {
        add_long_spellings(s->b, s->sources[edge->target], &s->longer[edge->target], s->spelling,
                           s->first_node + edge->target);
        s->sources[edge->target] = 0;
    }
    return enters;
}

static bool has_plain_char(const fb_dfa_edge *edge)
{
    return fb_dfa_edge_is_real(edge) && edge->high >= ' ' &&
           (edge->low < edge->high || fb_is_plain(edge->low));
}

/* Marks the states that no plain text can lead astray, which saves masks from finding it out. */
static void mark_open_states(const speller *s)
{
    const fb_dfa *dfa = s->dfa;
    uint32_t *to_failure;

    if (s->counted && dfa != fb_dfa_anything())
        return;
    to_failure = FB_NEW(s->b->c, uint32_t, dfa->count);
    for (uint32_t state = 0; state < dfa->count; state++)
        to_failure[state] = fb_dfa_is_live(dfa, state) ? FB_UNBOUNDED : 0;
    fb_dfa_measure(s->b->c, dfa, has_plain_char, to_failure);
    for (uint32_t state = 0; state < dfa->count; state++)
        if (to_failure[state] == FB_UNBOUNDED)
            s->b->nodes.items[s->first_node + state] = (fb_node){.op = FB_OP_OPEN, .a = s->max};
}

uint32_t fb_spell_counted(fb_builder *b, const fb_dfa *dfa, fb_spelling spelling, uint32_t min,
                          uint32_t max, uint32_t next)
{
    speller s = {b, dfa, spelling, min, max, .counted = min > 0 || max != FB_UNBOUNDED};
    bool possible;

    if (min > max || !fb_dfa_is_live(dfa, 0))
        return FB_NOWHERE;
    if (max == 0)
        return dfa->distance[0] == 0 ? next : FB_NOWHERE;
    if (s.counted) {
        if (dfa != fb_dfa_anything())
            find_shortest(&s);
        next =
            fb_emit_op(b, FB_OP_WITHIN, min, FB_UNBOUNDED, fb_emit_op(b, FB_OP_SETTLE, 0, 0, next));
    }
    s.sources = FB_NEW(b->c, uint32_t, dfa->count);
    s.longer = FB_NEW(b->c, fb_charset, dfa->count);
    s.first_node = (uint32_t)b->nodes.count;
    for (uint32_t state = 0; state < dfa->count; state++) {
        uint32_t node = fb_add_node(b);

        if (dfa->distance[state] == 0)
            fb_add_link(b, node, next);
    }
    mark_open_states(&s);
    possible = add_state(&s, 0) || !s.counted || (min == 0 && dfa->distance[0] == 0);
    for (uint32_t state = 1; state < dfa->count; state++)
        add_state(&s, state);
    return possible ? s.first_node : FB_NOWHERE;
}

uint32_t fb_spell_dfa(fb_builder *b, const fb_dfa *dfa, fb_spelling spelling, uint32_t next)
{
    return fb_spell_counted(b, dfa, spelling, 0, FB_UNBOUNDED, next);
}
