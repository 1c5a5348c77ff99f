/* The bookkeeping of one pool of equal blocks: who holds them, what they hold, and which go first.
 *
 * A block is free, held, or idle. An idle block has a name and no holder: it is the cache. The pool
 * never touches the blocks' memory, and reuses the last one freed, so a large pool stays untouched.
 */
#pragma once

#include "base/hash.h"

#define FB_NO_BLOCK (-1)

typedef struct {
    fb_digest name;
    uint64_t ticket; /* The last transfer that reads or writes it. */
    int32_t holders;
    int32_t older, newer; /* Its neighbours in the free or the idle list. */
    int32_t next_named;   /* In its bucket. */
    bool named;
} fb_block;

typedef struct {
    int32_t oldest, newest, count;
} fb_block_list;

typedef struct {
    uint8_t *memory;
    size_t block_bytes;
    int32_t size;
    fb_block *blocks;
    fb_block_list free, idle;
    int32_t *buckets;
    uint32_t bucket_mask;
} fb_pool;

/* `memory` is borrowed. False without memory; the pool must still be destroyed. */
bool fb_pool_init(fb_pool *pool, void *memory, size_t block_bytes, int32_t size);
void fb_pool_destroy(fb_pool *pool); /* Accepts a zeroed pool. */

static inline int32_t fb_pool_available(const fb_pool *pool)
{
    return pool->free.count + pool->idle.count;
}

static inline void *fb_pool_address(const fb_pool *pool, int32_t block)
{
    return pool->memory + (size_t)block * pool->block_bytes;
}

/* Holds a free block, or else the oldest idle one, which loses its name. May give FB_NO_BLOCK. */
int32_t fb_pool_take(fb_pool *pool);
void fb_pool_hold(fb_pool *pool, int32_t block);
void fb_pool_release(fb_pool *pool, int32_t block);

/* Frees the oldest idle block, to be taken after those that are free already. */
void fb_pool_evict(fb_pool *pool);

int32_t fb_pool_find(const fb_pool *pool, const fb_digest *name);

/* Names a held block, whose content must then stay as it is. False if the name is in use. */
bool fb_pool_name(fb_pool *pool, int32_t block, const fb_digest *name);
