/* Decides how many drafts to verify. Plain logic: it is told what things cost and what was
 * accepted.
 *
 * A draft's survival is the chance that it and those before it are all accepted. Verifying the
 * drafts with the highest survivals yields (sequences + their sum) tokens for the cost of a step
 * with that many more rows; the count with the best ratio wins. No choice here changes a token.
 */
#pragma once

#include "finback.h"

#define FB_COST_RUNGS 160

/* Seconds against a count, as measured lately. Counts are rounded up to a rung of a ladder. */
typedef struct {
    struct {
        float seconds;
        int32_t samples;
        int64_t updated;
    } rungs[FB_COST_RUNGS];
    int64_t records;
} fb_costs;

void fb_costs_record(fb_costs *costs, int32_t count, double seconds);

/* Starts zeroed. */
typedef struct {
    fb_costs step_costs;  /* By rows, of steps that only decode. */
    fb_costs draft_costs; /* By sequences. */

    /* By position: the chance of acceptance is sigmoid((1 + slope) * confidence + offset). */
    struct {
        float slope, offset;
        int32_t seen;
    } calibration[FB_MAX_DRAFTS];

    /* Fading sums over the steps with drafts, the drafter included. A plain step adds 1 to both. */
    double tokens, cost;
    int32_t rounds, rest, last_rest;
} fb_speculator;

typedef struct {
    float confidences[FB_MAX_DRAFTS]; /* The drafter's logits. */
    int32_t length;                   /* How many drafts could be verified, */
    int32_t chosen;                   /* and how many should. */
    uint8_t ranks[FB_MAX_DRAFTS];     /* Scratch. */
} fb_proposal;

/* Call once a step. False while the drafter rests because it has not been paying. */
bool fb_speculator_should_draft(fb_speculator *speculator);

/* Sets each proposal's `chosen`. The step has `rows` rows without drafts, and room for `room`. */
void fb_speculator_choose(fb_speculator *speculator, fb_proposal *const *proposals, int32_t count,
                          int32_t rows, int32_t room);

/* The outcome of a draft all of whose predecessors were right. */
void fb_speculator_observe(fb_speculator *speculator, int32_t position, float confidence,
                           bool accepted);
