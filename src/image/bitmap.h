/* Pictures in memory, and decoding files into them. */
#pragma once

#include "finback.h"

/* Rows of 8-bit RGB, with no padding. Starts zeroed; the owner calls free on `rgb`. */
typedef struct {
    int32_t width, height;
    uint8_t *rgb;
} fb_bitmap;

/* Decodes a PNG, JPEG or WebP file as a viewer shows it: upright, and on white where it is
 * transparent. An animation gives its first frame. *out is zeroed on failure. */
fb_status fb_bitmap_decode(fb_text file, fb_bitmap *out, fb_error *err);

/* Refuses a size past FB_MAX_IMAGE_PIXELS or FB_MAX_IMAGE_SIDE. The pixels start unset. */
fb_status fb_bitmap_make(int64_t width, int64_t height, fb_bitmap *out, fb_error *err);

static inline size_t fb_bitmap_bytes(const fb_bitmap *bitmap)
{
    return (size_t)bitmap->width * bitmap->height * 3;
}
