/* A request's images. */
#pragma once

#include "model/model.h"

struct fb_pixels {
    fb_canvas canvas;
    fb_canvas_rules rules; /* Those that it was made by. */
};

fb_status fb_images_check(const fb_model_info *model, const fb_request *request, fb_error *err);

/* With their pixels, in one allocation for the caller to free. NULL if there are none, or without
 * memory. */
fb_placed_image *fb_images_copy(const fb_request *request);
