#include <webp/demux.h>

#include "base/error.h"
#include "image/decoders.h"

static fb_status damaged(fb_error *err)
{
    return fb_fail(err, FB_INVALID, "the WebP is damaged or cut short");
}

static fb_status read_first_frame(WebPAnimDecoder *decoder, fb_bitmap *out, int *orientation,
                                  fb_error *err)
{
    WebPChunkIterator exif;
    WebPAnimInfo info;
    uint8_t *rgba;
    int time_ms;

    if (!decoder || !WebPAnimDecoderGetInfo(decoder, &info) ||
        info.canvas_width != (uint32_t)out->width || info.canvas_height != (uint32_t)out->height ||
        !WebPAnimDecoderGetNext(decoder, &rgba, &time_ms))
        return damaged(err);
    fb_bitmap_flatten(out, rgba);
    if (WebPDemuxGetChunk(WebPAnimDecoderGetDemuxer(decoder), "EXIF", 1, &exif)) {
        *orientation = fb_exif_orientation(exif.chunk.bytes, exif.chunk.size);
        WebPDemuxReleaseChunkIterator(&exif);
    }
    return FB_OK;
}

/* The decoder of animations also takes still images. */
fb_status fb_decode_webp(fb_text file, fb_bitmap *out, int *orientation, fb_error *err)
{
    WebPData data = {(const uint8_t *)file.data, file.length};
    WebPAnimDecoder *decoder;
    int width, height;
    fb_status status;

    if (!WebPGetInfo(data.bytes, data.size, &width, &height))
        return damaged(err);
    FB_TRY(fb_bitmap_make(width, height, out, err));
    decoder = WebPAnimDecoderNew(&data, NULL);
    status = read_first_frame(decoder, out, orientation, err);
    WebPAnimDecoderDelete(decoder);
    return status;
}
