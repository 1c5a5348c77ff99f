/* The tiers' memory and I/O: a back end's transfers, and the store. */
#pragma once

#include "engine/layout.h"

typedef struct {
    fb_backend *backend;
    fb_store *store; /* May be NULL. */
    fb_tiers tiers;
    uint64_t faults; /* The store's, when one was last reported. */
    double reported_at;
} fb_cache_system;

/* Apart from the rest, so that a bad address is refused before the model loads. */
fb_status fb_cache_open_store(fb_cache_system *cache, const fb_options *options, fb_error *err);

/* Allocates the pools, and gives the device's to the model. The cache may not be moved. */
fb_status fb_cache_attach(fb_cache_system *cache, fb_backend *backend, fb_model *model,
                          const fb_layout *layout, fb_error *err);

void fb_cache_close(fb_cache_system *cache); /* Completes the writes. Accepts a zeroed one. */

/* Whether the store has failed again, and how. It says so at most once in ten seconds. */
bool fb_cache_new_fault(fb_cache_system *cache, fb_error *fault);
