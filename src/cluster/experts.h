/* A rank's share of every layer's experts, and keeping the ranks' loads even. */
#pragma once

#include "cluster/placement.h"

typedef struct {
    const fb_experts *experts; /* NULL on a rank that has none of them. */
    int32_t top;
    fb_placement placement;
    int32_t *tickets; /* On the device, */
    uint32_t *load;   /* as is this rank's count of rows by expert, */
    int32_t passes;   /* over this many passes. */
    int32_t pairs;    /* All ranks', in the last of them. */
} fb_expert_layer;

typedef struct {
    fb_rank *rank;
    fb_backend *backend;
    fb_expert_layer *layers;
    int32_t layer_count, most_experts;
    uint64_t moves; /* So far, on all ranks. */

    int32_t turn, turn_passes; /* The layer whose load was read last, and its passes. */
    uint32_t *counted, *zeros; /* Host memory that the device copies. */
    int32_t *dealt;            /* Likewise. */
    uint32_t *loads;           /* Each rank's counts, and whether each expert is fixed. */
    fb_transfer messages[2 * FB_EXPERT_REGIONS];
} fb_expert_share;

/* Both are false without memory. The share must still be destroyed. */
bool fb_expert_share_init(fb_expert_share *share, fb_rank *rank, fb_backend *backend,
                          int32_t layers, int32_t most_experts);
bool fb_expert_share_add(fb_expert_share *share, int32_t index, int32_t experts, int32_t top);
void fb_expert_share_destroy(fb_expert_share *share);

/* Queued after each step: revises one layer's placement, and copies the experts that move. The
 * device has finished a step since the last call. */
void fb_expert_share_tend(fb_expert_share *share);
