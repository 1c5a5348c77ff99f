/* EPLB: which experts a layer's spare slots hold, and what share of their rows those take. Plain
 * logic, which every rank runs on the same numbers.
 *
 * An expert never leaves its home. Copies may take any share of its rows, so that one spare slot a
 * rank is enough to even out the load, and following a change seldom needs a move.
 */
#pragma once

#include "cluster/rank.h"

#define FB_MAX_SPARES 16

/* In pairs of a row and an expert, a rank and step. Below this, experts take the time that reading
 * their weights takes, and a copy would only add to that. */
#define FB_LEAST_BALANCED_LOAD 1024

typedef struct {
    int32_t expert; /* -1 for none. */
    float load;     /* What it takes of the expert's. */
} fb_copy;

typedef struct {
    int32_t experts, ranks, spares;
    fb_copy *copies; /* [ranks][spares] */
    float *load;     /* [experts]: pairs a step. The caller sets it. */
    bool *fixed;     /* [experts]: those that cannot be copied. Likewise. */
} fb_placement;

/* False without memory; it must still be destroyed. Fewer experts than ranks get no spares. */
bool fb_placement_init(fb_placement *placement, int32_t experts, int32_t ranks, int32_t spares);
void fb_placement_destroy(fb_placement *placement);

static inline fb_range fb_home_experts(const fb_placement *placement, int32_t rank)
{
    return fb_range_part(placement->experts, placement->ranks, rank);
}

static inline int32_t fb_home_rank(const fb_placement *placement, int32_t expert)
{
    return ((expert + 1) * placement->ranks - 1) / placement->experts;
}

/* A rank's slots are its own experts, and then its spares. */
typedef struct {
    int32_t from, from_slot, to, to_slot;
} fb_move;

/* Fits the placement to `load`, and returns how many moves that takes. A rank sends at most one
 * expert and receives at most one, and none move unless the gain pays for it. `moves` has
 * room for FB_MAX_RANKS, or is NULL to leave the copies where they are. */
int32_t fb_placement_revise(fb_placement *placement, fb_move *moves);

/* Writes FB_TICKETS for each expert. */
void fb_placement_deal(const fb_placement *placement, int32_t *tickets);
