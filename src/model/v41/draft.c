/* DSpark, the drafter: a few window-only layers over the model's own hidden states.
 *
 * Its windows hold the context: an entry for each position that the model has run. A draft writes
 * its rows' entries just past those, where the model's next step overwrites them, so there is
 * nothing to roll back. Rows are ordered by draft and then by request, which makes each step of the
 * Markov head a run of rows.
 */
#include "base/numbers.h"
#include "model/sampling.h"
#include "model/v41/v41.h"

/* The context's window and the block after it touch at most this many window pages. */
#define PAGES_A_REQUEST 3

void fb_v41_store_context(const v41_model *m)
{
    const v41_drafter *drafter = &m->drafter;
    const v41_layer *stages = m->layers + m->layer_count;
    fb_backend *backend = m->base.backend;
    int32_t rows = fb_step_layer(&m->base.step, drafter->last_target).window;
    fb_product entries[V41_MAX_STAGES];

    if (rows == 0)
        return;
    backend->norm(backend,
                  &(fb_norm_op){.rows = rows, .in = drafter->taps, .out = drafter->taps_q8});
    FB_MULTIPLY(backend, {rows, drafter->main_proj, drafter->taps_q8, drafter->context});
    backend->norm(backend, &(fb_norm_op){.rows = rows,
                                         .in = drafter->context,
                                         .weight = drafter->main_norm,
                                         .eps = m->eps,
                                         .out = drafter->context_q8});
    for (int32_t i = 0; i < m->stage_count; i++)
        entries[i] =
            (fb_product){rows, stages[i].wkv, drafter->context_q8,
                         fb_tensor_columns(drafter->context_kv, i * FB_HEAD_DIM, FB_HEAD_DIM)};
    fb_multiply(backend, entries, m->stage_count);
    for (int32_t i = 0; i < m->stage_count; i++)
        backend->latents(
            backend, &(fb_latents_op){.rows = fb_rows_first(m->base.step.rows, rows),
                                      .kv = entries[i].out,
                                      .kv_norm = stages[i].kv_norm,
                                      .frequencies = stages[i].frequencies,
                                      .window = fb_window_cache(&m->base, stages[i].window_offset),
                                      .eps = m->eps});
}

size_t fb_v41_draft_staged_bytes(const v41_model *m)
{
    const fb_model_limits *limits = &m->base.limits;
    int32_t rows = limits->spans * m->drafter.block_size;

    return fb_staged_bytes(fb_row_block_bytes(rows, PAGES_A_REQUEST * limits->spans)) +
           fb_staged_bytes(rows * sizeof(fb_sample_row)) +
           fb_staged_bytes(limits->adjustments * sizeof(fb_adjustment)) +
           fb_staged_bytes(rows * sizeof(int32_t)) + fb_staged_bytes(rows * sizeof(float));
}

/* Every row of a request attends to the same entries: the context's, and all of its block's. */
static fb_rows plan_rows(const v41_model *m, const fb_draft_request *requests, int32_t count,
                         const int32_t **tokens)
{
    int32_t size = m->drafter.block_size;
    fb_row_block block = fb_row_block_stage(m->base.backend, size * count, PAGES_A_REQUEST * count);

    for (int32_t request = 0; request < count; request++) {
        int32_t position = requests[request].position;
        int32_t first = FB_MAX(position - 1 - m->base.depth.reach, 0), last = position + size - 1;
        int32_t windows =
            fb_row_block_add_table(&block, requests[request].window_pages, first, last);

        for (int32_t i = 0, row = request; i < size; i++, row += count) {
            block.tokens[row] = i == 0 ? requests[request].token : m->drafter.noise_token;
            block.rows[row] = (fb_row){.position = position + i,
                                       .pages = request,
                                       .windows = windows,
                                       .window_first = first,
                                       .window_last = last,
                                       .previous = -1};
        }
    }
    return fb_row_block_upload(m->base.backend, &block, tokens);
}

/* The sampler's operation for the first draft. The others' settings follow its own. */
static fb_sample_op plan_sampling(const v41_model *m, int32_t count, const fb_sampling *sampling)
{
    fb_backend *backend = m->base.backend;
    int32_t rows = m->drafter.block_size * count;
    fb_sample_row *settings = backend->stage(backend, rows * sizeof *settings);
    fb_sample_op op = {.rows = count,
                       .add = m->drafter.markov_logits,
                       .host_settings = settings,
                       .recent = m->drafter.tokens,
                       .recent_stride = count};

    for (int32_t row = 0; row < rows; row++) {
        settings[row] = sampling->rows[row % count];
        settings[row].position += row / count;
        settings[row].first_recent = row % count;
        settings[row].recent_count = row / count;
        settings[row].mask = settings[row].target = settings[row].top_logprobs = -1;
    }
    op.settings = backend->upload(backend, settings, rows * sizeof *settings);
    op.adjustments = fb_upload_copy(backend, sampling->adjustments,
                                    sampling->adjustment_count * sizeof *op.adjustments);
    return op;
}

/* Each guess adds the Markov head's term for the one before it, which never leaves the device. */
static void guess_in_turn(const v41_model *m, const int32_t *before, fb_sample_op op)
{
    const v41_drafter *drafter = &m->drafter;
    fb_backend *backend = m->base.backend;
    int32_t count = op.rows;

    for (int32_t first = 0; first < drafter->block_size * count; first += count) {
        fb_tensor e = fb_tensor_columns(fb_tensor_from(drafter->h_and_e, first), m->dim,
                                        drafter->markov_rank);

        backend->embed(backend, &(fb_embed_op){count, drafter->markov_embed, before, e});
        FB_MULTIPLY(backend, {count, drafter->markov_head, e, drafter->markov_logits});
        op.logits = fb_tensor_from(m->base.logits, first);
        op.tokens = drafter->tokens + first;
        backend->sample(backend, &op);
        before = op.tokens;
        op.host_settings += count;
        op.settings += count;
    }
}

static const void *download(fb_backend *backend, const void *device, size_t bytes)
{
    void *staged = backend->stage(backend, bytes);

    backend->download(backend, staged, device, bytes);
    return staged;
}

fb_drafts fb_v41_draft(fb_model *model, const fb_draft_request *requests, int32_t count,
                       const fb_sampling *sampling)
{
    const v41_model *m = (v41_model *)model;
    const v41_drafter *drafter = &m->drafter;
    const v41_layer *stage = m->layers + m->layer_count, *before = NULL;
    fb_backend *backend = model->backend;
    const int32_t *tokens;
    fb_rows rows = plan_rows(m, requests, count, &tokens);
    fb_sample_op first_guess = plan_sampling(m, count, sampling);
    fb_drafts drafts;

    if (model->dispatcher)
        fb_v41_begin_draft(m, count);
    backend->embed(backend, &(fb_embed_op){rows.count, m->embed, tokens, m->act.streams});
    for (int32_t i = 0; i < m->stage_count; i++, before = stage++)
        fb_v41_layer(m, stage, before, rows, (fb_layer_rows){rows.count, rows.count, rows.count});
    fb_v41_head(m, before, rows.count, drafter->norm,
                fb_tensor_columns(drafter->h_and_e, 0, m->dim));
    guess_in_turn(m, tokens, first_guess);
    FB_MULTIPLY(backend,
                {rows.count, drafter->confidence_head, drafter->h_and_e, drafter->confidences});

    drafts.tokens = download(backend, drafter->tokens, rows.count * sizeof *drafts.tokens);
    drafts.confidences =
        download(backend, drafter->confidences.data, rows.count * sizeof *drafts.confidences);
    return drafts;
}
