/* The forward pass.
 *
 * A token carries four streams. Each sub-layer reads a mix of them and writes its output back, and
 * one `mix` operation does the last sub-layer's write together with the next one's read. The
 * write's coefficients are a product of the streams, which runs beside the sub-layer's first.
 */
#include "model/v41/v41.h"

/* With this many rows an expert on average, even skewed routing leaves few experts out. */
#define ROWS_THAT_REACH_ALL 12

/* A view of the same memory with shorter rows, for the drafter's fewer experts. */
static fb_tensor narrowed(fb_tensor tensor, int32_t cols)
{
    tensor.stride = tensor.cols = cols;
    return tensor;
}

static fb_tensor expert_outs(const v41_model *m, const v41_layer *layer)
{
    return narrowed(m->act.expert_outs, (layer->top + 1) * m->dim);
}

/* mHC. */

static fb_mix_op mix_of(const v41_model *m, int32_t rows)
{
    return (fb_mix_op){.rows = rows,
                       .streams = m->act.streams,
                       .state = m->act.mix_state,
                       .norm_eps = m->eps,
                       .hc_eps = m->hc_eps,
                       .sinkhorn_rounds = m->sinkhorn_rounds};
}

static fb_mix_op mix_writing(const v41_model *m, int32_t rows, const v41_mixer *mixer,
                             fb_tensor projection, fb_tensor y)
{
    fb_mix_op mix = mix_of(m, rows);

    mix.y = y;
    mix.projection = projection;
    mix.scale = mixer->scale;
    mix.base = mixer->base;
    return mix;
}

static fb_mix_op mix_ending(const v41_model *m, int32_t rows, const v41_layer *layer)
{
    return mix_writing(m, rows, &layer->ffn_mixer, m->act.ffn_projection, expert_outs(m, layer));
}

/* The step's tokens alone decide which rows of the tables it reads. */
static void want_engrams(const v41_model *m)
{
    const fb_step_rows *step = &m->base.step;
    fb_backend *backend = m->base.backend;

    for (int32_t index = 0; index < m->layer_count; index++) {
        int32_t rows = fb_step_layer(step, index).input;
        size_t values = (size_t)rows * m->act.engram_rows.cols;

        if (!m->layers[index].engram || rows == 0)
            continue;

        uint8_t *staged = backend->stage(backend, values + values / 32);

        fb_engram_want(&m->layers[index].engram->table,
                       (fb_engram_rows){step->histories, rows, staged, staged + values});
    }
}

/* The host gathers while the device works through the layers that are queued already. */
static void apply_engram(const v41_model *m, v41_engram *engram, int32_t rows)
{
    const v41_activations *act = &m->act;
    fb_backend *backend = m->base.backend;
    size_t values = (size_t)rows * act->engram_rows.cols;
    uint8_t *gathered;

    fb_engram_gather(&engram->table);
    gathered = backend->upload(backend, engram->table.wanted.values, values + values / 32);
    backend->unpack(backend, &(fb_unpack_op){rows, gathered, gathered + values, act->engram_rows});
    FB_MULTIPLY(backend, {rows, engram->wkv, act->engram_rows, act->keys_value});
    backend->engram(backend, &(fb_engram_op){rows, act->streams, act->keys_value, engram->q_weight,
                                             engram->k_weight, m->eps});
}

/* Ends the layer before, applies this one's Engram, and reads the attention's input. */
static void enter_layer(const v41_model *m, const v41_layer *layer, const v41_layer *before,
                        int32_t rows)
{
    fb_backend *backend = m->base.backend;
    fb_mix_op mix = before ? mix_ending(m, rows, before) : mix_of(m, rows);

    if (layer->engram) {
        if (before)
            backend->mix(backend, &mix);
        apply_engram(m, layer->engram, rows);
        mix = mix_of(m, rows);
    }
    mix.first = !before;
    mix.norm = layer->attention_mixer.norm;
    mix.x_q8 = m->act.x_q8;
    if (layer->mode >= V41_REINDEX)
        mix.x = m->act.x;
    if (layer->tap >= 0)
        mix.tap = fb_tensor_columns(m->drafter.taps, layer->tap * m->dim, m->dim);
    backend->mix(backend, &mix);
}

/* Attention. */

