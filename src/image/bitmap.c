#include "image/bitmap.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "image/decoders.h"

static fb_status make(int64_t width, int64_t height, int channels, fb_bitmap *out, fb_error *err)
{
    if (FB_MIN(width, height) < 1 || FB_MAX(width, height) > FB_MAX_IMAGE_SIDE ||
        width * height > FB_MAX_IMAGE_PIXELS)
        return fb_fail(err, FB_INVALID,
                       "the image is %" PRId64 " x %" PRId64 " pixels; the limit is %d in all and "
                       "%d a side, so scale it down",
                       width, height, FB_MAX_IMAGE_PIXELS, FB_MAX_IMAGE_SIDE);
    *out = (fb_bitmap){(int32_t)width, (int32_t)height, malloc(width * height * channels)};
    return out->rgb ? FB_OK : fb_fail(err, FB_NO_MEMORY, "no memory for the image");
}

fb_status fb_bitmap_make(int64_t width, int64_t height, fb_bitmap *out, fb_error *err)
{
    return make(width, height, 3, out, err);
}

fb_status fb_bitmap_make_wide(int64_t width, int64_t height, fb_bitmap *out, fb_error *err)
{
    return make(width, height, 4, out, err);
}

void fb_bitmap_flatten(fb_bitmap *bitmap, const uint8_t *rgba)
{
    const uint8_t *end = bitmap->rgb + fb_bitmap_bytes(bitmap);

    for (uint8_t *rgb = bitmap->rgb; rgb < end; rgb += 3, rgba += 4)
        for (int channel = 0, alpha = rgba[3]; channel < 3; channel++)
            rgb[channel] = 255 - fb_times_share(255 - rgba[channel], alpha);
}

/* Orientations 5 to 8 swap the axes. Each may also read the stored rows or columns backwards. */
static fb_status turn_upright(fb_bitmap *bitmap, int orientation, fb_error *err)
{
    static const bool leftward[9] = {[2] = true, [3] = true, [7] = true, [8] = true};
    static const bool upward[9] = {[3] = true, [4] = true, [6] = true, [7] = true};
    int32_t width = bitmap->width, height = bitmap->height;
    bool swapped = orientation >= 5;
    fb_bitmap turned;

    FB_TRY(fb_bitmap_make(swapped ? height : width, swapped ? width : height, &turned, err));
    for (int32_t y = 0; y < height; y++) {
        for (int32_t x = 0; x < width; x++) {
            size_t across = leftward[orientation] ? width - 1 - x : x;
            size_t down = upward[orientation] ? height - 1 - y : y;

            memcpy(turned.rgb + 3 * (swapped ? across * height + down : down * width + across),
                   bitmap->rgb + 3 * ((size_t)y * width + x), 3);
        }
    }
    free(bitmap->rgb);
    *bitmap = turned;
    return FB_OK;
}

static bool has_at(fb_text file, size_t offset, const char *mark)
{
    return file.length >= offset + strlen(mark) &&
           memcmp(file.data + offset, mark, strlen(mark)) == 0;
}

/* By its content: names and media types are often wrong. */
static fb_status decode(fb_text file, fb_bitmap *out, int *orientation, fb_error *err)
{
    const char *found = file.length == 0          ? "an empty file"
                        : has_at(file, 0, "GIF8") ? "a GIF"
                        : has_at(file, 4, "ftyp") ? "a HEIC, AVIF or video file"
                        : has_at(file, 0, "%PDF") ? "a PDF"
                                                  : "an unknown format";

    if (has_at(file, 0, "\x89PNG"))
        return fb_decode_png(file, out, orientation, err);
    if (has_at(file, 0, "\xFF\xD8\xFF"))
        return fb_decode_jpeg(file, out, orientation, err);
    if (has_at(file, 0, "RIFF") && has_at(file, 8, "WEBP"))
        return fb_decode_webp(file, out, orientation, err);
    return fb_fail(err, FB_INVALID, "found %s, expected a PNG, JPEG or WebP image", found);
}

fb_status fb_bitmap_decode(fb_text file, fb_bitmap *out, fb_error *err)
{
    int orientation = 1;
    fb_status status;

    *out = (fb_bitmap){0};
    status = decode(file, out, &orientation, err);
    if (status == FB_OK && orientation != 1)
        status = turn_upright(out, orientation, err);
    if (status != FB_OK) {
        free(out->rgb);
        *out = (fb_bitmap){0};
    }
    return status;
}
