#include "grammar/mask.h"

#include "base/numbers.h"

/* A search stops here, and leaves the few longer tokens to the tries. */
enum { SEARCH_CHARS = 24, SEARCH_STATES = 96 };

typedef struct {
    fb_chart *chart;
    const fb_token_index *index;
    uint32_t *mask, *searches;
    size_t tried;
} filling;

/* Every text over an alphabet of up to `chars` characters may follow. If `exact`, no longer one. */
typedef struct {
    uint32_t chars;
    bool exact;
} reach;

/* Breadth first through the states that an alphabet's texts lead to. */
typedef struct {
    fb_chart *chart;
    uint32_t visit, level;
    bool died, survived, looped, overflowed;
    size_t count;
    fb_state *states[SEARCH_STATES];
} search;

static void arrive(search *s, fb_state *state)
{
    s->survived = true;
    if (state->visit == s->visit) {
        s->looped |= state->level <= s->level;
    } else if (s->count == SEARCH_STATES) {
        s->overflowed = true;
    } else {
        state->visit = s->visit;
        state->level = s->level + 1;
        s->states[s->count++] = state;
    }
}

/* Tries every character of the run, from its byte `position` on. */
static void try_run(search *s, fb_state *state, const fb_digit_run *run, int position)
{
    fb_outlook *outlook = fb_chart_outlook(s->chart, state);

    for (unsigned byte = run->low[position];
         byte <= run->high[position] && !(s->died && s->survived);
         byte = outlook->segments[outlook->segment_of[byte]].high + 1u) {
        fb_state *next = fb_chart_step(s->chart, outlook, (uint8_t)byte);

        if (!next)
            s->died = true;
        else if (position + 1 < run->length)
            try_run(s, next, run, position + 1);
        else
            arrive(s, next);
    }
}

static reach find_reach(const filling *f, fb_state *start, fb_digit_runs alphabet,
                        uint32_t most_chars)
{
    search s;
    size_t done = 0;

    memset(&s, 0, offsetof(search, states));
    s.chart = f->chart;
    s.visit = start->visit = ++*f->searches;
    start->level = 0;
    s.states[s.count++] = start;
    for (; done < s.count; s.level++) {
        if (s.level >= FB_MIN(most_chars, SEARCH_CHARS) || s.overflowed)
            return (reach){s.level, false};
        s.survived = false;
        for (size_t end = s.count; done < end; done++)
            for (size_t r = 0; r < alphabet.count && !(s.died && s.survived); r++)
                try_run(&s, s.states[done], &alphabet.items[r], 0);
        if (s.died)
            return (reach){s.level, !s.survived && !s.looped};
    }
    return s.overflowed ? (reach){s.level, false} : (reach){FB_UNBOUNDED, true};
}

/* Sets the tokens below `node` that may follow `state`, but for those of up to `settled_chars`. */
static void walk(filling *f, const fb_trie_node *trie, const fb_trie_node *node, fb_state *state,
                 uint32_t settled_chars)
{
    fb_outlook *outlook = fb_chart_outlook(f->chart, state);
    const fb_trie_node *child = trie + node->first_child, *end = child + node->child_count;

    f->tried += node->child_count;
    for (; child < end; child++) {
        fb_state *next;

        if (child->most_chars <= settled_chars ||
            !(next = fb_chart_step(f->chart, outlook, child->byte)))
            continue;
        if (child->token >= 0)
            fb_mask_set(f->mask, child->token);
        if (child->child_count)
            walk(f, trie, child, next, settled_chars);
    }
}

static const uint32_t *within(const fb_token_index *index, uint32_t chars)
{
    return index->within_chars + FB_MIN(chars, index->most_chars) * index->mask_words;
}

static void add_common(uint32_t *restrict mask, const uint32_t *restrict a,
                       const uint32_t *restrict b, size_t words)
{
    for (size_t i = 0; i < words; i++)
        mask[i] |= a[i] & b[i];
}

static reach find_slice_reach(const filling *f, fb_state *state, const fb_slice *slice)
{
    reach found;

    if (slice->spaced && !(state = fb_chart_step(f->chart, fb_chart_outlook(f->chart, state), ' ')))
        return (reach){0, true};
    found = find_reach(f, state, slice->alphabet, slice->trie->most_chars);
    found.chars += slice->spaced && found.chars != FB_UNBOUNDED;
    return found;
}

static void fill_slice(filling *f, fb_state *state, const fb_slice *slice, reach known)
{
    const fb_token_index *index = f->index;

    if (!known.exact && known.chars < SEARCH_CHARS && slice != &index->slices[FB_SLICE_COUNT - 1]) {
        reach own = find_slice_reach(f, state, slice);

        if (own.chars > known.chars)
            add_common(f->mask, slice->mask, within(index, own.chars), index->mask_words);
        if (own.chars >= known.chars)
            known = own;
    }
    if (!known.exact && known.chars < slice->trie->most_chars)
        walk(f, slice->trie, slice->trie, state, known.chars);
}

size_t fb_mask_fill(fb_chart *chart, fb_state *state, const fb_token_index *index,
                    uint32_t *searches, uint32_t *mask)
{
    filling f = {chart, index, mask, searches, 0};
    reach plain = {fb_chart_outlook(chart, state)->open_chars, false};

    if (plain.chars < SEARCH_CHARS)
        plain =
            find_reach(&f, state, index->slices[FB_SLICE_COUNT - 1].alphabet, index->most_chars);
    if (plain.chars)
        memcpy(mask, within(index, plain.chars), index->mask_words * sizeof *mask);
    else
        memset(mask, 0, index->mask_words * sizeof *mask);
    for (int s = 0; s < FB_SLICE_COUNT; s++)
        fill_slice(&f, state, &index->slices[s], plain);
    walk(&f, index->unsliced, index->unsliced, state, 0);
    for (size_t i = 0; i < index->twins.count; i++)
        if (fb_mask_has(mask, index->twins.items[i].original))
            fb_mask_set(mask, index->twins.items[i].token);
    return f.tried;
}
