/* The file that a request's URL names. */
#pragma once

#include "base/buffer.h"
#include "finback.h"

/* What may be read beside data URLs. Zeroed, nothing. */
typedef struct {
    const char *folder; /* Absolute, and without links. file:// URLs may name what is in it. */
    const char *const *hosts; /* For http and https: "name" at the scheme's port, or "name:port". */
    size_t host_count;
} fb_media_places;

/* Both fill an empty buffer, which the caller frees even on failure. A download must end by the
 * deadline, on the clock of fb_system_seconds. */
fb_status fb_media_read(const fb_media_places *places, fb_text url, double deadline, fb_buffer *out,
                        fb_error *err);
fb_status fb_media_decode_base64(fb_text text, fb_buffer *out, fb_error *err);
