#include "model/sampling.h"

#include <assert.h>
#include <string.h>

#include "base/numbers.h"
#include "model/family.h"

static size_t mask_bytes(const fb_model *model)
{
    return FB_CEIL_DIV(model->info.vocab_size, 32) * sizeof(uint32_t);
}

size_t fb_sampling_staged_bytes(const fb_model *model)
{
    size_t rows = model->limits.logit_rows;

    return fb_staged_bytes(rows * sizeof(fb_sample_row)) +
           fb_staged_bytes(model->limits.adjustments * sizeof(fb_adjustment)) +
           fb_staged_bytes(rows * FB_MAX_DRAFTS * sizeof(int32_t)) +
           fb_staged_bytes(rows * mask_bytes(model)) +
           fb_staged_bytes(rows * sizeof(fb_sample_result));
}

void *fb_upload_copy(fb_backend *backend, const void *host, size_t bytes)
{
    if (bytes == 0)
        return NULL;
    return backend->upload(backend, memcpy(backend->stage(backend, bytes), host, bytes), bytes);
}

const fb_sample_result *fb_model_sample(fb_model *model, const fb_sampling *sampling)
{
    fb_backend *backend = model->backend;
    int32_t rows = model->step.logit_rows;
    fb_sample_op op = {.rows = rows,
                       .logits = model->logits,
                       .processed_logprobs = sampling->processed_logprobs,
                       .host_settings = sampling->rows,
                       .recent_stride = 1,
                       .results = model->results};
    fb_sample_result *results;

    if (rows == 0)
        return NULL;
    assert(sampling->adjustment_count <= model->limits.adjustments);
    assert(sampling->recent_count <= rows * FB_MAX_DRAFTS && sampling->mask_count <= rows);
    op.settings = fb_upload_copy(backend, sampling->rows, rows * sizeof *op.settings);
    op.adjustments = fb_upload_copy(backend, sampling->adjustments,
                                    sampling->adjustment_count * sizeof *op.adjustments);
    op.recent =
        fb_upload_copy(backend, sampling->recent, sampling->recent_count * sizeof *op.recent);
    op.masks = fb_upload_copy(backend, sampling->masks, sampling->mask_count * mask_bytes(model));
    backend->sample(backend, &op);

    results = backend->stage(backend, rows * sizeof *results);
    backend->download(backend, results, op.results, rows * sizeof *results);
    return results;
}
