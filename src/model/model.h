/* A model on one back end, as the engine sees it.
 *
 * The model keeps nothing about a sequence: its state is all in the pages that a span names. Calls
 * queue work and return; fb_model_finish waits for it.
 */
#pragma once

#include "backend/backend.h"
#include "cluster/rank.h"
#include "image/canvas.h"
#include "text/tokenizer.h"

typedef struct fb_model fb_model;

/* The most that one step holds. */
typedef struct {
    int32_t rows, spans, logit_rows;
    int32_t positions;   /* The longest sequence. */
    int32_t table_pages; /* All spans' pages together. */
    int32_t adjustments; /* All rows' fb_adjustments together. */
    bool drafts;         /* Load the drafter, if there is one. */
    /* What else to load. Prefill takes only the part of the drafter that fills its windows. */
    fb_worker_role role;
    fb_expert_room expert_room;
    bool tables_on_disk; /* Rows are read as steps need them. Otherwise all are read at first. */

    /* NULL for a model on its own. All ranks have the same limits, and make the same calls. */
    fb_rank *rank;
    /* In a group, where the pools' pages for another rank's prompt start: those of the longest
     * sequence, and fb_guest_windows. */
    int32_t guest_page, guest_window;
} fb_model_limits;

/* While its group shares a prompt, a rank keeps this many of a step's rows for that: whole pages.
 */
int32_t fb_lent_rows(const fb_model_limits *limits);
int32_t fb_guest_windows(const fb_model_limits *limits);

typedef struct {
    int32_t vocab_size, max_positions;
    int32_t layer_experts, experts_a_token;      /* 0 for a dense model. */
    int32_t expert_layers, prompt_expert_layers; /* The latter run all of a long prompt's rows. */
    int32_t table_rows_a_token;
    int32_t draft_length;     /* 0 without a drafter. */
    size_t page_bytes;        /* FB_PAGE_TOKENS positions that stay as long as the sequence. */
    size_t window_page_bytes; /* The same of its windows; 0 for a model that has none. */

    fb_canvas_rules images; /* Zeroed for a model that reads none. */
    int32_t image_token;    /* What every position of an image holds. */
    /* The most tokens that a step's images may have together, counting the whole of each image that
     * it runs any of. That bounds the encoder's share of the step. */
    int32_t step_image_tokens;
    size_t embedding_bytes; /* One of the encoder's rows as the device holds it, once it is open. */
} fb_model_info;

/* From config.json alone. Page sizes are those of packed caches, with the drafter if `drafts`. */
fb_status fb_model_describe(const char *dir, bool drafts, fb_model_info *info, fb_error *err);

/* Memory that fb_model_open would take, from config.json alone. */
typedef struct {
    size_t weight_bytes, activation_bytes; /* On the device. */
    size_t host_bytes;                     /* Tables that stay mapped in host memory. */
    /* The routed experts, and the size of one. Where their room is limited, weight_bytes leaves
     * them out. */
    int32_t experts;
    size_t expert_bytes;
} fb_model_footprint;

fb_status fb_model_measure(const char *dir, const fb_model_limits *limits, bool on_host,
                           fb_model_footprint *out, fb_error *err);

/* A step for the floor: each of `sequences` runs the last `rows` of its `context` positions, for
 * the logits of the last `logit_rows`. Decode has 1 and 1; a prefill has `context` and 1. */
typedef struct {
    int32_t sequences, context, rows, logit_rows;
} fb_workload;

typedef struct {
    double ms;
    double experts_hit; /* Distinct experts a layer, under uniform routing; 0 for a dense model. */
} fb_floor;

/* The least time that an H100 could take, from config.json alone: the sum, over the operations, of
 * the larger of bytes over bandwidth and FLOPs over peak. */
fb_status fb_model_floor(const char *dir, const fb_workload *work, fb_floor *out, fb_error *err);

/* The back end and the tokenizer outlive the model. With dummy weights, tokenizer may be NULL. */
fb_status fb_model_open(const char *dir, bool dummy, const fb_tokenizer *tokenizer,
                        const fb_model_limits *limits, fb_backend *backend, fb_model **out,
                        fb_error *err);
void fb_model_close(fb_model *model); /* Accepts NULL. */
const fb_model_info *fb_model_get_info(const fb_model *model);

/* Gives the model its two pools, in device memory. Page i starts at i times the page's bytes. */
void fb_model_attach(fb_model *model, void *pages, void *window_pages);

/* For benchmarks: fills the first pages of both pools with seeded entries. */
void fb_model_scramble(fb_model *model, int32_t pages, int32_t window_pages);

/* For benchmarks: gives every layer's router these biases, one for each of its experts. */
void fb_model_bias_routers(fb_model *model, const float *biases);

