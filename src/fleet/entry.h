/* An image's embeddings as an entry of the store, and the request that has a vision worker make it.
 *
 * A request is the entry's key, the canvas's width and height as little-endian 32-bit integers, and
 * its RGB bytes.
 */
#pragma once

#include "base/buffer.h"
#include "model/model.h"
#include "store/store.h"

/* What a fleet's workers agree on. */
typedef struct {
    fb_store *store;
    const fb_model_info *model;
    fb_digest root; /* Stands for the weights and the numerics id. */
} fb_image_entries;

/* The image's key and size, with no buffer. */
fb_store_item fb_image_entry(const fb_image_entries *entries, const fb_canvas *canvas);

/* Waits for the store. Without a buffer, only asks whether the entry is there. */
bool fb_image_entry_find(const fb_image_entries *entries, fb_store_item item);

/* Fails with FB_UNAVAILABLE while the store is out of reach. */
fb_status fb_image_entries_check(const fb_image_entries *entries, fb_error *err);

void fb_image_request_write(const fb_image_entries *entries, const fb_canvas *canvas,
                            fb_buffer *out);

/* The canvas borrows the request's pixels. Fails if this worker would give it another key. */
fb_status fb_image_request_read(const fb_image_entries *entries, fb_text request, fb_canvas *out,
                                fb_error *err);
