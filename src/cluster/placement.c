#include "cluster/placement.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"

/* A move costs what this many pairs do: 19 MB at 50 GB/s, against 71 MFLOP at 1.3 PFLOP/s. */
#define MOVE_PAIRS 7000.0f
#define PAYBACK_STEPS 512.0f

enum {
    SWEEPS = 24,
    TRIAL_SWEEPS = 6,
    TRIAL_SLOTS = 6,
    MOST_EXPERTS = 1024,
};

/* A placement being tried out, with what follows from it. */
typedef struct {
    const fb_placement *of;
    float rank_load[FB_MAX_RANKS];
    float home_load[MOST_EXPERTS]; /* What copies leave of each expert's. */
    fb_copy copies[FB_MAX_RANKS * FB_MAX_SPARES];
} layout;

static int32_t copy_count(const fb_placement *placement)
{
    return placement->ranks * placement->spares;
}

bool fb_placement_init(fb_placement *placement, int32_t experts, int32_t ranks, int32_t spares)
{
    *placement = (fb_placement){experts, ranks, experts < ranks ? 0 : spares, .copies = NULL};
    placement->copies = calloc(copy_count(placement) + 1, sizeof *placement->copies);
    placement->load = calloc(experts, sizeof *placement->load);
    placement->fixed = calloc(experts, sizeof *placement->fixed);
    for (int32_t i = 0; placement->copies && i < copy_count(placement); i++)
        placement->copies[i].expert = -1;
    return placement->copies && placement->load && placement->fixed;
}

void fb_placement_destroy(fb_placement *placement)
{
    free(placement->copies);
    free(placement->load);
    free(placement->fixed);
}

static void assign(layout *to, const layout *from)
{
    to->of = from->of;
    memcpy(to->rank_load, from->rank_load, from->of->ranks * sizeof *to->rank_load);
    memcpy(to->home_load, from->home_load, from->of->experts * sizeof *to->home_load);
    memcpy(to->copies, from->copies, copy_count(from->of) * sizeof *to->copies);
}

/* Gives a copy more of its expert's load, or less, as far as there is any. */
static void shift(layout *l, int32_t index, float load)
{
    fb_copy *copy = &l->copies[index];

    load = FB_MAX(FB_MIN(load, l->home_load[copy->expert]), -copy->load);
    copy->load += load;
    l->home_load[copy->expert] -= load;
    l->rank_load[index / l->of->spares] += load;
    l->rank_load[fb_home_rank(l->of, copy->expert)] -= load;
}

/* Each copy in turn levels its rank with its expert's home. That descends the sum of squares, whose
 * least also has the least peak. */
static void level(layout *l, int32_t sweeps)
{
    for (int32_t sweep = 0; sweep < sweeps; sweep++)
        for (int32_t i = 0; i < copy_count(l->of); i++)
            if (l->copies[i].expert >= 0)
                shift(l, i,
                      (l->rank_load[fb_home_rank(l->of, l->copies[i].expert)] -
                       l->rank_load[i / l->of->spares]) /
                          2);
}

static float spread_of(const layout *l, float mean)
{
    float sum = 0;

    for (int32_t rank = 0; rank < l->of->ranks; rank++)
        sum += (l->rank_load[rank] - mean) * (l->rank_load[rank] - mean);
    return sum;
}

/* The busiest of the ranks that are not in `passed`, or -1. */
static int32_t busiest(const layout *l, uint64_t passed)
{
    int32_t found = -1;

    for (int32_t rank = 0; rank < l->of->ranks; rank++)
        if (!(passed >> rank & 1) && (found < 0 || l->rank_load[rank] > l->rank_load[found]))
            found = rank;
    return found;
}

static int32_t hottest_at_home(const layout *l, int32_t rank)
{
    fb_range home = fb_home_experts(l->of, rank);
    int32_t found = -1;

    for (int32_t expert = home.first; expert < home.first + home.count; expert++)
        if (!l->of->fixed[expert] && (found < 0 || l->home_load[expert] > l->home_load[found]))
            found = expert;
    return found;
}

/* The slots most worth trying are those of idle ranks, whose copies do little. */
static int32_t next_slot(const layout *l, uint64_t passed)
{
    float least = INFINITY;
    int32_t found = -1;

    for (int32_t i = 0; i < copy_count(l->of); i++) {
        float busy = l->rank_load[i / l->of->spares] + l->copies[i].load;

        if (!(passed >> i / l->of->spares & 1) && busy < least) {
            least = busy;
            found = i;
        }
    }
    return found;
}

static void replace(layout *l, int32_t slot, int32_t expert)
{
    if (l->copies[slot].expert >= 0)
        shift(l, slot, -INFINITY);
    l->copies[slot] = (fb_copy){expert, 0};
    level(l, TRIAL_SWEEPS);
}

