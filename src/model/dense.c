/* The dense family: Llama, Qwen2 and Qwen3, in bf16. */
#include <math.h>
#include <string.h>

#include "base/numbers.h"
#include "model/family.h"
#include "model/floor.h"

#define MAX_HEAD_DIM 128

typedef struct {
    const float *attention_norm, *q_norm, *k_norm, *mlp_norm;
    const fb_matrix *q, *k, *v, *o, *gate_up, *down;
} dense_layer;

typedef struct {
    fb_model base;
    int32_t dim, hidden_dim, layer_count, heads, kv_heads, head_dim;
    bool qkv_bias, o_bias, head_norms, tied;
    float eps, host_frequencies[MAX_HEAD_DIM / 2];

    const fb_matrix *embedding, *head;
    const float *norm, *frequencies;
    dense_layer layers[FB_MAX_LAYERS];
    fb_tensor stream, x, y, q, k, v, attended, hidden;
} dense_model;

/* Configuration. */

/* Llama 3 slows the long waves by `factor`, keeps the short ones, and blends those between. */
static void stretch_llama3(fb_config *rope, float *frequencies, int32_t count)
{
    double factor = fb_config_float(rope, "factor", 1, 1e6);
    double low = fb_config_float(rope, "low_freq_factor", 1e-6, 1e6);
    double high = fb_config_float(rope, "high_freq_factor", 1e-6, 1e6);
    double trained = fb_config_int(rope, "original_max_position_embeddings", 1, 1 << 30);

    fb_config_expect(rope, "high_freq_factor", high > low, "more than low_freq_factor");
    for (int32_t i = 0; i < count; i++) {
        double turns = trained * frequencies[i] / (2 * M_PI);
        double kept = fmin(fmax((turns - low) / (high - low), 0), 1);

        frequencies[i] = (float)(frequencies[i] * (kept + (1 - kept) / factor));
    }
}

/* transformers 5 writes rope_parameters; before it, rope_theta stood beside rope_scaling. */
static void read_rope(dense_model *m, fb_config *config)
{
    static const char *const types[] = {"default", "llama3", NULL};
    fb_config *rope = fb_config_object_or_empty(
        config, fb_config_has(config, "rope_parameters") ? "rope_parameters" : "rope_scaling");
    double theta = fb_config_float_or(fb_config_has(rope, "rope_theta") ? rope : config,
                                      "rope_theta", 1, 1e12, 10000);

    fb_config_int_or(config, "partial_rotary_factor", 1, 1, 1);
    fb_config_int_or(rope, "partial_rotary_factor", 1, 1, 1);
    for (int32_t i = 0; i < m->head_dim / 2; i++)
        m->host_frequencies[i] = 1 / (float)pow(theta, 2.0 * i / m->head_dim);
    if (fb_config_choice(rope, fb_config_has(rope, "rope_type") ? "rope_type" : "type", types, 0))
        stretch_llama3(rope, m->host_frequencies, m->head_dim / 2);
}

static void refuse_variants(fb_config *config)
{
    static const char *const activations[] = {"silu", NULL};

    fb_config_choice(config, "hidden_act", activations, 0);
    fb_config_expect(config, "mlp_bias", !fb_config_bool_or(config, "mlp_bias", false), "false");
    fb_config_expect(config, "use_sliding_window",
                     !fb_config_bool_or(config, "use_sliding_window", false), "false");
    fb_config_expect(config, "quantization_config", !fb_config_has(config, "quantization_config"),
                     "none: dense models run in bf16");
}

static int32_t values_a_layer(const dense_model *m)
{
    return 2 * m->kv_heads * FB_PAGE_TOKENS * m->head_dim;
}

static size_t layer_bytes(const dense_model *m)
{
    return (size_t)values_a_layer(m) * m->base.backend->entry_bytes[FB_ENTRY_VALUE];
}

