#include "engine/pool.h"

#include <assert.h>
#include <stdlib.h>
#include <string.h>

static void insert(fb_pool *pool, fb_block_list *list, int32_t block, int32_t older, int32_t newer)
{
    pool->blocks[block].older = older;
    pool->blocks[block].newer = newer;
    *(older == FB_NO_BLOCK ? &list->oldest : &pool->blocks[older].newer) = block;
    *(newer == FB_NO_BLOCK ? &list->newest : &pool->blocks[newer].older) = block;
    list->count++;
}

static void detach(fb_pool *pool, fb_block_list *list, int32_t block)
{
    int32_t older = pool->blocks[block].older, newer = pool->blocks[block].newer;

    *(older == FB_NO_BLOCK ? &list->oldest : &pool->blocks[older].newer) = newer;
    *(newer == FB_NO_BLOCK ? &list->newest : &pool->blocks[newer].older) = older;
    list->count--;
}

/* Names are SHA-256 digests, so any four of their bytes are a hash. */
static int32_t *bucket_of(const fb_pool *pool, const fb_digest *name)
{
    uint32_t hash;

    memcpy(&hash, name->bytes, sizeof hash);
    return &pool->buckets[hash & pool->bucket_mask];
}

bool fb_pool_init(fb_pool *pool, void *memory, size_t block_bytes, int32_t size)
{
    const fb_block_list empty = {FB_NO_BLOCK, FB_NO_BLOCK, 0};
    uint32_t buckets = 1;

    while (buckets < (uint32_t)size)
        buckets *= 2;
    *pool = (fb_pool){
        .memory = memory,
        .block_bytes = block_bytes,
        .size = size,
        .blocks = calloc((size_t)size + 1, sizeof *pool->blocks),
        .free = empty,
        .idle = empty,
        .buckets = malloc(buckets * sizeof *pool->buckets),
        .bucket_mask = buckets - 1,
    };
    if (!pool->blocks || !pool->buckets)
        return false;
    for (uint32_t i = 0; i < buckets; i++)
        pool->buckets[i] = FB_NO_BLOCK;
    for (int32_t block = 0; block < size; block++)
        insert(pool, &pool->free, block, FB_NO_BLOCK, pool->free.oldest);
    return true;
}

void fb_pool_destroy(fb_pool *pool)
{
    free(pool->blocks);
    free(pool->buckets);
}

void fb_pool_evict(fb_pool *pool)
{
    int32_t block = pool->idle.oldest;
    int32_t *link = bucket_of(pool, &pool->blocks[block].name);

    while (*link != block)
        link = &pool->blocks[*link].next_named;
    *link = pool->blocks[block].next_named;
    pool->blocks[block].named = false;
    detach(pool, &pool->idle, block);
    insert(pool, &pool->free, block, FB_NO_BLOCK, pool->free.oldest);
}

int32_t fb_pool_take(fb_pool *pool)
{
    if (fb_pool_available(pool) == 0)
        return FB_NO_BLOCK;
    if (pool->free.count == 0)
        fb_pool_evict(pool);

    int32_t block = pool->free.newest;

    detach(pool, &pool->free, block);
    pool->blocks[block].holders = 1;
    return block;
}

void fb_pool_hold(fb_pool *pool, int32_t block)
{
    assert(pool->blocks[block].holders > 0 || pool->blocks[block].named);
    if (pool->blocks[block].holders++ == 0)
        detach(pool, &pool->idle, block);
}

void fb_pool_release(fb_pool *pool, int32_t block)
{
    fb_block_list *list = pool->blocks[block].named ? &pool->idle : &pool->free;

    assert(pool->blocks[block].holders > 0);
    if (--pool->blocks[block].holders == 0)
        insert(pool, list, block, list->newest, FB_NO_BLOCK);
}

int32_t fb_pool_find(const fb_pool *pool, const fb_digest *name)
{
    int32_t block = *bucket_of(pool, name);

    while (block != FB_NO_BLOCK && memcmp(&pool->blocks[block].name, name, sizeof *name) != 0)
        block = pool->blocks[block].next_named;
    return block;
}

bool fb_pool_name(fb_pool *pool, int32_t block, const fb_digest *name)
{
    int32_t *bucket = bucket_of(pool, name);

    if (fb_pool_find(pool, name) != FB_NO_BLOCK)
        return false;
    assert(pool->blocks[block].holders > 0 && !pool->blocks[block].named);
    pool->blocks[block].name = *name;
    pool->blocks[block].named = true;
    pool->blocks[block].next_named = *bucket;
    *bucket = block;
    return true;
}