/* Copies the expert to the slot where that helps most, if it relieves its home enough to pay.
 * Returns the slot, or -1. */
static int32_t place(layout *l, int32_t expert, uint64_t receivers, float mean)
{
    int32_t home = fb_home_rank(l->of, expert), best = -1, slot;
    uint64_t passed = receivers | (uint64_t)1 << home;
    float least = spread_of(l, mean);
    layout trial;

    for (int32_t i = 0; i < TRIAL_SLOTS && (slot = next_slot(l, passed)) >= 0; i++) {
        passed |= (uint64_t)1 << slot / l->of->spares;
        assign(&trial, l);
        replace(&trial, slot, expert);
        if (spread_of(&trial, mean) < least &&
            (l->rank_load[home] - trial.rank_load[home]) * PAYBACK_STEPS > MOVE_PAIRS) {
            least = spread_of(&trial, mean);
            best = slot;
        }
    }
    if (best >= 0)
        replace(l, best, expert);
    return best;
}

static int32_t choose_moves(layout *l, float mean, fb_move *moves)
{
    const fb_placement *placement = l->of;
    uint64_t senders = 0, receivers = 0;
    int32_t count = 0, from;

    while ((from = busiest(l, senders)) >= 0 &&
           (l->rank_load[from] - mean) * PAYBACK_STEPS > MOVE_PAIRS) {
        int32_t expert = hottest_at_home(l, from);
        int32_t slot = expert < 0 ? -1 : place(l, expert, receivers, mean);
        int32_t to = slot / placement->spares;

        senders |= (uint64_t)1 << from;
        if (slot < 0)
            continue;
        receivers |= (uint64_t)1 << to;
        moves[count++] = (fb_move){from, expert - fb_home_experts(placement, from).first, to,
                                   fb_home_experts(placement, to).count + slot % placement->spares};
    }
    return count;
}

/* Starts from the shares that there are, and returns the mean load. */
static float start(layout *l, const fb_placement *placement)
{
    float total = 0;

    l->of = placement;
    memset(l->rank_load, 0, sizeof l->rank_load);
    for (int32_t expert = 0; expert < placement->experts; expert++) {
        l->home_load[expert] = placement->load[expert];
        l->rank_load[fb_home_rank(placement, expert)] += placement->load[expert];
        total += placement->load[expert];
    }
    for (int32_t i = 0; i < copy_count(placement); i++) {
        l->copies[i] = (fb_copy){placement->copies[i].expert, 0};
        if (l->copies[i].expert >= 0)
            shift(l, i, placement->copies[i].load);
    }
    return total / placement->ranks;
}

int32_t fb_placement_revise(fb_placement *placement, fb_move *moves)
{
    layout kept, moved;
    float mean = start(&kept, placement);
    int32_t count;

    if (mean < FB_LEAST_BALANCED_LOAD || placement->spares == 0) {
        for (int32_t i = 0; i < copy_count(placement); i++)
            placement->copies[i].load = 0;
        return 0;
    }
    level(&kept, SWEEPS);
    assign(&moved, &kept);
    count = moves ? choose_moves(&moved, mean, moves) : 0;
    level(&moved, SWEEPS);

    /* The moves run side by side, so together they cost a step what one does. */
    float gain = kept.rank_load[busiest(&kept, 0)] - moved.rank_load[busiest(&moved, 0)];
    bool pays = count > 0 && gain * PAYBACK_STEPS > MOVE_PAIRS;

    memcpy(placement->copies, pays ? moved.copies : kept.copies,
           copy_count(placement) * sizeof *placement->copies);
    return pays ? count : 0;
}

void fb_placement_deal(const fb_placement *placement, int32_t *tickets)
{
    float dealt[MOST_EXPERTS] = {0}; /* The share of each expert that copies have so far. */

    for (int32_t expert = 0; expert < placement->experts; expert++) {
        int32_t rank = fb_home_rank(placement, expert);
        int32_t home = fb_address(rank, expert - fb_home_experts(placement, rank).first);

        for (int32_t ticket = 0; ticket < FB_TICKETS; ticket++)
            tickets[expert * FB_TICKETS + ticket] = home;
    }
    for (int32_t i = 0; i < copy_count(placement); i++) {
        fb_copy copy = placement->copies[i];
        int32_t rank = i / placement->spares;
        int32_t slot = fb_home_experts(placement, rank).count + i % placement->spares;

        if (copy.load <= 0)
            continue;

        long first = lroundf(dealt[copy.expert] * FB_TICKETS);

        dealt[copy.expert] =
            fminf(dealt[copy.expert] + copy.load / placement->load[copy.expert], 1);
        for (long ticket = first; ticket < lroundf(dealt[copy.expert] * FB_TICKETS); ticket++)
            tickets[copy.expert * FB_TICKETS + ticket] = fb_address(rank, slot);
    }
}
