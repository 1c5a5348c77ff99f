/* The decoder of each format. On failure the caller still frees the bitmap. */
#pragma once

#include "image/bitmap.h"

/* Gives the pixels as they are stored, and their EXIF orientation if the file has one. */
typedef fb_status fb_decoder(fb_text file, fb_bitmap *out, int *orientation, fb_error *err);

fb_decoder fb_decode_png, fb_decode_jpeg, fb_decode_webp;

/* For a decoder that writes four channels: the bitmap, with room for them. */
fb_status fb_bitmap_make_wide(int64_t width, int64_t height, fb_bitmap *out, fb_error *err);

/* Lays RGBA pixels on white. They may be the bitmap's own memory. */
void fb_bitmap_flatten(fb_bitmap *bitmap, const uint8_t *rgba);

/* From 1 to 8. EXIF that is damaged or has none gives 1, which is upright. */
int fb_exif_orientation(const uint8_t *exif, size_t size_bytes);

/* a * b / 255, rounded. */
static inline uint8_t fb_times_share(int a, int b)
{
    return (uint8_t)((a * b + 127) / 255);
}
