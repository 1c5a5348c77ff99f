/* Context parallelism: a span of one rank's prompt runs in blocks on all ranks of its group.
 *
 * The others keep their own copy of the prompt's pages. In each layer a block passes its last
 * window to the next block, and the new global entries go to all. Blocks start at a page's edge, so
 * none parts a compressor's pair; and all ranks have the tokens, so Engram finds its history. At
 * the end the owner has all that it would have had from running the span itself.
 *
 * Every rank makes every call, whether or not its own group has such a span.
 */
#pragma once

#include "model/model.h"

typedef struct fb_relay fb_relay;

/* Raises the limits by what a rank's blocks take. */
void fb_relay_widen(fb_model_limits *limits);

/* Adds to *staging_bytes. NULL without memory. */
fb_relay *fb_relay_create(const fb_model *model, size_t *staging_bytes);
void fb_relay_free(fb_relay *relay); /* Accepts NULL. */

/* Takes out the step's shared span, and adds this rank's blocks. The list is the relay's. */
const fb_span *fb_relay_begin(fb_relay *relay, const fb_span *spans, int32_t *count);

/* After a layer has stored them. Each is one slice of a page or of a window page. */
void fb_relay_windows(fb_relay *relay, fb_cache windows, size_t slice_bytes);
void fb_relay_entries(fb_relay *relay, fb_cache entries, size_t slice_bytes);

void fb_relay_end(fb_relay *relay);
