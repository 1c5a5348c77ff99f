/* A sample's biases and token counts, kept as the list that the sampler takes. */
#pragma once

#include "backend/sample.h"

typedef struct {
    fb_adjustment *items;
    int32_t count;
    bool penalized; /* Otherwise the list never changes. */
    int32_t *slots; /* A hash table of indices into `items`, plus one. */
    uint32_t slot_mask;
} fb_adjustments;

/* Allocates all that max_tokens can need. False without memory; it must still be destroyed. */
bool fb_adjustments_init(fb_adjustments *list, const fb_request *request, int32_t max_tokens,
                         int32_t vocab_size);
void fb_adjustments_destroy(fb_adjustments *list); /* Accepts a zeroed one. */

void fb_adjustments_count(fb_adjustments *list, int32_t generated_token);
