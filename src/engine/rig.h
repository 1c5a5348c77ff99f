/* The engine's insides, for benchmarks and tests. Call these on the thread that calls fb_step. */
#pragma once

#include "model/model.h"

/* Zeroed, the engine behaves as usual. */
typedef struct {
    bool skip_prompts; /* Take whatever the pages hold for a prompt's entries. */
    bool overlap;      /* Leave a step in progress between calls on the CPU too. */
    int32_t rows;      /* A lower limit on a step's rows. */

    bool fixed; /* Verify this many drafts, instead of choosing. */
    int32_t fixed_drafts;

    /* May change a sample's drafts and their confidences. The first draft is for `position`. */
    void (*revise)(void *user, int32_t position, int32_t count, int32_t *drafts,
                   float *confidences);
    /* Synthetic acceptance: how many drafts count as right, now that `verified` have been run. */
    int32_t (*accept)(void *user, int32_t verified);
} fb_rig;

void fb_rig_set(fb_engine *engine, const fb_rig *rig);

fb_backend *fb_rig_backend(fb_engine *engine);
fb_model *fb_rig_model(fb_engine *engine);
const char *fb_rig_folder(const fb_engine *engine);
int32_t fb_rig_rows(const fb_engine *engine); /* Of the latest step. */

/* The calls below need an engine with no work left. */

/* Puts seeded entries wherever this many samples, with this many pages in all, may come to read. */
void fb_rig_scramble(fb_engine *engine, int64_t pages, int32_t samples);

/* Moves the prefix cache off the device, and if `host`, leaves it only in the store. */
void fb_rig_evict(fb_engine *engine, bool host);

/* Forgets what speculation has learnt about costs and confidences. */
void fb_rig_forget(fb_engine *engine);
