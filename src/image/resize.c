/* Two passes, across and then down, each rounded to 8 bits. Weights are in fixed point. */
#include "image/resize.h"

#include <math.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"

#define FRACTION_BITS 22
#define HALF (1 << (FRACTION_BITS - 1))
#define RUN_BYTES 256

/* The input pixels that make one output pixel. */
typedef struct {
    int32_t first, count;
    int32_t weights[];
} taps;

typedef struct {
    size_t taps_bytes;
    char *memory;
} filter;

static taps *taps_of(const filter *f, int32_t index)
{
    return (taps *)(f->memory + index * f->taps_bytes);
}

/* Keys' kernel, with a = -1/2. */
static double cubic(double distance)
{
    double x = fabs(distance);

    return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? (((x - 5) * x + 8) * x - 4) * -0.5 : 0;
}

/* Shrinking widens the kernel by as much. Its memory is NULL if there is none. */
static filter make_filter(int32_t from, int32_t to)
{
    double scale = (double)from / to, width = fmax(scale, 1), per_pixel = 1 / width;
    filter f = {sizeof(taps) + (2 * (size_t)ceil(2 * width) + 1) * sizeof(int32_t), NULL};

    f.memory = calloc(to, f.taps_bytes);
    for (int32_t i = 0; f.memory && i < to; i++) {
        double centre = (i + 0.5) * scale, total = 0;
        taps *t = taps_of(&f, i);

        t->first = FB_MAX((int32_t)(centre - 2 * width + 0.5), 0);
        t->count = FB_MIN((int32_t)(centre + 2 * width + 0.5), from) - t->first;
        for (int32_t k = 0; k < t->count; k++)
            total += cubic((t->first + k - centre + 0.5) * per_pixel);
        for (int32_t k = 0; k < t->count; k++)
            t->weights[k] = (int32_t)lround(cubic((t->first + k - centre + 0.5) * per_pixel) /
                                            total * (1 << FRACTION_BITS));
    }
    return f;
}

static uint8_t to_byte(int32_t sum)
{
    return (uint8_t)FB_MIN(FB_MAX(sum + HALF, 0) >> FRACTION_BITS, 255);
}

static void filter_across(const filter *f, const uint8_t *from, int32_t width, uint8_t *to)
{
    for (int32_t x = 0; x < width; x++) {
        const taps *t = taps_of(f, x);
        const uint8_t *pixel = from + 3 * t->first;
        int32_t sums[3] = {0};

        for (int32_t k = 0; k < t->count; k++, pixel += 3)
            for (int channel = 0; channel < 3; channel++)
                sums[channel] += t->weights[k] * pixel[channel];
        for (int channel = 0; channel < 3; channel++)
            *to++ = to_byte(sums[channel]);
    }
}

static void filter_down(const taps *t, const uint8_t *from, size_t row_bytes, uint8_t *to)
{
    for (size_t start = 0; start < row_bytes; start += RUN_BYTES) {
        size_t count = FB_MIN(RUN_BYTES, row_bytes - start);
        int32_t sums[RUN_BYTES] = {0};

        for (int32_t k = 0; k < t->count; k++)
            for (size_t i = 0; i < count; i++)
                sums[i] += t->weights[k] * from[(t->first + k) * row_bytes + start + i];
        for (size_t i = 0; i < count; i++)
            to[start + i] = to_byte(sums[i]);
    }
}

static fb_status across_and_down(const fb_bitmap *from, int32_t width, int32_t height, uint8_t *to,
                                 size_t stride_bytes, fb_error *err)
{
    filter across = make_filter(from->width, width), down = make_filter(from->height, height);
    size_t row_bytes = 3 * (size_t)width;
    uint8_t *between = calloc(from->height, row_bytes);
    bool ready = across.memory && down.memory && between;

    for (int32_t y = 0; ready && y < from->height; y++)
        filter_across(&across, from->rgb + (size_t)y * from->width * 3, width,
                      between + y * row_bytes);
    for (int32_t y = 0; ready && y < height; y++)
        filter_down(taps_of(&down, y), between, row_bytes, to + y * stride_bytes);
    free(across.memory);
    free(down.memory);
    free(between);
    return ready ? FB_OK : fb_fail(err, FB_NO_MEMORY, "no memory to scale the image");
}

/* Pillow shrinks a very tall image's height first, and the order shows in the rounding. */
fb_status fb_resize(const fb_bitmap *from, int32_t width, int32_t height, uint8_t *to,
                    size_t stride_bytes, fb_error *err)
{
    fb_bitmap shorter;
    fb_status status;

    if (from->height <= 100 * from->width || height >= from->height)
        return across_and_down(from, width, height, to, stride_bytes, err);
    FB_TRY(fb_bitmap_make(from->width, height, &shorter, err));
    status = across_and_down(from, from->width, height, shorter.rgb, 3 * (size_t)from->width, err);
    if (status == FB_OK)
        status = across_and_down(&shorter, width, height, to, stride_bytes, err);
    free(shorter.rgb);
    return status;
}
