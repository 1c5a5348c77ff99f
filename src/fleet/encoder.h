/* A vision worker's job: encoding images into the store. */
#pragma once

#include <pthread.h>

#include "fleet/entry.h"

typedef struct {
    pthread_mutex_t lock; /* The model serves one thread at a time. */
    fb_model *model;
} fb_encoder;

/* Takes a request of fb_image_request_write's, and returns when its entry can be read. Any thread
 * may call it. */
fb_status fb_encoder_serve(fb_encoder *encoder, const fb_image_entries *entries, fb_text request,
                           fb_error *err);
