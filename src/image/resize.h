#pragma once

#include "image/bitmap.h"

/* Scales a bitmap with an antialiased bicubic filter, to the same bytes as Pillow 12's. The result
 * goes to `to`, whose rows are stride_bytes apart. */
fb_status fb_resize(const fb_bitmap *from, int32_t width, int32_t height, uint8_t *to,
                    size_t stride_bytes, fb_error *err);
