/* The engine's parts. engine.c puts them together, and step.c runs them. */
#pragma once

#include "engine/cache.h"
#include "engine/drafting.h"
#include "engine/inbox.h"
#include "engine/masks.h"
#include "engine/outputs.h"
#include "engine/role.h"

struct fb_engine {
    /* Fixed once it is open. */
    fb_info info;
    fb_layout layout;
    bool dummy_weights;
    void (*log)(void *context, const char *line);
    void *log_context;
    fb_hub_model *hub;
    fb_codec *codec;
    fb_digest root;
    fb_job_context job_context;

    fb_inbox inbox;
    fb_masks masks;
    fb_role_parts role;

    /* The rest belongs to the thread that steps. */
    fb_backend *backend;
    fb_model *model;
    fb_cache_system cache;
    fb_scheduler scheduler;
    fb_batch batch;
    fb_drafting drafting;
    fb_outputs outputs;
    fb_rig rig;
    fb_stats stats;

    bool in_progress; /* The scheduler's last step is on the device, */
    double started;   /* since then. */
    const fb_sample_result *results;

    STAILQ_HEAD(, fb_sample) news;    /* Samples that are due an output. */
    STAILQ_HEAD(, fb_sample) stopped; /* Ended by a stop string, and still in the scheduler. */
    fb_job_list retired;              /* The last outputs point into them. */
};

void fb_engine_log(const fb_engine *engine, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
