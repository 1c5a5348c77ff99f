/* Deterministic automata over characters: the sets of strings and numbers that schemas describe.
 * Unlike machines they can be intersected, complemented and tested for emptiness. */
#pragma once

#include "grammar/expression.h"

typedef struct {
    uint32_t low, high, target;
} fb_dfa_edge;

/* State 0 is the start. Each state's edges are in order and cover every character. */
typedef struct {
    uint32_t count;
    const uint32_t *first_edge; /* [count + 1] */
    const fb_dfa_edge *edges;
    const uint32_t *distance; /* [count] The fewest characters to acceptance, or FB_UNBOUNDED. */
} fb_dfa;

#define FB_EACH_EDGE(edge, dfa, state)                                                             \
    for (const fb_dfa_edge *edge = (dfa)->edges + (dfa)->first_edge[state]; /* NOLINT */           \
         (edge) < (dfa)->edges + (dfa)->first_edge[(state) + 1]; (edge)++)

static inline bool fb_dfa_is_live(const fb_dfa *dfa, uint32_t state)
{
    return dfa->distance[state] != FB_UNBOUNDED;
}

/* Surrogates cannot be written, so an edge of nothing else leads nowhere. */
static inline bool fb_dfa_edge_is_real(const fb_dfa_edge *edge)
{
    return edge->low < FB_FIRST_SURROGATE || edge->high > FB_LAST_SURROGATE;
}

const fb_dfa *fb_dfa_anything(void);
const fb_dfa *fb_dfa_from_strings(fb_compiler *c, const fb_text *strings, size_t count);
const fb_dfa *fb_dfa_from_lengths(fb_compiler *c, uint32_t min, uint32_t max);
const fb_dfa *fb_dfa_not(fb_compiler *c, const fb_dfa *dfa);
const fb_dfa *fb_dfa_and(fb_compiler *c, const fb_dfa *a, const fb_dfa *b);
const fb_dfa *fb_dfa_or(fb_compiler *c, const fb_dfa *a, const fb_dfa *b);
bool fb_dfa_matches(fb_compiler *c, const fb_dfa *dfa, fb_text text);

/* Given zero for some states and FB_UNBOUNDED for the others, fills in each state's distance to
 * the nearest of the former, along the edges that `usable` admits. */
void fb_dfa_measure(fb_compiler *c, const fb_dfa *dfa, bool (*usable)(const fb_dfa_edge *),
                    uint32_t *distance);

/* Builds an automaton from a description of its states, each named by a key of the caller's:
 * name the start, then for each key that fb_dfa_next gives, add edges in order and close it. */
typedef struct {
    fb_compiler *c;
    size_t extra_states; /* Allowed beyond the limit. */
    fb_memo ids;
    FB_LIST(const fb_memo_entry *) keys;
    FB_LIST(fb_dfa_edge) edges;
    fb_ids first_edge, distance;
    uint32_t dead, covered; /* The current state has edges for the characters below `covered`. */
} fb_dfa_builder;

uint32_t fb_dfa_state(fb_dfa_builder *b, const void *key, size_t key_bytes);
uint32_t fb_dfa_dead_state(fb_dfa_builder *b); /* Is never the start, and needs no describing. */
const fb_memo_entry *fb_dfa_next(fb_dfa_builder *b); /* NULL when all are described. */
void fb_dfa_add_edge(fb_dfa_builder *b, uint32_t low, uint32_t high, uint32_t target);
void fb_dfa_close_state(fb_dfa_builder *b, bool accepts); /* Gaps lead to the dead state. */
const fb_dfa *fb_dfa_finish(fb_dfa_builder *b);

/* pattern.c */

const fb_dfa *fb_dfa_from_regex(fb_compiler *c, const fb_expr *expr, fb_regex_use use);
const fb_dfa *fb_dfa_from_pattern(fb_compiler *c, fb_text source, fb_regex_use use);

/* The patterns of one schema, each compiled once. Starts zeroed. */
typedef struct {
    fb_memo by_source[2];
} fb_patterns;

const fb_dfa *fb_patterns_find(fb_compiler *c, fb_patterns *patterns, fb_text source, bool agreed);
