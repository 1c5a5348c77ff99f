/* Engines of several ranks, on the engine tests' harness. On a GPU they all share the one. */
#pragma once

#include "engine/engine.h"
#include "engine/harness.h"

static inline fb_options options_for(int32_t ranks)
{
    fb_options options = plain_options();

    options.data_parallel_size = ranks;
    options.share_gpu = true;
    options.rank_timeout_seconds = subject.device == FB_DEVICE_CUDA ? 2 : 0;
    return options;
}

static inline fb_engine *rank_engine(int32_t rank)
{
    return fb_front_rank(engine->front, rank);
}

static inline void rig_all(fb_rig rig)
{
    for (int32_t rank = 0; rank < fb_engine_info(engine)->plan.ranks; rank++)
        fb_rig_set(rank_engine(rank), &rig);
}
