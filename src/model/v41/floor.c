/* The floor of a step. Weights are read once, and so is each sequence's cache; of the activations,
 * only the streams count. The drafter is left out. */
#include "model/floor.h"

#include <math.h>

#include "base/numbers.h"
#include "model/v41/v41.h"

static double experts_hit(const v41_layer *layer, double rows)
{
    return layer->expert_count * (1 - pow(1 - (double)layer->top / layer->expert_count, rows));
}

/* Over a sequence's last `rows` positions: how many things each sees, at one for every `ratio`
 * positions and no more than `most`. */
static double sum_seen(int32_t context, int32_t rows, int32_t ratio, int32_t most)
{
    int64_t sum = 0;

    for (int32_t length = context - rows + 1; length <= context; length++)
        sum += FB_MIN(length / ratio, most);
    return (double)sum;
}

/* One sequence's sparse attention and indexer, for its last `rows` positions. */
static double attention_ms(const v41_model *m, const v41_layer *layer, int32_t context,
                           int32_t rows)
{
    const int32_t *entry_bytes = m->base.backend->entry_bytes;
    int32_t reach = m->base.depth.reach, stored = layer->ratio ? context / layer->ratio : 0;
    double selected = layer->ratio ? sum_seen(context, rows, layer->ratio, m->index_top) : 0;
    double bytes = (double)FB_MIN(rows + reach, context) * entry_bytes[FB_ENTRY_WINDOW] +
                   fmin(selected, stored) * entry_bytes[FB_ENTRY_GLOBAL];
    double seen = sum_seen(context, rows, 1, reach + 1) + selected;
    double ms = fb_floor_ms(bytes, 4 * seen * m->heads * FB_HEAD_DIM, FB_H100_BF16_FLOPS_PER_MS);

    if (layer->mode >= V41_REINDEX) {
        int32_t most = layer->pool_mode == FB_POOL_USE ? m->pool_blocks * FB_POOL_BLOCK : INT32_MAX;
        double scored = sum_seen(context, rows, layer->ratio, most);

        ms += fb_floor_ms(fmin(scored, stored) * entry_bytes[FB_ENTRY_KEY],
                          2 * scored * m->index_heads * FB_INDEX_DIM, FB_H100_FP8_FLOPS_PER_MS);
    }
    return ms;
}

/* Everything but the sparse attention, for rows that run the whole layer. */
static double whole_rows_ms(const v41_model *m, const v41_layer *layer, double rows)
{
    double dim = m->dim, q_dim = m->heads * FB_HEAD_DIM, expert = 3 * dim * m->expert_dim;
    double fp8 = m->q_rank * (dim + q_dim) + m->o_rank * (q_dim + m->o_groups * dim) + expert;
    double bf16 = layer->expert_count * dim;
    /* Each sub-layer reads its fn; a row reads and writes its streams, reads y and writes x. */
    double mix_bytes =
        FB_MIX_COEFFICIENTS * FB_STREAMS * dim * 4 + rows * (2 * FB_STREAMS + 2) * dim * 2;

    if (layer->mode >= V41_REINDEX) {
        fp8 += (double)m->index_heads * FB_INDEX_DIM * m->q_rank;
        bf16 += m->index_heads * dim;
    }
    return fb_floor_product_ms(FB_WEIGHT_FP8, fp8, rows) +
           fb_floor_product_ms(FB_WEIGHT_BF16, bf16, rows) + 2 * mix_bytes / FB_H100_BYTES_PER_MS +
           fb_floor_ms(experts_hit(layer, rows) * expert * (0.5 + 1.0 / 32),
                       2 * rows * layer->top * expert, FB_H100_FP8_FLOPS_PER_MS);
}

/* The Engram and the compressor, for all rows that enter the layer. */
static double input_rows_ms(const v41_model *m, const v41_layer *layer, double rows)
{
    double dim = m->dim, ms = 0;

    if (layer->engram)
        ms += fb_floor_product_ms(
            FB_WEIGHT_FP8,
            (FB_STREAMS + 1) * dim * layer->engram->table.hash.columns * m->lookup.head_dim, rows);
    if (layer->mode == V41_FULL)
        ms += fb_floor_product_ms(FB_WEIGHT_BF16, FB_HEAD_DIM * (layer->ratio * dim + FB_INDEX_DIM),
                                  rows);
    return ms;
}

/* How many of a sequence's rows run the layer whole. */
static int32_t rows_through(const fb_depth *depth, const fb_workload *work, int32_t layer)
{
    int32_t reached = depth->reach * (depth->layers - 1 - layer) + work->logit_rows;

    return layer < depth->last_source ? work->rows : FB_MIN(work->rows, reached);
}

fb_floor fb_v41_floor(const fb_model *model, const fb_workload *work)
{
    const v41_model *m = (const v41_model *)model;
    double sequences = work->sequences;
    fb_floor floor = {0};

    for (int32_t index = 0; index < m->layer_count; index++) {
        const v41_layer *layer = &m->layers[index];
        int32_t input = rows_through(&model->depth, work, index - 1);
        int32_t whole = rows_through(&model->depth, work, index);
        int32_t window =
            index < model->depth.last_source ? input : FB_MIN(input, whole + model->depth.reach);

        floor.ms += input_rows_ms(m, layer, sequences * input) +
                    fb_floor_product_ms(FB_WEIGHT_FP8, FB_HEAD_DIM * m->dim, sequences * window) +
                    whole_rows_ms(m, layer, sequences * whole) +
                    sequences * attention_ms(m, layer, work->context, whole);
        floor.experts_hit += experts_hit(layer, sequences * whole) / m->layer_count;
    }
    floor.ms += fb_floor_product_ms(FB_WEIGHT_BF16, (double)model->info.vocab_size * m->dim,
                                    sequences * work->logit_rows);
    return floor;
}
