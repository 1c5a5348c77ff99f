/* Staging the sampler's inputs, for a step and for a drafter. */
#pragma once

#include "model/model.h"

/* The most that fb_model_sample stages. */
size_t fb_sampling_staged_bytes(const fb_model *model);

/* The device's view of a copy of host memory, or NULL if there are no bytes. */
void *fb_upload_copy(fb_backend *backend, const void *host, size_t bytes);