/* For benchmarks: the mean of distinct experts that a layer used in the last fb_model_forward, or 0
 * for a dense model. It waits for the device and reads back, so call it outside the timing. */
double fb_model_experts_hit(fb_model *model);

/* An image at the positions [first, first + canvas.tokens) of a sequence. */
typedef struct {
    fb_canvas canvas;
    int32_t first;
    const void *embeddings; /* From fb_model_encode. A model without the encoder needs them. */
} fb_placed_image;

#define FB_IMAGE_MARKS 3 /* The rows for an image's start, newline and end. Its cells' follow. */

static inline size_t fb_embeddings_bytes(const fb_model_info *info, const fb_canvas *canvas)
{
    return (FB_IMAGE_MARKS + canvas->cell_rows * canvas->cell_cols) * info->embedding_bytes;
}

/* For the vision role. Waits for the encoder, and writes fb_embeddings_bytes to host memory. */
fb_status fb_model_encode(fb_model *model, const fb_canvas *canvas, void *embeddings,
                          fb_error *err);

uint64_t fb_model_encoded_images(const fb_model *model); /* So far. Any thread may ask. */

/* One sequence's share of a step: a prompt chunk, one token, or a token and its drafts. */
typedef struct {
    const int32_t *tokens; /* The sequence from position 0, through this span's last. */
    int32_t first, count;  /* The positions to run. */
    int32_t logit_count;   /* How many of the last of them need logits. */
    /* The first position, at or after `first`, that needs logits or after which the windows must be
     * whole. Rows that it does not depend on leave the stack early. It may lie in a later span. */
    int32_t exact_from;
    /* Positions below this multiple of FB_PAGE_TOKENS have their pages filled already. Running them
     * replays their windows, and writes no page. */
    int32_t cached;
    /* Both by position / FB_PAGE_TOKENS. Window pages are read from first - FB_PAGE_TOKENS on. */
    const int32_t *pages, *window_pages;
    /* The sequence's, in order. One is encoded when a step first runs part of it, and the last few
     * are kept by their digests. */
    const fb_placed_image *images;
    int32_t image_count;
    /* Nonzero names the sequence, and has the rank's whole group run the span. A group has one such
     * span a step, with no logits or images. It touches at most fb_lent_rows of pages for each
     * rank, and ends within FB_SHARED_EXACT_PAGES of exact_from. */
    uint64_t shared;
} fb_span;

#define FB_SHARED_EXACT_PAGES 32

/* The first position that goes on into the decoder. */
int32_t fb_model_decoder_from(const fb_model *model, int32_t exact_from);

/* Where a sequence that has pages up to `cached`, and no windows, must start to be exact. */
int32_t fb_model_replay_from(const fb_model *model, int32_t cached, int32_t exact_from);

/* Queues a step. Its logit rows are the spans', in order. The next span of a sequence may start
 * after any of this one's logit rows, or after its end: that is all that rolling back takes. */
void fb_model_forward(fb_model *model, const fb_span *spans, int32_t count);

/* Or it may go back to any multiple of this, while it has the windows: no carry crosses one. */
#define FB_RESUME_TOKENS 2

/* Host memory, read during the call. See backend/sample.h. A row has at most one mask of its own,
 * and FB_MAX_DRAFTS recent tokens. */
typedef struct {
    const fb_sample_row *rows;
    const fb_adjustment *adjustments;
    const int32_t *recent; /* With a stride of 1. */
    const uint32_t *masks;
    int32_t adjustment_count, recent_count, mask_count;
    bool processed_logprobs;
} fb_sampling;

/* Queues the sampling of the step's logit rows. The host is free to make the masks between the two
 * calls, while the device runs. The results are there after fb_model_finish, until the next call.
 */
const fb_sample_result *fb_model_sample(fb_model *model, const fb_sampling *sampling);

typedef struct {
    int32_t token, position;     /* The token just chosen, which the model has not run yet. */
    const int32_t *window_pages; /* Through position + draft_length - 1. */
} fb_draft_request;

/* Both [draft_length, count], and valid as fb_model_sample's results are. */
typedef struct {
    const int32_t *tokens;
    const float *confidences; /* Logits. */
} fb_drafts;

/* Queues the drafter. sampling has a row for each request's first draft, with no mask or recent
 * tokens; the later drafts take the following positions, and count the earlier as generated. */
fb_drafts fb_model_draft(fb_model *model, const fb_draft_request *requests, int32_t count,
                         const fb_sampling *sampling);

/* In its place, for a rank that has no requests for the drafter: the others may need its experts.
 */
void fb_model_sit_out_draft(fb_model *model);

uint64_t fb_model_expert_moves(const fb_model *model); /* So far, on all ranks. */

fb_status fb_model_finish(fb_model *model, fb_error *err);
