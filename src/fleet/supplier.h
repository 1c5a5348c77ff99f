/* Gets images' embeddings for a worker that has no encoder: from the store, where a vision worker
 * puts those that are missing. Its own threads do the waiting. */
#pragma once

#include "fleet/entry.h"
#include "fleet/vision_workers.h"

typedef struct fb_supplier fb_supplier;
typedef struct fb_order fb_order;

/* Both are borrowed. The caller owns *out, which is NULL on failure. */
fb_status fb_supplier_open(const fb_image_entries *entries, const fb_vision_workers *workers,
                           fb_supplier **out, fb_error *err);
void fb_supplier_close(fb_supplier *supplier); /* Once its orders are freed. Accepts NULL. */

/* The canvas's pixels are borrowed until the order is freed. NULL without memory. */
fb_order *fb_supplier_order(fb_supplier *supplier, const fb_canvas *canvas);

/* *embeddings is NULL while they are on their way, and then lasts as long as the order. */
fb_status fb_order_poll(const fb_order *order, const void **embeddings, fb_error *err);

void fb_order_free(fb_order *order); /* Does not wait for it. Accepts NULL. */
