#include "grammar/dfa.h"

#include "base/numbers.h"

uint32_t fb_dfa_state(fb_dfa_builder *b, const void *key, size_t key_bytes)
{
    fb_memo_entry *entry = fb_memo_at(b->c, &b->ids, key, key_bytes);

    if (!entry->id) {
        if (b->keys.count >= FB_MAX_DFA_STATES + b->extra_states)
            fb_refuse(b->c, "too complex: it needs more than the limit of %d states",
                      FB_MAX_DFA_STATES);
        FB_PUSH(b->c, b->keys, entry);
        entry->id = (uint32_t)b->keys.count;
    }
    return entry->id - 1;
}

uint32_t fb_dfa_dead_state(fb_dfa_builder *b)
{
    if (!b->dead)
        b->dead = fb_dfa_state(b, "", 0);
    return b->dead;
}

const fb_memo_entry *fb_dfa_next(fb_dfa_builder *b)
{
    for (;;) {
        size_t state = b->distance.count;

        FB_PUSH(b->c, b->first_edge, (uint32_t)b->edges.count);
        b->covered = 0;
        if (state == b->keys.count)
            return NULL;
        if (b->keys.items[state]->key_bytes)
            return b->keys.items[state];
        fb_dfa_close_state(b, false);
    }
}

void fb_dfa_add_edge(fb_dfa_builder *b, uint32_t low, uint32_t high, uint32_t target)
{
    if (low > b->covered)
        fb_dfa_add_edge(b, b->covered, low - 1, fb_dfa_dead_state(b));
    if (low > 0 && b->edges.items[b->edges.count - 1].target == target)
        b->edges.items[b->edges.count - 1].high = high;
    else
        FB_PUSH(b->c, b->edges, (fb_dfa_edge){low, high, target});
    b->covered = high + 1;
}

void fb_dfa_close_state(fb_dfa_builder *b, bool accepts)
{
    if (b->covered <= FB_LAST_CHAR)
        fb_dfa_add_edge(b, b->covered, FB_LAST_CHAR, fb_dfa_dead_state(b));
    FB_PUSH(b->c, b->distance, accepts ? 0 : FB_UNBOUNDED);
}

void fb_dfa_measure(fb_compiler *c, const fb_dfa *dfa, bool (*usable)(const fb_dfa_edge *),
                    uint32_t *distance)
{
    struct arrival {
        uint32_t source, next;
    } *arrivals = FB_NEW(c, struct arrival, dfa->first_edge[dfa->count] + 1);
    uint32_t *first = FB_NEW(c, uint32_t, dfa->count), *queue = FB_NEW(c, uint32_t, dfa->count);
    uint32_t arrival_count = 0, queued = 0;

    for (uint32_t state = 0; state < dfa->count; state++) {
        if (distance[state] == 0) {
            queue[queued++] = state;
            continue;
        }
        FB_EACH_EDGE (edge, dfa, state) {
            if (usable(edge)) {
                arrivals[++arrival_count] = (struct arrival){state, first[edge->target]};
                first[edge->target] = arrival_count;
            }
        }
    }
    for (uint32_t done = 0; done < queued; done++) {
        for (uint32_t i = first[queue[done]]; i; i = arrivals[i].next) {
            if (distance[arrivals[i].source] == FB_UNBOUNDED) {
                distance[arrivals[i].source] = distance[queue[done]] + 1;
                queue[queued++] = arrivals[i].source;
            }
        }
    }
}

const fb_dfa *fb_dfa_finish(fb_dfa_builder *b)
{
    fb_dfa *dfa = FB_NEW(b->c, fb_dfa, 1);

    *dfa = (fb_dfa){(uint32_t)b->distance.count, b->first_edge.items, b->edges.items,
                    b->distance.items};
    fb_dfa_measure(b->c, dfa, fb_dfa_edge_is_real, b->distance.items);
    return dfa;
}

const fb_dfa *fb_dfa_anything(void)
{
    static const uint32_t first_edge[] = {0, 1}, distance[] = {0};
    static const fb_dfa_edge loop = {0, FB_LAST_CHAR, 0};
    static const fb_dfa anything = {1, first_edge, &loop, distance};

    return &anything;
}

