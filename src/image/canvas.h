/* An image as the vision encoder takes it: scaled to whole patches, and centred on grey. */
#pragma once

#include "base/hash.h"
#include "image/bitmap.h"

/* A patch is `patch` pixels a side, and a cell, which makes one token, `cell` patches. */
typedef struct {
    int32_t patch, cell;
    int32_t min_pixels, max_tokens;
} fb_canvas_rules;

typedef struct {
    fb_bitmap bitmap; /* The owner calls free on its `rgb`. */
    int32_t cell_cols, cell_rows;
    int32_t tokens;   /* The cells, an end to each row, and the image's start and end. */
    fb_digest digest; /* Of the size and the pixels. */
} fb_canvas;

/* The canvas for an image of this size, without its pixels and digest. */
fb_canvas fb_canvas_plan(const fb_canvas_rules *rules, int32_t width, int32_t height);

/* From pixels that are a canvas already, and are borrowed. */
fb_status fb_canvas_adopt(const fb_canvas_rules *rules, fb_bitmap bitmap, size_t size_bytes,
                          fb_canvas *out, fb_error *err);

/* From a file that fb_bitmap_decode takes. *out is zeroed on failure. */
fb_status fb_canvas_make(const fb_canvas_rules *rules, fb_text file, fb_canvas *out, fb_error *err);
