/* What holds a store's entries. A medium moves bytes; store.c seals and checks them. */
#pragma once

#include "store/store.h"

/* Stands before each value, little-endian. */
typedef struct {
    char magic[4];
    uint32_t version;
    uint64_t size_bytes;
    fb_digest key;
    uint8_t checksum[16];
} fb_entry_header;

typedef struct {
    fb_entry_header header;
    uint8_t value[];
} fb_entry;

/* Each thread opens a handle of its own. A call fails with FB_IO if the medium as a whole is out of
 * reach, and with another status if it only refused this call. */
typedef struct {
    /* Checks the location, but need not reach it: `connect` does that. */
    fb_status (*open)(const fb_store_options *options, void **out, fb_error *err);
    void (*close)(void *handle); /* Accepts NULL. */

    /* Succeeds if the medium is within reach. */
    fb_status (*connect)(void *handle, fb_error *err);

    /* Sets `found` where an entry has the item's size. If the item has a buffer, fills that and
     * the item's header. */
    fb_status (*get)(void *handle, fb_store_item *items, fb_entry_header *headers, size_t count,
                     fb_error *err);

    /* Sets written[i] for each entry that the medium now holds. */
    fb_status (*put)(void *handle, const fb_entry *const *entries, size_t count, bool *written,
                     fb_error *err);

    void (*remove)(void *handle, const fb_digest *key);
} fb_medium;

extern const fb_medium fb_medium_folder, fb_medium_redis;