const fb_dfa *fb_dfa_from_strings(fb_compiler *c, const fb_text *strings, size_t count)
{
    /* A state is the run of sorted strings that share their first `offset` bytes. */
    struct run {
        uint32_t first, end, offset;
    } run = {0, (uint32_t)count, 0};
    const fb_text *sorted = fb_texts_sorted(c, strings, count).items;
    fb_dfa_builder b = {.c = c};

    for (size_t i = 0; i < count; i++)
        b.extra_states += strings[i].length;
    fb_dfa_state(&b, &run, sizeof run);
    for (const fb_memo_entry *state; (state = fb_dfa_next(&b));) {
        bool accepts = false;

        memcpy(&run, state->key, sizeof run);
        for (; run.first < run.end && sorted[run.first].length == run.offset; run.first++)
            accepts = true;
        while (run.first < run.end) {
            const char *shared = sorted[run.first].data + run.offset, *after = shared;
            uint32_t character = fb_utf8_next(&after), width = (uint32_t)(after - shared);
            struct run next = {run.first, run.first + 1, run.offset + width};

            while (next.end < run.end && sorted[next.end].length >= next.offset &&
                   !memcmp(sorted[next.end].data + run.offset, shared, width))
                next.end++;
            fb_dfa_add_edge(&b, character, character, fb_dfa_state(&b, &next, sizeof next));
            run.first = next.end;
        }
        fb_dfa_close_state(&b, accepts);
    }
    return fb_dfa_finish(&b);
}

const fb_dfa *fb_dfa_from_lengths(fb_compiler *c, uint32_t min, uint32_t max)
{
    fb_dfa_builder b = {.c = c};
    uint32_t length = 0;

    fb_dfa_state(&b, &length, sizeof length);
    for (; fb_dfa_next(&b); length++) {
        uint32_t next = max == FB_UNBOUNDED ? FB_MIN(length + 1, min) : length + 1;

        if (length < max)
            fb_dfa_add_edge(&b, 0, FB_LAST_CHAR, fb_dfa_state(&b, &next, sizeof next));
        fb_dfa_close_state(&b, length >= min);
    }
    return fb_dfa_finish(&b);
}

const fb_dfa *fb_dfa_not(fb_compiler *c, const fb_dfa *dfa)
{
    fb_dfa *complement = FB_NEW(c, fb_dfa, 1);
    uint32_t *distance = FB_NEW(c, uint32_t, dfa->count);

    for (uint32_t state = 0; state < dfa->count; state++)
        distance[state] = dfa->distance[state] == 0 ? FB_UNBOUNDED : 0;
    *complement = *dfa;
    complement->distance = distance;
    fb_dfa_measure(c, complement, fb_dfa_edge_is_real, distance);
    return complement;
}

const fb_dfa *fb_dfa_and(fb_compiler *c, const fb_dfa *a, const fb_dfa *b)
{
    fb_dfa_builder product = {.c = c, .extra_states = FB_MAX(a->count, b->count)};
    uint32_t pair[2] = {0, 0};

    if (a == fb_dfa_anything() || a == b)
        return b;
    if (b == fb_dfa_anything())
        return a;
    fb_dfa_state(&product, pair, sizeof pair);
    for (const fb_memo_entry *state; (state = fb_dfa_next(&product));) {
        const fb_dfa_edge *x, *y;

        memcpy(pair, state->key, sizeof pair);
        x = &a->edges[a->first_edge[pair[0]]];
        y = &b->edges[b->first_edge[pair[1]]];
        for (uint32_t low = 0, high; low <= FB_LAST_CHAR; low = high + 1) {
            uint32_t next[2] = {x->target, y->target};

            fb_spend(c, 1);
            high = FB_MIN(x->high, y->high);
            if (fb_dfa_is_live(a, next[0]) && fb_dfa_is_live(b, next[1]))
                fb_dfa_add_edge(&product, low, high, fb_dfa_state(&product, next, sizeof next));
            x += x->high == high;
            y += y->high == high;
        }
        fb_dfa_close_state(&product, a->distance[pair[0]] == 0 && b->distance[pair[1]] == 0);
    }
    return fb_dfa_finish(&product);
}

const fb_dfa *fb_dfa_or(fb_compiler *c, const fb_dfa *a, const fb_dfa *b)
{
    return fb_dfa_not(c, fb_dfa_and(c, fb_dfa_not(c, a), fb_dfa_not(c, b)));
}

bool fb_dfa_matches(fb_compiler *c, const fb_dfa *dfa, fb_text text)
{
    uint32_t state = 0;

    for (const char *at = text.data; (size_t)(at - text.data) < text.length;) {
        const fb_dfa_edge *first = &dfa->edges[dfa->first_edge[state]], *edge = first;
        uint32_t character = fb_utf8_next(&at);

        while (edge->high < character)
            edge++;
        fb_spend(c, 1 + (size_t)(edge - first));
        state = edge->target;
    }
    return dfa->distance[state] == 0;
}