/* Stores the global entries and index keys that these rows complete. */
static void compress(const v41_model *m, const v41_layer *layer, fb_rows rows)
{
    const v41_activations *act = &m->act;
    fb_backend *backend = m->base.backend;
    fb_compress_op op = {.rows = rows,
                         .ratio = layer->ratio,
                         .values = act->values,
                         .norm = layer->compressor.norm,
                         .frequencies = layer->frequencies,
                         .eps = m->eps,
                         .entries = fb_page_cache(&m->base, layer->entries_offset),
                         .latent = act->latent};

    if (layer->ratio == 2) {
        op.gates = act->gates;
        op.carry = fb_window_cache(&m->base, layer->carry_offset);
    }
    backend->compress(backend, &op);
    FB_MULTIPLY(backend, {rows.count, layer->indexer.wk, act->latent, act->index_keys});
    backend->index_keys(backend,
                        &(fb_index_keys_op){.rows = rows,
                                            .ratio = layer->ratio,
                                            .keys = act->index_keys,
                                            .norm = layer->indexer.k_norm,
                                            .frequencies = layer->frequencies,
                                            .eps = m->eps,
                                            .cache = fb_page_cache(&m->base, layer->keys_offset)});
}

/* All that attention computes from its input alone. Later positions need no more of a row. */
static void project(const v41_model *m, const v41_layer *layer, fb_rows rows, fb_layer_rows counts)
{
    const v41_activations *act = &m->act;
    fb_backend *backend = m->base.backend;

    FB_MULTIPLY(backend, {counts.whole, layer->wq_a, act->x_q8, act->q_low},
                {counts.window, layer->wkv, act->x_q8, act->kv},
                {counts.whole, layer->attention_mixer.fn, act->streams, act->attention_projection},
                {counts.input, layer->compressor.wkv, act->x, act->values},
                {counts.input, layer->compressor.wgate, act->x, act->gates},
                {counts.whole, layer->indexer.weights_proj, act->x, act->index_weights});
    if (counts.window > 0)
        backend->latents(backend,
                         &(fb_latents_op){.rows = fb_rows_first(rows, counts.window),
                                          .kv = act->kv,
                                          .kv_norm = layer->kv_norm,
                                          .frequencies = layer->frequencies,
                                          .window = fb_window_cache(&m->base, layer->window_offset),
                                          .eps = m->eps,
                                          .q_rows = counts.whole,
                                          .q = act->q_low,
                                          .q_out = act->q_low_q8,
                                          .q_norm = layer->q_norm});
    if (layer->mode == V41_FULL)
        compress(m, layer, fb_rows_first(rows, counts.input));
}

static void attend(const v41_model *m, const v41_layer *layer, fb_rows rows)
{
    const v41_activations *act = &m->act;
    fb_backend *backend = m->base.backend;
    fb_attend_op op = {.rows = rows,
                       .queries = act->queries,
                       .sinks = layer->sinks,
                       .frequencies = layer->frequencies,
                       .window = fb_window_cache(&m->base, layer->window_offset),
                       .ratio = layer->ratio,
                       .out = act->heads_q8};

    FB_MULTIPLY(backend, {rows.count, layer->wq_b, act->q_low_q8, act->queries},
                {rows.count, layer->indexer.wq_b, act->q_low_q8, act->index_queries});
    if (layer->mode >= V41_REINDEX)
        backend->select(backend,
                        &(fb_select_op){.rows = rows,
                                        .ratio = layer->ratio,
                                        .queries = act->index_queries,
                                        .weights = act->index_weights,
                                        .frequencies = layer->frequencies,
                                        .keys = fb_page_cache(&m->base, layer->keys_offset),
                                        .pool_mode = layer->pool_mode,
                                        .pool = act->pool,
                                        .selection = act->selection});
    if (layer->mode != V41_WINDOW_ONLY) {
        op.entries = fb_page_cache(&m->base, layer->entries_offset);
        op.selection = act->selection;
    }
    backend->attend(backend, &op);
    FB_MULTIPLY(backend, {rows.count, layer->wo_a, act->heads_q8, act->low_rank});
    backend->norm(backend,
                  &(fb_norm_op){.rows = rows.count, .in = act->low_rank, .out = act->low_rank_q8});
    FB_MULTIPLY(backend, {rows.count, layer->wo_b, act->low_rank_q8, act->attention_out});
}

