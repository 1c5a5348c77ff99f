/* An Earley parser for machines, whose states are remembered so that it runs like an automaton.
 *
 * An item is a node, a register, and the set of callers to return to. Sets are interned by content,
 * not tied to a position in the text, so a loop comes back to the very same state, and a step made
 * before costs two loads. Left recursion and ambiguity need nothing special. States never change
 * their meaning, so rolling back is keeping an old pointer.
 */
#pragma once

#include "grammar/machine.h"

typedef struct fb_state fb_state;

typedef struct {
    uint32_t node, counter;
    uint32_t callers; /* The id of a set of items at calls. */
    uint32_t rule;    /* What those callers called, to reach this item. */
} fb_item;

/* A run of bytes that all lead to the same state. */
typedef struct {
    fb_state *target; /* NULL if none. Only meaningful once `known`. */
    uint8_t low, high;
    bool known;
} fb_segment;

/* What may follow a state. */
typedef struct {
    uint8_t segment_of[256];
    bool accepts;
    uint32_t open_chars; /* Any plain text of this length may follow. */
    uint32_t reader_count;
    const fb_item *readers; /* The items that can take a byte. */
    fb_segment segments[];
} fb_outlook;

/* The items just after a byte, or else a set of callers. */
struct fb_state {
    fb_outlook *outlook; /* NULL until the state is first left. */
    fb_state *next_in_bucket;
    uint32_t id, hash, count;
    uint32_t visit, level; /* For searches by the chart's owner. */
    const uint32_t *mask;  /* The owner's too. */
    fb_item items[];
};

typedef struct {
    fb_item *items;
    size_t count, capacity;
} fb_items;

/* Starts zeroed but for `machine`. */
typedef struct {
    const fb_machine *machine;
    fb_arena arena;
    fb_state **sets, **buckets; /* By id, and by hash. */
    size_t set_count, set_capacity, bucket_count;
    size_t kept_bytes; /* The arena's size after it was last collected. */

    size_t work;
    enum { FB_CHART_OK, FB_CHART_TOO_SLOW, FB_CHART_TOO_BIG, FB_CHART_NO_MEMORY } trouble;

    /* Scratch */
    fb_items closure, gathered;
    struct fb_seen *seen;
    size_t seen_capacity;
    uint32_t round;
} fb_chart;

void fb_chart_free(fb_chart *chart);

/* Starts one operation, with a fresh allowance of work. If the chart has grown large, drops all but
 * what `roots` need, updates those that are not NULL, and returns true. */
bool fb_chart_begin(fb_chart *chart, fb_state **roots, size_t root_count);

/* Ends it. After a failure, the answers given since fb_chart_begin are not to be trusted. */
fb_status fb_chart_end(const fb_chart *chart, fb_error *err);

/* These return NULL where no text can follow, and after trouble. */
fb_state *fb_chart_start(fb_chart *chart, uint32_t rule);
fb_state *fb_chart_follow(fb_chart *chart, const fb_outlook *outlook, fb_segment *segment);

fb_outlook *fb_chart_expand(fb_chart *chart, fb_state *state); /* Never NULL. */

static inline fb_outlook *fb_chart_outlook(fb_chart *chart, fb_state *state)
{
    return state->outlook ? state->outlook : fb_chart_expand(chart, state);
}

static inline fb_state *fb_chart_step(fb_chart *chart, fb_outlook *outlook, uint8_t byte)
{
    fb_segment *segment = &outlook->segments[outlook->segment_of[byte]];

    return segment->known ? segment->target : fb_chart_follow(chart, outlook, segment);
}
