/* DeepSeek-V4.1-Flash: its configuration, weights and activations. Names are the checkpoint's. */
#pragma once

#include "model/family.h"
#include "model/v41/engram.h"
#include "model/v41/vision.h"

#define V41_MAX_STAGES FB_MAX_PRODUCTS /* Their context entries come from one call. */
#define V41_MAX_ENGRAMS 8
#define V41_MAX_TAPS 8
#define V41_MAX_EXPERTS 1024

/* Every layer attends to its window. The others add global entries, which a Full layer makes. */
typedef enum {
    V41_WINDOW_ONLY,
    V41_REUSE,   /* The entries that the last indexer selected. */
    V41_REINDEX, /* Its own selection. */
    V41_FULL,    /* Its own entries and selection. */
} v41_mode;

/* What mHC needs for one sub-layer. */
typedef struct {
    const fb_matrix *fn;
    const float *scale, *base, *norm;
} v41_mixer;

typedef struct {
    fb_engram_table table;
    const fb_matrix *wkv;
    const float *q_weight, *k_weight;
} v41_engram;

/* A layer of the model, or a stage of its drafter. Weights that it lacks are NULL. */
typedef struct {
    v41_mode mode;
    fb_pool_mode pool_mode;
    int32_t ratio, expert_count, top;
    int32_t tap; /* Its place among DSpark's taps, or -1. */
    v41_engram *engram;
    size_t window_offset, carry_offset; /* In a window page. */
    size_t entries_offset, keys_offset; /* In a page; those of the Full layer that it reads. */

    v41_mixer attention_mixer, ffn_mixer;
    const fb_matrix *wq_a, *wq_b, *wkv, *wo_a, *wo_b;
    const float *q_norm, *kv_norm, *sinks, *frequencies;
    struct {
        const fb_matrix *wkv, *wgate;
        const float *norm;
    } compressor;
    struct {
        const fb_matrix *wq_b, *weights_proj, *wk;
        const float *k_norm;
    } indexer;
    const fb_matrix *router, *shared_gate_up, *shared_down;
    const float *router_bias, *image_router_bias;
    const fb_experts *experts;

    fb_tensor chosen; /* Its own, so that a benchmark can count experts after the step. */
} v41_layer;

typedef struct {
    int32_t block_size, noise_token, markov_rank, tap_count;
    int32_t last_target; /* The rows that enter this layer have all their taps. */
    const fb_matrix *main_proj, *markov_embed, *markov_head, *confidence_head;
    const float *main_norm, *norm;
    fb_tensor taps, taps_q8, context, context_q8, context_kv;
    fb_tensor h_and_e, markov_logits, confidences;
    int32_t *tokens; /* The guesses, on the device. */
} v41_drafter;

/* Shared by all layers, and sized for the widest. */
typedef struct {
    fb_tensor streams, mix_state, attention_projection, ffn_projection, x, x_q8;
    fb_tensor engram_rows, keys_value;
    fb_tensor q_low, q_low_q8, kv, queries, heads_q8, low_rank, low_rank_q8, attention_out;
    fb_tensor values, gates, latent, index_keys, index_queries, index_weights, pool, selection;
    fb_tensor router_logits, expert_weights, shared_hidden, expert_outs;
    fb_tensor shared_hidden_q8; /* Only among several ranks. */
} v41_activations;

typedef struct {
    fb_model base;
    int32_t dim, heads, q_rank, o_groups, o_rank, expert_dim;
    int32_t index_heads, index_top, pool_blocks, sinkhorn_rounds;
    int32_t layer_count, stage_count, engram_count; /* No stages unless the drafter is wanted. */
    float eps, hc_eps, routed_scale, swiglu_limit;
    float window_frequencies[FB_ROPE_DIM / 2], global_frequencies[FB_ROPE_DIM / 2];

    const fb_matrix *embed, *head;
    const float *norm;
    v41_layer layers[FB_MAX_LAYERS + V41_MAX_STAGES]; /* The stages follow the layers. */
    fb_engram_lookup lookup;
    v41_engram engrams[V41_MAX_ENGRAMS];
    v41_drafter drafter;
    fb_vision vision;
    v41_activations act;
    const uint8_t *in_image; /* Marks the step's rows, on the device. NULL if it has no image. */
} v41_model;

/* The router and mHC have few rows, so their columns are cut up to fill a GPU. */
static inline int32_t v41_segments(int32_t cols)
{
    return cols % 1024 == 0 ? cols / 1024 : 1;
}

void fb_v41_configure(fb_model *model, fb_config *config);
void fb_v41_load(fb_model *model, fb_loader *loader);
void fb_v41_forward(fb_model *model);
fb_floor fb_v41_floor(const fb_model *model, const fb_workload *work);

/* Queues one layer. `before` ran last, and is NULL if the streams hold embeddings. */
void fb_v41_layer(const v41_model *m, const v41_layer *layer, const v41_layer *before, fb_rows rows,
                  fb_layer_rows counts);

/* Ends the layer `last`, and gives h (which may be left out) and the logits of the first rows. */
void fb_v41_head(const v41_model *m, const v41_layer *last, int32_t rows, const float *norm,
                 fb_tensor h);

/* Among several ranks. A pass begins on all of them, and each layer's experts take all of them. */
void fb_v41_open_dispatcher(v41_model *m, fb_loader *loader);
void fb_v41_begin_step(const v41_model *m);
void fb_v41_begin_draft(const v41_model *m, int32_t requests);
void fb_v41_relay(const v41_model *m, const v41_layer *layer);
void fb_v41_spread_experts(const v41_model *m, const v41_layer *layer, const fb_moe_op *op);
void fb_v41_sit_out_draft(fb_model *model);

/* Stores the drafter's window entries for the rows of the step that have their taps. */
void fb_v41_store_context(const v41_model *m);
size_t fb_v41_draft_staged_bytes(const v41_model *m);
fb_drafts fb_v41_draft(fb_model *model, const fb_draft_request *requests, int32_t count,
                       const fb_sampling *sampling);
