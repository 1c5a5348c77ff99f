#include "engine/images.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "engine/engine.h"

fb_status fb_image_open(const fb_engine *engine, fb_text file, fb_image *out, fb_error *err)
{
    const fb_model_info *model = fb_model_get_info(engine->model);
    fb_canvas canvas;

    *out = (fb_image){0};
    if (!model->images.max_tokens)
        return fb_fail(err, FB_INVALID, "this model has no vision encoder, so it takes no images");
    FB_TRY(fb_canvas_make(&model->images, file, &canvas, err));

    struct fb_pixels *pixels = malloc(sizeof *pixels);

    if (!pixels) {
        free(canvas.bitmap.rgb);
        return fb_fail(err, FB_NO_MEMORY, "no memory for the image");
    }
    *pixels = (struct fb_pixels){canvas, model->images};
    *out = (fb_image){.token = model->image_token, .token_count = canvas.tokens, .pixels = pixels};
    return FB_OK;
}

void fb_image_close(fb_image *image)
{
    if (image->pixels)
        free(image->pixels->canvas.bitmap.rgb);
    free(image->pixels);
    *image = (fb_image){0};
}

fb_status fb_images_check(const fb_model_info *model, const fb_request *request, fb_error *err)
{
    for (size_t i = 0, end = 0; i < request->image_count; i++) {
        const fb_image *image = &request->images[i];

        if (!image->pixels ||
            memcmp(&image->pixels->rules, &model->images, sizeof model->images) != 0)
            return fb_fail(err, FB_INVALID, "images[%zu]: not opened for this model", i);
        if (image->at < end)
            return fb_fail(err, FB_INVALID,
                           "images[%zu].at: found %zu, but the image before it ends at %zu", i,
                           image->at, end);
        for (end = image->at; end - image->at < (size_t)image->pixels->canvas.tokens; end++)
            if (end >= request->prompt_count || request->prompt[end] != model->image_token)
                return fb_fail(err, FB_INVALID,
                               "images[%zu]: expected the prompt to hold token %d at %d positions "
                               "from %zu",
                               i, model->image_token, image->pixels->canvas.tokens, image->at);
    }
    return FB_OK;
}

fb_placed_image *fb_images_copy(const fb_request *request)
{
    size_t count = request->image_count, list_bytes = count * sizeof(fb_placed_image);
    size_t bytes = list_bytes;

    for (size_t i = 0; i < count; i++)
        bytes += fb_bitmap_bytes(&request->images[i].pixels->canvas.bitmap);

    fb_placed_image *images = bytes ? malloc(bytes) : NULL;

    for (size_t i = 0, at = list_bytes; images && i < count; i++) {
        fb_canvas canvas = request->images[i].pixels->canvas;

        canvas.bitmap.rgb =
            memcpy((uint8_t *)images + at, canvas.bitmap.rgb, fb_bitmap_bytes(&canvas.bitmap));
        at += fb_bitmap_bytes(&canvas.bitmap);
        images[i] = (fb_placed_image){.canvas = canvas, .first = (int32_t)request->images[i].at};
    }
    return images;
}
