/* V4.1's images: the vision encoder and aligner, and putting their output into a step. */
#pragma once

#include "model/family.h"

#define FB_VISION_MAX_BLOCKS 64
#define FB_VISION_MAX_HEAD_DIM 128
#define FB_VISION_SLOTS 16 /* The images whose output is kept. */

/* The first rows of `outputs`. The slots follow, with max_tokens rows each. */
enum { FB_IMAGE_START, FB_IMAGE_NEWLINE, FB_IMAGE_END };

typedef struct {
    const float *attention_norm, *mlp_norm;
    const fb_matrix *wqkv, *wo, *gate_up, *down;
} fb_vision_block;

typedef struct {
    fb_model *model;
    int32_t dim, hidden_dim, head_dim, block_count;
    float host_frequencies[FB_VISION_MAX_HEAD_DIM / 2];

    const fb_matrix *patch_embed, *aligner_in, *aligner_out, *marks[FB_IMAGE_MARKS];
    const float *norm, *frequencies;
    fb_vision_block blocks[FB_VISION_MAX_BLOCKS];

    fb_tensor patches, stream, x, y, qkv, hidden, cells, aligned;
    fb_cache keys_values; /* One block's at a time. */

    fb_tensor outputs;
    struct {
        fb_digest digest;
        uint64_t used; /* The `clock` when it was last wanted; 0 if it is empty. */
    } slots[FB_VISION_SLOTS];
    uint64_t clock;
} fb_vision;

/* Reads vision_config, if there is one, and says in the model's info what images it takes. */
void fb_vision_configure(fb_vision *vision, fb_model *model, fb_config *root);

/* A checkpoint that was stripped of the encoder loads as a model that takes no images. */
void fb_vision_load(fb_vision *vision, int32_t model_dim, fb_loader *loader);

/* Queues the encoder and the aligner. The marks go to their rows of `outputs`, and the cells to the
 * rows from first_row on. */
void fb_vision_encode(const fb_vision *vision, const fb_canvas *canvas, int32_t first_row);

/* Overwrites the streams of the step's rows that lie in images. Returns a flag for each row, on the
 * device. */
const uint8_t *fb_vision_place(fb_vision *vision, const fb_step_rows *step, fb_tensor streams);

/* See fb_model_encode. */
fb_status fb_vision_export(fb_vision *vision, const fb_canvas *canvas, void *embeddings,
                           fb_error *err);

/* The most that either of those stages, beside what encoding does. */
size_t fb_vision_place_staged_bytes(const fb_model *model);

/* The most images in a step: the smallest has a start, a cell, a newline and an end. */
static inline int32_t fb_vision_step_images(const fb_model *model)
{
    return model->info.step_image_tokens / 4;
}
