/* From spans to rows: how deep each row of a step must go, and their order.
 *
 * Rows are sorted deepest first, so every operation works on a prefix of them, and dropping rows
 * is only a smaller count.
 */
#pragma once

#include "model/model.h"

#define FB_MAX_LAYERS 256

/* How far back a model's outputs reach. */
typedef struct {
    int32_t layers;
    int32_t last_source; /* The last layer that writes pages. It needs only its input for that. */
    int32_t reach;       /* The earlier positions in a window. */
} fb_depth;

/* How many rows need each part of a layer. Each part's rows include the next's. */
typedef struct {
    int32_t input;  /* Its input, and what it writes to pages. */
    int32_t window; /* Its window entry. */
    int32_t whole;
} fb_layer_rows;

/* A row's tokens on the host: the sequence's, through the row's own. */
typedef struct {
    const int32_t *tokens;
    int32_t position;
    const fb_placed_image *image; /* The last that starts at or before it, or NULL. */
} fb_history;

/* Where the row's run of text began. Past its position for a row inside an image. */
static inline int32_t fb_text_from(const fb_history *history)
{
    return history->image ? history->image->first + history->image->canvas.tokens : 0;
}

static inline bool fb_in_image(const fb_history *history)
{
    return history->position < fb_text_from(history);
}

typedef struct {
    fb_rows rows;
    int32_t logit_rows; /* These come first, in the spans' order. */
    int32_t image_rows;
    const int32_t *tokens;                   /* On the device. */
    fb_history *histories;                   /* [rows]; its memory lasts as long as the model. */
    int32_t *levels;                         /* Scratch, likewise. */
    int32_t reaching[2 * FB_MAX_LAYERS + 2]; /* The rows at each level or above. */
} fb_step_rows;

/* The most that fb_step_plan stages. */
size_t fb_step_staged_bytes(const fb_model_limits *limits);

/* Sorts the spans' rows into the model's step, and uploads them. */
void fb_step_plan(fb_model *model, const fb_span *spans, int32_t count);

static inline fb_layer_rows fb_step_layer(const fb_step_rows *step, int32_t layer)
{
    const int32_t *reaching = step->reaching + 2 * layer;

    return (fb_layer_rows){reaching[0], reaching[1], reaching[2]};
}

static inline fb_rows fb_rows_first(fb_rows rows, int32_t count)
{
    rows.count = count;
    return rows;
}

/* Rows, their tokens and their page tables in one piece of staged memory, so one copy moves all. */
typedef struct {
    fb_row *rows;
    int32_t *tokens, *tables;
    int32_t row_count, table_count;
} fb_row_block;

size_t fb_row_block_bytes(int32_t rows, size_t table_items);
fb_row_block fb_row_block_stage(fb_backend *backend, int32_t rows, size_t table_items);

/* Adds the pages of positions first..last, and returns the index that page 0 would have. */
int32_t fb_row_block_add_table(fb_row_block *block, const int32_t *pages, int32_t first,
                               int32_t last);

fb_rows fb_row_block_upload(fb_backend *backend, const fb_row_block *block, const int32_t **tokens);
