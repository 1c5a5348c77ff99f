/* What an engine adds as one of a fleet's workers. Zeroed, it is that of an engine on its own. */
#pragma once

#include "engine/job.h"
#include "fleet/encoder.h"

typedef struct {
    fb_image_entries entries;
    fb_encoder encoder; /* A vision worker's. The others have the next two, if they take images. */
    fb_vision_workers *vision_workers;
    fb_supplier *supplier;
} fb_role_parts;

/* Before the model loads: refuses options that contradict the role. */
fb_status fb_role_prepare(fb_role_parts *parts, const fb_options *options, fb_error *err);

/* Once `entries` is filled. The parts may not be moved. */
fb_status fb_role_start(fb_role_parts *parts, fb_worker_role role, fb_model *model, fb_error *err);

void fb_role_close(fb_role_parts *parts); /* After the jobs are freed, and before the store. */

/* Orders the embeddings that a sample awaits, and gives it those that have come. */
fb_status fb_role_supply(fb_role_parts *parts, fb_sample *sample, fb_error *err);
