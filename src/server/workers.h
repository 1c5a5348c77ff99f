/* Threads that start exchanges, since parsing, tokenizing and compiling would stall the loop. */
#pragma once

#include <event2/buffer.h>

#include "protocol/protocol.h"

typedef struct fb_workers fb_workers;

fb_status fb_workers_open(fb_workers **out, fb_error *err);
void fb_workers_close(fb_workers *workers); /* Finishes the queue first. Accepts NULL. */

/* Takes the bytes out of `body`. False without memory, and then the exchange is not started. */
bool fb_workers_start(fb_workers *workers, fb_exchange *exchange, struct evbuffer *body);
