#include <setjmp.h>
#include <stdio.h>
#include <string.h>

#include <jpeglib.h>

#include <jerror.h>

#include "base/error.h"
#include "image/decoders.h"

/* Encoders write about ten. Each is a pass over the whole image, however few bytes it takes. */
#define MAX_SCANS 100

typedef struct {
    struct jpeg_decompress_struct jpeg; /* First, so that callbacks find the rest. */
    struct jpeg_error_mgr errors;
    struct jpeg_progress_mgr progress;
    jmp_buf escape;
    fb_error *err;
} decoder;

static void on_error(j_common_ptr common)
{
    decoder *d = (decoder *)common;
    char message[JMSG_LENGTH_MAX];

    d->errors.format_message(common, message);
    fb_error_set(d->err, "the JPEG is damaged or unsupported: %s", message);
    longjmp(d->escape, 1);
}

/* libjpeg only warns of a file that is cut short, and would fill the rest with grey. */
static void on_message(j_common_ptr common, int level)
{
    if (level < 0 && common->err->msg_code == JWRN_JPEG_EOF)
        on_error(common);
}

static void on_progress(j_common_ptr common)
{
    decoder *d = (decoder *)common;

    if (d->jpeg.input_scan_number <= MAX_SCANS)
        return;
    fb_error_set(d->err, "the JPEG has more than %d scans", MAX_SCANS);
    longjmp(d->escape, 1);
}

/* Inks are stored inverted, as Adobe's programs write them. */
static void mix_inks(fb_bitmap *bitmap)
{
    const uint8_t *cmyk = bitmap->rgb, *end = bitmap->rgb + fb_bitmap_bytes(bitmap);

    for (uint8_t *rgb = bitmap->rgb; rgb < end; rgb += 3, cmyk += 4)
        for (int channel = 0, key = cmyk[3]; channel < 3; channel++)
            rgb[channel] = fb_times_share(cmyk[channel], key);
}

static int orientation_in(jpeg_saved_marker_ptr marker)
{
    while (marker && (marker->data_length < 4 || memcmp(marker->data, "Exif", 4) != 0))
        marker = marker->next;
    return marker ? fb_exif_orientation(marker->data, marker->data_length) : 1;
}

static fb_status read_jpeg(decoder *d, fb_text file, fb_bitmap *out, int *orientation)
{
    struct jpeg_decompress_struct *jpeg = &d->jpeg;
    bool inks;

    jpeg_create_decompress(jpeg);
    jpeg->progress = &d->progress;
    jpeg_mem_src(jpeg, (const unsigned char *)file.data, file.length);
    jpeg_save_markers(jpeg, JPEG_APP0 + 1, 0xFFFF);
    jpeg_read_header(jpeg, TRUE);
    *orientation = orientation_in(jpeg->marker_list);
    inks = jpeg->num_components == 4;
    jpeg->out_color_space = inks ? JCS_CMYK : JCS_RGB;
    FB_TRY((inks ? fb_bitmap_make_wide : fb_bitmap_make)(jpeg->image_width, jpeg->image_height, out,
                                                         d->err));
    jpeg_start_decompress(jpeg);
    while (jpeg->output_scanline < jpeg->output_height) {
        JSAMPROW row =
            out->rgb + (size_t)jpeg->output_scanline * out->width * jpeg->output_components;

        jpeg_read_scanlines(jpeg, &row, 1);
    }
    if (inks)
        mix_inks(out);
    return FB_OK;
}

static fb_status catch_errors(decoder *d, fb_text file, fb_bitmap *out, int *orientation)
{
    if (setjmp(d->escape))
        return d->errors.msg_code == JERR_OUT_OF_MEMORY ? FB_NO_MEMORY : FB_INVALID;
    return read_jpeg(d, file, out, orientation);
}

fb_status fb_decode_jpeg(fb_text file, fb_bitmap *out, int *orientation, fb_error *err)
{
    decoder d = {.progress.progress_monitor = on_progress, .err = err};
    fb_status status;

    d.jpeg.err = jpeg_std_error(&d.errors);
    d.errors.error_exit = on_error;
    d.errors.emit_message = on_message;
    status = catch_errors(&d, file, out, orientation);
    jpeg_destroy_decompress(&d.jpeg);
    return status;
}