/* Ends the attention sub-layer, and runs the experts. */
static void feed_forward(const v41_model *m, const v41_layer *layer, int32_t rows)
{
    const v41_activations *act = &m->act;
    fb_backend *backend = m->base.backend;
    fb_tensor logits = narrowed(act->router_logits, v41_segments(m->dim) * layer->expert_count);
    fb_mix_op mix = mix_writing(m, rows, &layer->attention_mixer, act->attention_projection,
                                act->attention_out);

    mix.norm = layer->ffn_mixer.norm;
    mix.x = act->x;
    mix.x_q8 = act->x_q8;
    backend->mix(backend, &mix);
    FB_MULTIPLY(
        backend,
        {m->base.dispatcher ? 0 : rows, layer->shared_gate_up, act->x_q8, act->shared_hidden},
        {rows, layer->router, act->x, logits},
        {rows, layer->ffn_mixer.fn, act->streams, act->ffn_projection});

    fb_moe_op op = {.rows = rows,
                    .top = layer->top,
                    .logits = logits,
                    .bias = layer->router_bias,
                    .image_bias = layer->image_router_bias,
                    .in_image = layer->image_router_bias ? m->in_image : NULL,
                    .scale = m->routed_scale,
                    .experts = layer->experts,
                    .in = act->x_q8,
                    .shared_hidden = act->shared_hidden,
                    .shared_down = layer->shared_down,
                    .chosen = layer->chosen,
                    .weights = narrowed(act->expert_weights, layer->top),
                    .out = expert_outs(m, layer)};

    if (m->base.dispatcher)
        fb_v41_spread_experts(m, layer, &op);
    else
        backend->moe(backend, &op);
}

/* Experts that are not on the device can set out before the router has chosen them. The other
 * ranks are taken to have as many rows. */
static void foresee_experts(const v41_model *m, const v41_layer *layer, int32_t rows)
{
    fb_backend *backend = m->base.backend;
    int64_t all_rows = (int64_t)rows * (m->base.limits.rank ? m->base.limits.rank->count : 1);

    if (backend->foresee && layer->experts &&
        all_rows * layer->top >= ROWS_THAT_REACH_ALL * layer->expert_count)
        backend->foresee(backend, layer->experts);
}

void fb_v41_layer(const v41_model *m, const v41_layer *layer, const v41_layer *before, fb_rows rows,
                  fb_layer_rows counts)
{
    foresee_experts(m, layer, counts.whole);
    if (counts.input > 0) {
        enter_layer(m, layer, before, counts.input);
        project(m, layer, rows, counts);
    }
    if (m->base.relay)
        fb_v41_relay(m, layer);
    if (counts.whole > 0) {
        attend(m, layer, fb_rows_first(rows, counts.whole));
        feed_forward(m, layer, counts.whole);
    } else if (m->base.dispatcher) {
        fb_v41_spread_experts(m, layer, &(fb_moe_op){0});
    }
}

void fb_v41_head(const v41_model *m, const v41_layer *last, int32_t rows, const float *norm,
                 fb_tensor h)
{
    fb_backend *backend = m->base.backend;
    fb_mix_op mix = mix_ending(m, rows, last);

    mix.norm = norm;
    mix.h = h;
    mix.x = m->act.x;
    backend->mix(backend, &mix);
    FB_MULTIPLY(backend, {rows, m->head, m->act.x, m->base.logits});
}

void fb_v41_forward(fb_model *model)
{
    v41_model *m = (v41_model *)model;
    const fb_step_rows *step = &model->step;
    const v41_layer *before = NULL;
    fb_backend *backend = model->backend;

    if (model->dispatcher)
        fb_v41_begin_step(m);
    want_engrams(m);
    if (step->rows.count > 0)
        backend->embed(backend,
                       &(fb_embed_op){step->rows.count, m->embed, step->tokens, m->act.streams});
    m->in_image = step->image_rows ? fb_vision_place(&m->vision, step, m->act.streams) : NULL;
    for (int32_t index = 0; index < m->layer_count; before = &m->layers[index++])
        fb_v41_layer(m, &m->layers[index], before, step->rows, fb_step_layer(step, index));
    if (step->logit_rows > 0)
        fb_v41_head(m, &m->layers[m->layer_count - 1], step->logit_rows, m->norm, (fb_tensor){0});
    if (m->stage_count > 0)
        fb_v41_store_context(m);
}
