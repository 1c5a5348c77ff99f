/* The sampler's settings for one step, or for one round of drafts. */
#pragma once

#include "engine/job.h"
#include "model/model.h"

typedef struct {
    fb_sample_row *rows;
    fb_adjustment *adjustments;
    int32_t *recent;
    int32_t row_count;
    fb_sampling sampling; /* A view of the above. */
} fb_batch;

/* False without memory; the batch must still be destroyed. */
bool fb_batch_init(fb_batch *batch, const fb_model_limits *limits, bool processed_logprobs);
void fb_batch_destroy(fb_batch *batch); /* Accepts a zeroed one. */

void fb_batch_clear(fb_batch *batch);

/* Adds the rows that score the prompt's tokens after positions [first, end). */
void fb_batch_add_scores(fb_batch *batch, const fb_sample *sample, int32_t first, int32_t end);

/* Adds the rows that choose the sample's next token, and the one after each of `drafts` drafts. */
void fb_batch_add_choices(fb_batch *batch, const fb_sample *sample, int32_t drafts);
