#include "engine/batch.h"

#include <stdlib.h>
#include <string.h>

bool fb_batch_init(fb_batch *batch, const fb_model_limits *limits, bool processed_logprobs)
{
    *batch = (fb_batch){
        .rows = calloc(limits->logit_rows, sizeof *batch->rows),
        .adjustments = calloc(limits->adjustments, sizeof *batch->adjustments),
        .recent = calloc(limits->logit_rows, sizeof *batch->recent),
    };
    batch->sampling = (fb_sampling){.rows = batch->rows,
                                    .adjustments = batch->adjustments,
                                    .recent = batch->recent,
                                    .processed_logprobs = processed_logprobs};
    return batch->rows && batch->adjustments && batch->recent;
}

void fb_batch_destroy(fb_batch *batch)
{
    free(batch->rows);
    free(batch->adjustments);
    free(batch->recent);
}

void fb_batch_clear(fb_batch *batch)
{
    batch->row_count = 0;
    batch->sampling.adjustment_count = batch->sampling.recent_count = 0;
    batch->sampling.mask_count = 0;
}

void fb_batch_add_scores(fb_batch *batch, const fb_sample *sample, int32_t first, int32_t end)
{
    for (int32_t position = first + 1; position <= end; position++)
        batch->rows[batch->row_count++] =
            (fb_sample_row){.position = position,
                            .top_p = 1,
                            .repetition_penalty = 1,
                            .mask = -1,
                            .target = sample->sequence.tokens[position],
                            .top_logprobs = sample->job->prompt_top_logprobs};
}

void fb_batch_add_choices(fb_batch *batch, const fb_sample *sample, int32_t drafts)
{
    const fb_adjustments *adjustments = &sample->adjustments;
    const fb_sequence *sequence = &sample->sequence;
    fb_sampling *sampling = &batch->sampling;
    fb_sample_row row = sample->job->settings;

    row.sample = sample->index;
    row.first_adjustment = sampling->adjustment_count;
    row.adjustment_count = adjustments->count;
    row.first_recent = sampling->recent_count;
    if (adjustments->count > 0)
        memcpy(batch->adjustments + row.first_adjustment, adjustments->items,
               adjustments->count * sizeof *adjustments->items);
    sampling->adjustment_count += adjustments->count;
    for (int32_t i = 0; adjustments->penalized && i < drafts; i++)
        batch->recent[sampling->recent_count++] = sequence->tokens[sequence->length + i];
    for (int32_t i = 0; i <= drafts; i++) {
        row.position = sequence->length + i;
        row.recent_count = adjustments->penalized ? i : 0;
        batch->rows[batch->row_count++] = row;
    }
}
