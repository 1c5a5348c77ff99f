/* Cache entries addressed by content, in a folder or on a Valkey or Redis server.
 *
 * A key stands for one value for ever, so entries are never stale. Any fault is a miss. The store's
 * own threads do the I/O: only the calls that say so wait. Any thread may call any function.
 */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "base/hash.h"
#include "finback.h"

#define FB_STORE_DEFAULT_CAPACITY_BYTES ((uint64_t)16 << 30)
#define FB_STORE_DEFAULT_QUEUE_BYTES ((size_t)256 << 20)

typedef struct fb_store fb_store;
typedef struct fb_store_read fb_store_read;

typedef struct {
    const char *location;    /* A folder, or redis://[[user]:password@]host[:port][/database]. */
    uint64_t capacity_bytes; /* Of a folder; 0 for the default. A server has its own limit. */
    size_t queue_bytes;      /* For values that wait to be written; 0 for the default. */
} fb_store_options;

/* Waits, to check that the location is usable. The caller owns *out, which is NULL on failure. */
fb_status fb_store_open(const fb_store_options *options, fb_store **out, fb_error *err);

/* Waits for the queued puts. Every read must have been freed. Accepts NULL. */
void fb_store_close(fb_store *store);

typedef struct {
    fb_digest key;
    size_t size_bytes; /* An entry of any other size is a miss. */
    void *buffer;      /* Holds anything after a miss. NULL only asks whether the entry is there,
                          and a later read of it may still miss. */
    bool found;        /* The result. */
} fb_store_item;

/* Starts reading. The items and their buffers are the store's until the read is done. An entry
 * whose put is still queued may miss. NULL, for want of memory, is a done read that missed. */
fb_store_read *fb_store_get(fb_store *store, fb_store_item *items, size_t count);

bool fb_store_read_done(const fb_store_read *read);

/* Items not yet begun miss. The read is done when those under way have ended. */
void fb_store_read_cancel(fb_store_read *read);

void fb_store_read_free(fb_store_read *read); /* Waits until it is done. */

/* Queues a copy of the value. False if it was dropped: the queue is full, or the store is away. */
bool fb_store_put(fb_store *store, const fb_digest *key, const void *value, size_t size_bytes);

/* Waits until each put so far has been written, or has failed. */
void fb_store_flush(fb_store *store);

typedef struct {
    uint64_t hits, misses, read_bytes; /* Of items with a buffer. */
    uint64_t damaged;                  /* The misses that failed their check. */
    uint64_t written, written_bytes;
    uint64_t dropped; /* Puts that were refused or failed. */
    uint64_t faults;  /* Failed operations, of which `last_fault` is the latest. */
    fb_error last_fault;
    bool away; /* Until the store answers again, gets miss and puts are dropped at once. */
} fb_store_stats;

fb_store_stats fb_store_get_stats(fb_store *store);