static void configure(fb_model *model, fb_config *config)
{
    dense_model *m = (dense_model *)model;
    const char *type = fb_config_string(config, "model_type");
    bool qwen2 = strcmp(type, "qwen2") == 0, qwen3 = strcmp(type, "qwen3") == 0;

    refuse_variants(config);
    m->dim = fb_config_width(config, "hidden_size");
    m->hidden_dim = fb_config_width(config, "intermediate_size");
    m->layer_count = fb_config_int(config, "num_hidden_layers", 1, FB_MAX_LAYERS);
    m->heads = fb_config_int(config, "num_attention_heads", 1, 128);
    m->kv_heads = fb_config_int_or(config, "num_key_value_heads", 1, m->heads, m->heads);
    fb_config_expect(config, "num_key_value_heads", m->heads % m->kv_heads == 0,
                     "a divisor of num_attention_heads");
    m->head_dim = fb_config_int_or(config, "head_dim", 1, 1 << 16, qwen3 ? 128 : m->dim / m->heads);
    fb_config_expect(config, "head_dim",
                     m->head_dim == 32 || m->head_dim == 64 || m->head_dim == MAX_HEAD_DIM,
                     "heads of 32, 64 or 128 channels, not %d", m->head_dim);
    m->head_dim = FB_MIN(m->head_dim, MAX_HEAD_DIM);
    m->o_bias = !qwen2 && fb_config_bool_or(config, "attention_bias", false);
    m->qkv_bias = qwen2 || m->o_bias;
    m->head_norms = qwen3;
    m->tied = fb_config_bool_or(config, "tie_word_embeddings", false);
    m->eps = (float)fb_config_float_or(config, "rms_norm_eps", 1e-30, 1, 1e-6);
    read_rope(m, config);

    model->info.vocab_size = fb_config_int(config, "vocab_size", 2, 1 << 20);
    model->info.max_positions = fb_config_int(config, "max_position_embeddings", 2, 1 << 24);
    model->info.page_bytes = m->layer_count * layer_bytes(m);
    /* Every layer writes pages, so rows part only after the last attention: one level in all. */
    model->depth = (fb_depth){.layers = 1, .reach = 1};
}

/* Weights. */

static void load_layer(const dense_model *m, dense_layer *layer, int32_t index, fb_loader *loader)
{
    int32_t q_dim = m->heads * m->head_dim, kv_dim = m->kv_heads * m->head_dim;
    fb_matrix_spec gated = {.limit = INFINITY};

    fb_loader_enter(loader, "model.layers.%d.self_attn.", index);
    layer->q = fb_load_linear(loader, "q_proj", m->qkv_bias, q_dim, m->dim);
    layer->k = fb_load_linear(loader, "k_proj", m->qkv_bias, kv_dim, m->dim);
    layer->v = fb_load_linear(loader, "v_proj", m->qkv_bias, kv_dim, m->dim);
    layer->o = fb_load_linear(loader, "o_proj", m->o_bias, m->dim, q_dim);
    if (m->head_norms) {
        layer->q_norm = fb_load_norm(loader, "q_norm", m->head_dim);
        layer->k_norm = fb_load_norm(loader, "k_norm", m->head_dim);
    }
    fb_loader_enter(loader, "model.layers.%d.", index);
    layer->attention_norm = fb_load_norm(loader, "input_layernorm", m->dim);
    layer->mlp_norm = fb_load_norm(loader, "post_attention_layernorm", m->dim);
    gated.weight =
        fb_load_weight(loader, "mlp.gate_proj", FB_WEIGHT_BF16, m->hidden_dim, m->dim, 1);
    gated.up = fb_load_weight(loader, "mlp.up_proj", FB_WEIGHT_BF16, m->hidden_dim, m->dim, 1);
    layer->gate_up = fb_load_spec(loader, gated);
    layer->down = fb_load_linear(loader, "mlp.down_proj", false, m->dim, m->hidden_dim);
}

static void load(fb_model *model, fb_loader *loader)
{
    dense_model *m = (dense_model *)model;
    int32_t rows = model->limits.rows, vocabulary = model->info.vocab_size;

    m->embedding = fb_load_table(loader, "model.embed_tokens", vocabulary, m->dim);
    m->head = m->tied ? m->embedding : fb_load_linear(loader, "lm_head", false, vocabulary, m->dim);
    m->norm = fb_load_norm(loader, "model.norm", m->dim);
    m->frequencies = fb_load_floats(loader, m->host_frequencies, m->head_dim / 2);
    for (int32_t index = 0; index < m->layer_count; index++)
        load_layer(m, &m->layers[index], index, loader);

    m->stream = fb_load_tensor(loader, FB_BF16, rows, m->dim);
    m->x = fb_load_tensor(loader, FB_BF16, rows, m->dim);
    m->y = fb_load_tensor(loader, FB_BF16, rows, m->dim);
    m->q = fb_load_tensor(loader, FB_BF16, rows, m->heads * m->head_dim);
    m->k = fb_load_tensor(loader, FB_BF16, rows, m->kv_heads * m->head_dim);
    m->v = fb_load_tensor(loader, FB_BF16, rows, m->kv_heads * m->head_dim);
    m->attended = fb_load_tensor(loader, FB_BF16, rows, m->heads * m->head_dim);
    m->hidden = fb_load_tensor(loader, FB_BF16, rows, m->hidden_dim);
}

