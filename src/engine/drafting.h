/* Runs the drafter between two steps, and gives each sequence the drafts worth verifying. */
#pragma once

#include "engine/batch.h"
#include "engine/rig.h"
#include "engine/scheduler.h"

typedef struct {
    fb_model *model;
    fb_scheduler *scheduler;
    fb_batch *batch;
    const fb_rig *rig;
    int32_t max_drafts;

    fb_speculator speculator;
    fb_draft_request *requests;
    fb_sample **samples;
    fb_proposal **proposals;
} fb_drafting;

/* The first five fields are set already. False without memory; it must still be destroyed. */
bool fb_drafting_init(fb_drafting *drafting);
void fb_drafting_destroy(fb_drafting *drafting); /* Accepts a zeroed one. */

/* Waits for the drafter, if it runs. */
fb_status fb_drafting_run(fb_drafting *drafting, fb_error *err);
