/* Calling a fleet's vision workers. */
#pragma once

#include <stdatomic.h>

#include "finback.h"

#define FB_ENCODE_PATH "/finback/encode"

typedef struct fb_vision_workers fb_vision_workers;

/* `addresses` are URLs between commas. Both may be NULL. Nobody is called yet. */
fb_status fb_vision_workers_open(const char *addresses, const char *api_key,
                                 fb_vision_workers **out, fb_error *err);
void fb_vision_workers_close(fb_vision_workers *workers); /* Accepts NULL. */

/* Sends the request to one worker after another, until one succeeds or it is past the deadline. The
 * first is chosen by the request's key. Any thread may call it, and any other may set *abandoned.
 */
fb_status fb_vision_workers_call(const fb_vision_workers *workers, fb_text request, double deadline,
                                 const atomic_bool *abandoned, fb_error *err);