/* The forward pass. */

static fb_cache cache_of(const dense_model *m, int32_t layer)
{
    return fb_page_cache(&m->base, layer * layer_bytes(m));
}

/* stream += y, where there is one; x = norm(weight, stream). */
static void add_and_norm(const dense_model *m, int32_t rows, fb_tensor y, const float *weight)
{
    fb_backend *backend = m->base.backend;

    if (rows > 0)
        backend->norm(backend, &(fb_norm_op){rows, m->stream, y, weight, m->eps, m->x});
}

static void forward(fb_model *model)
{
    const dense_model *m = (dense_model *)model;
    const fb_step_rows *step = &model->step;
    fb_backend *backend = model->backend;
    int32_t rows = step->rows.count;

    backend->embed(backend, &(fb_embed_op){rows, m->embedding, step->tokens, m->stream});
    for (int32_t index = 0; index < m->layer_count; index++) {
        const dense_layer *layer = &m->layers[index];

        add_and_norm(m, rows, index > 0 ? m->y : (fb_tensor){0}, layer->attention_norm);
        FB_MULTIPLY(backend, {rows, layer->q, m->x, m->q}, {rows, layer->k, m->x, m->k},
                    {rows, layer->v, m->x, m->v});
        backend->dense_attend(backend, &(fb_dense_attend_op){.rows = step->rows,
                                                             .head_dim = m->head_dim,
                                                             .q = m->q,
                                                             .k = m->k,
                                                             .v = m->v,
                                                             .q_norm = layer->q_norm,
                                                             .k_norm = layer->k_norm,
                                                             .frequencies = m->frequencies,
                                                             .eps = m->eps,
                                                             .cache = cache_of(m, index),
                                                             .out = m->attended});
        if (index == m->layer_count - 1)
            rows = step->logit_rows;
        FB_MULTIPLY(backend, {rows, layer->o, m->attended, m->y});
        add_and_norm(m, rows, m->y, layer->mlp_norm);
        FB_MULTIPLY(backend, {rows, layer->gate_up, m->x, m->hidden});
        FB_MULTIPLY(backend, {rows, layer->down, m->hidden, m->y});
    }
    add_and_norm(m, rows, m->y, m->norm);
    FB_MULTIPLY(backend, {rows, m->head, m->x, model->logits});
}

/* Benchmarks. */

static void scramble(fb_model *model, int32_t pages, int32_t window_pages)
{
    const dense_model *m = (dense_model *)model;

    (void)window_pages;
    for (int32_t index = 0; index < m->layer_count; index++)
        model->backend->scramble(model->backend, cache_of(m, index), FB_ENTRY_VALUE, pages,
                                 values_a_layer(m), index);
}

static fb_floor floor_of(const fb_model *model, const fb_workload *work)
{
    const dense_model *m = (const dense_model *)model;
    double sequences = work->sequences, rows = sequences * work->rows;
    double q_dim = m->heads * m->head_dim, kv_dim = m->kv_heads * m->head_dim;
    double pairs = rows * (work->context - (work->rows - 1) / 2.0);
    double products = fb_floor_product_ms(
        FB_WEIGHT_BF16, m->dim * (2 * q_dim + 2 * kv_dim + 3 * m->hidden_dim), rows);
    double attention = fb_floor_ms(sequences * work->context * 4 * kv_dim, pairs * 4 * q_dim,
                                   FB_H100_BF16_FLOPS_PER_MS);
    double head = fb_floor_product_ms(FB_WEIGHT_BF16, (double)model->info.vocab_size * m->dim,
                                      sequences * work->logit_rows);

    return (fb_floor){.ms = m->layer_count * (products + attention) + head};
}

const fb_family fb_dense_family = {.size_bytes = sizeof(dense_model),
                                   .configure = configure,
                                   .load = load,
                                   .forward = forward,
                                   .scramble = scramble,
                                   .floor = floor_of};
