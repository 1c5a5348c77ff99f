/* From the options to how many ranks there are, and where. */
#pragma once

#include "model/model.h"

typedef struct {
    int32_t count, per_machine, group_size, spare_experts;
    bool on_gpu;
    bool near;       /* A machine's ranks reach each other's memory. */
    int32_t threads; /* Each one's, on the CPU. */
    double timeout_seconds;
} fb_ranks;

/* Whether the options leave the number of ranks to the model and to this machine's GPUs. */
bool fb_ranks_left_open(const fb_options *options);

fb_status fb_ranks_choose(const fb_options *options, fb_ranks *out, fb_error *err);

/* A rank that can be measured, but has no team or back end yet. */
fb_rank fb_ranks_seat(const fb_ranks *ranks, int32_t index);

/* Whether groups can share this model's prompts under these limits. */
fb_status fb_ranks_check_sharing(const fb_model_info *info, const fb_model_limits *limits,
                                 fb_error *err);
