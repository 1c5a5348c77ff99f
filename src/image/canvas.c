#include "image/canvas.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "image/resize.h"

#define GREY 127

static fb_canvas of_patches(const fb_canvas_rules *rules, double cols, double rows)
{
    int32_t across = (int32_t)fmax(cols, 1), down = (int32_t)fmax(rows, 1);
    fb_canvas canvas = {.bitmap = {across * rules->patch, down * rules->patch, NULL},
                        .cell_cols = FB_CEIL_DIV(across, rules->cell),
                        .cell_rows = FB_CEIL_DIV(down, rules->cell)};

    canvas.tokens = canvas.cell_rows * (canvas.cell_cols + 1) + 2;
    return canvas;
}

/* The largest canvas of this shape with rows * (cols + 1) + 2 tokens at most. */
static fb_canvas largest(const fb_canvas_rules *rules, double width, double height)
{
    int32_t most = rules->max_tokens - 2, most_rows = most / 2, side = rules->cell * rules->patch;
    double cols = sqrt(most / (height / width) + 0.25) - 0.5, rows = cols * (height / width);
    double scale = fmin(floor(cols) * side / width, floor(rows) * side / height);

    if (cols < 1)
        return of_patches(rules, rules->cell, rules->cell * most_rows);
    if (rows < 1)
        return of_patches(rules, rules->cell * (most - 1), rules->cell);
    return of_patches(rules, floor(width * scale / rules->patch),
                      floor(height * scale / rules->patch));
}

fb_canvas fb_canvas_plan(const fb_canvas_rules *rules, int32_t width, int32_t height)
{
    double growth = fmax(sqrt(rules->min_pixels / ((double)width * height)), 1);
    double wide = fmax(floor(width * growth), 1), high = fmax(floor(height * growth), 1);
    fb_canvas canvas = of_patches(rules, ceil(wide / rules->patch), ceil(high / rules->patch));

    return canvas.tokens <= rules->max_tokens ? canvas : largest(rules, wide, high);
}

/* Sizes and offsets round half to even. A sliver keeps one pixel. */
static fb_status paint(const fb_bitmap *image, fb_bitmap *canvas, fb_error *err)
{
    double shape = (double)image->width / image->height;
    double room = (double)canvas->width / canvas->height;
    int32_t width = canvas->width, height = canvas->height;
    size_t left, top;

    if (shape > room)
        height = (int32_t)fmax(rint((double)image->height / image->width * canvas->width), 1);
    if (shape < room)
        width = (int32_t)fmax(rint(shape * canvas->height), 1);
    left = lrint((canvas->width - width) * 0.5);
    top = lrint((canvas->height - height) * 0.5);
    FB_TRY(fb_bitmap_make(canvas->width, canvas->height, canvas, err));
    memset(canvas->rgb, GREY, fb_bitmap_bytes(canvas));
    return fb_resize(image, width, height, canvas->rgb + 3 * (top * canvas->width + left),
                     3 * (size_t)canvas->width, err);
}

static fb_digest digest_of(const fb_bitmap *bitmap)
{
    fb_sha256 hash;

    fb_sha256_start(&hash);
    fb_sha256_add(&hash, &bitmap->width, sizeof bitmap->width);
    fb_sha256_add(&hash, bitmap->rgb, fb_bitmap_bytes(bitmap));
    return fb_sha256_finish(&hash);
}

fb_status fb_canvas_adopt(const fb_canvas_rules *rules, fb_bitmap bitmap, size_t size_bytes,
                          fb_canvas *out, fb_error *err)
{
    int32_t across = bitmap.width / rules->patch, down = bitmap.height / rules->patch;

    if (across < 1 || down < 1 || bitmap.width % rules->patch || bitmap.height % rules->patch ||
        FB_MAX(across, down) > rules->max_tokens * rules->cell ||
        of_patches(rules, across, down).tokens > rules->max_tokens)
        return fb_fail(err, FB_INVALID,
                       "found a canvas of %d x %d, expected whole patches of %d pixels and at most "
                       "%d tokens",
                       bitmap.width, bitmap.height, rules->patch, rules->max_tokens);
    if (size_bytes != fb_bitmap_bytes(&bitmap))
        return fb_fail(err, FB_INVALID, "found %zu bytes of pixels, expected %zu", size_bytes,
                       fb_bitmap_bytes(&bitmap));
    *out = of_patches(rules, across, down);
    out->bitmap = bitmap;
    out->digest = digest_of(&bitmap);
    return FB_OK;
}

fb_status fb_canvas_make(const fb_canvas_rules *rules, fb_text file, fb_canvas *out, fb_error *err)
{
    fb_canvas canvas;
    fb_bitmap image;
    fb_status status;

    *out = (fb_canvas){0};
    FB_TRY(fb_bitmap_decode(file, &image, err));
    canvas = fb_canvas_plan(rules, image.width, image.height);
    status = paint(&image, &canvas.bitmap, err);
    free(image.rgb);
    if (status != FB_OK) {
        free(canvas.bitmap.rgb);
        return status;
    }
    canvas.digest = digest_of(&canvas.bitmap);
    *out = canvas;
    return FB_OK;
}
