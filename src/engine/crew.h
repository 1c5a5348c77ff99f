/* One machine's ranks: an engine each, on a thread of its own. They all step together. */
#pragma once

#include "cluster/machines.h"
#include "engine/parcel.h"
#include "engine/ranks.h"

typedef struct {
    fb_machine machine;
    fb_ranks ranks;
    int32_t first;      /* Of its ranks, which the arrays start with. */
    fb_courier courier; /* To the other machines, if there are any. */
    fb_team *team;
    fb_engine *engines[FB_MAX_RANKS];
    fb_report reports[FB_MAX_RANKS]; /* Of the last step. */

    const fb_options *options; /* While it opens. */
    fb_rank seats[FB_MAX_RANKS];
    fb_digest settings[FB_MAX_RANKS][FB_MAX_RANKS]; /* Each rank's table of all ranks'. */
} fb_crew;

/* Returns when all machines have loaded the model. *out is NULL on failure. */
fb_status fb_crew_open(const fb_options *options, fb_crew **out, fb_error *err);

/* `together` if the other machines are closing too. A crew with a stuck rank is left as it is. */
void fb_crew_close(fb_crew *crew, bool together);

fb_status fb_crew_step(fb_crew *crew, fb_error *err);

/* Any thread may call it. */
void fb_crew_cancel(fb_crew *crew, uint64_t id);
