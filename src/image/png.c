#include <png.h>
#include <string.h>

#include "base/error.h"
#include "image/decoders.h"

static void on_error(png_structp png, png_const_charp message)
{
    fb_error_set(png_get_error_ptr(png), "the PNG is damaged: %s", message);
    png_longjmp(png, 1);
}

static void on_warning(png_structp png, png_const_charp message)
{
    (void)png, (void)message;
}

static void on_read(png_structp png, png_bytep to, size_t count)
{
    fb_text *rest = png_get_io_ptr(png);

    if (count > rest->length)
        png_error(png, "it is cut short");
    memcpy(to, rest->data, count);
    *rest = (fb_text){rest->data + count, rest->length - count};
}

static fb_status read_png(png_structp png, png_infop info, fb_bitmap *out, int *orientation,
                          fb_error *err)
{
    png_uint_32 exif_bytes;
    png_bytep exif;
    int passes;

    /* Text and colour profiles are skipped without being inflated. */
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_NEVER, NULL, -1);
    png_set_keep_unknown_chunks(png, PNG_HANDLE_CHUNK_AS_DEFAULT, (png_const_bytep) "eXIf", 1);
    png_set_user_limits(png, PNG_UINT_31_MAX, PNG_UINT_31_MAX); /* Ours has the better message. */
    png_read_info(png, info);
    FB_TRY(fb_bitmap_make_wide(png_get_image_width(png, info), png_get_image_height(png, info), out,
                               err));
    png_set_expand(png);
    png_set_strip_16(png);
    png_set_gray_to_rgb(png);
    png_set_add_alpha(png, 0xFF, PNG_FILLER_AFTER);
    passes = png_set_interlace_handling(png);
    png_read_update_info(png, info);
    while (passes-- > 0)
        for (int32_t y = 0; y < out->height; y++)
            png_read_row(png, out->rgb + (size_t)y * out->width * 4, NULL);
    png_read_end(png, info);
    fb_bitmap_flatten(out, out->rgb);
    if (png_get_eXIf_1(png, info, &exif_bytes, &exif))
        *orientation = fb_exif_orientation(exif, exif_bytes);
    return FB_OK;
}

static fb_status catch_errors(png_structp png, png_infop info, fb_bitmap *out, int *orientation,
                              fb_error *err)
{
    if (setjmp(png_jmpbuf(png)))
        return FB_INVALID;
    return read_png(png, info, out, orientation, err);
}

fb_status fb_decode_png(fb_text file, fb_bitmap *out, int *orientation, fb_error *err)
{
    png_structp png = png_create_read_struct(PNG_LIBPNG_VER_STRING, err, on_error, on_warning);
    png_infop info = png_create_info_struct(png);
    fb_status status;

    png_set_read_fn(png, &file, on_read);
    status = info ? catch_errors(png, info, out, orientation, err)
                  : fb_fail(err, FB_NO_MEMORY, "no memory for the PNG decoder");
    png_destroy_read_struct(&png, &info, NULL);
    return status;
}
