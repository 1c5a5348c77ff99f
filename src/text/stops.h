/* Finds stop strings in text that arrives byte by byte, in time linear in the text. */
#pragma once

#include "text/utf8.h"

typedef struct {
    struct fb_stop *items;
    size_t count;
} fb_stops;

/* Copies the strings. Free the result even on failure. */
fb_status fb_stops_init(fb_stops *stops, const fb_text *strings, size_t count, fb_error *err);
void fb_stops_free(fb_stops *stops);

/* Returns the first stop string that ends at this byte, or -1. */
int32_t fb_stops_feed(fb_stops *stops, char byte);
size_t fb_stops_length(const fb_stops *stops, int32_t index);

/* How many of the latest bytes may yet turn out to start a stop string. */
size_t fb_stops_pending(const fb_stops *stops);
void fb_stops_reset(fb_stops *stops);
