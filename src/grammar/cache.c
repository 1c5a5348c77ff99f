/* Compiled grammars, found by a digest of their constraint. The least recently used go first. */
#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

#include "base/error.h"
#include "base/hash.h"
#include "grammar/compiled.h"

enum { BUCKETS = 4096 };

typedef struct entry {
    LIST_ENTRY(entry) in_bucket;
    TAILQ_ENTRY(entry) by_use;
    fb_digest key;
    fb_grammar *grammar;
} entry;

LIST_HEAD(bucket, entry);

struct fb_grammar_cache {
    pthread_mutex_t lock;
    size_t size_bytes, capacity_bytes;
    TAILQ_HEAD(, entry) by_use; /* Oldest first. */
    struct bucket buckets[BUCKETS];
};

static void hash_text(fb_sha256 *hash, fb_text text)
{
    fb_sha256_add(hash, &text.length, sizeof text.length);
    fb_sha256_add(hash, text.data, text.length);
}

static fb_digest key_of(const fb_constraint *constraint)
{
    const size_t shape[] = {constraint->answer, constraint->choice_count, constraint->tool_count,
                            constraint->call_required, constraint->single_call};
    fb_sha256 hash;

    fb_sha256_start(&hash);
    fb_sha256_add(&hash, shape, sizeof shape);
    hash_text(&hash, constraint->source);
    for (size_t i = 0; i < constraint->choice_count; i++)
        hash_text(&hash, constraint->choices[i]);
    for (size_t i = 0; i < constraint->tool_count; i++) {
        hash_text(&hash, constraint->tools[i].name);
        hash_text(&hash, constraint->tools[i].parameters);
        fb_sha256_add(&hash, &constraint->tools[i].strict, sizeof(bool));
    }
    return fb_sha256_finish(&hash);
}

static struct bucket *bucket_of(fb_grammar_cache *cache, const fb_digest *key)
{
    return &cache->buckets[(key->bytes[0] << 8 | key->bytes[1]) % BUCKETS];
}

static size_t size_of(const fb_grammar *grammar)
{
    return sizeof(entry) + sizeof *grammar + grammar->machine.node_count * sizeof(fb_node) +
           grammar->machine.edge_count * sizeof(fb_edge);
}

static fb_grammar *find(fb_grammar_cache *cache, const fb_digest *key)
{
    entry *each;

    LIST_FOREACH (each, bucket_of(cache, key), in_bucket) {
        if (memcmp(&each->key, key, sizeof *key) == 0) {
            TAILQ_REMOVE(&cache->by_use, each, by_use);
            TAILQ_INSERT_TAIL(&cache->by_use, each, by_use);
            return each->grammar;
        }
    }
    return NULL;
}

static void shrink(fb_grammar_cache *cache, size_t size_bytes)
{
    for (entry *oldest = TAILQ_FIRST(&cache->by_use), *next; cache->size_bytes > size_bytes;
         oldest = next) {
        next = TAILQ_NEXT(oldest, by_use);
        TAILQ_REMOVE(&cache->by_use, oldest, by_use);
        LIST_REMOVE(oldest, in_bucket);
        cache->size_bytes -= size_of(oldest->grammar);
        fb_grammar_release(oldest->grammar);
        free(oldest);
    }
}

/* Keeping a grammar is only a saving, so running out of memory here is no failure. */
static void keep(fb_grammar_cache *cache, const fb_digest *key, fb_grammar *grammar)
{
    size_t size_bytes = size_of(grammar);
    entry *added;

    if (size_bytes > cache->capacity_bytes || find(cache, key) || !(added = malloc(sizeof *added)))
        return;
    shrink(cache, cache->capacity_bytes - size_bytes);
    added->key = *key;
    added->grammar = fb_grammar_retain(grammar);
    LIST_INSERT_HEAD(bucket_of(cache, key), added, in_bucket);
    TAILQ_INSERT_TAIL(&cache->by_use, added, by_use);
    cache->size_bytes += size_bytes;
}

fb_status fb_grammar_cache_create(size_t capacity_bytes, fb_grammar_cache **out, fb_error *err)
{
    fb_grammar_cache *cache = *out = calloc(1, sizeof *cache);

    if (!cache)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the cache of grammars");
    pthread_mutex_init(&cache->lock, NULL);
    TAILQ_INIT(&cache->by_use);
    cache->capacity_bytes = capacity_bytes;
    return FB_OK;
}

void fb_grammar_cache_free(fb_grammar_cache *cache)
{
    if (!cache)
        return;
    shrink(cache, 0);
    pthread_mutex_destroy(&cache->lock);
    free(cache);
}

fb_status fb_grammar_cache_compile(fb_grammar_cache *cache, const fb_constraint *constraint,
                                   fb_grammar **out, fb_error *err)
{
    fb_digest key = key_of(constraint);

    pthread_mutex_lock(&cache->lock);
    *out = find(cache, &key);
    if (*out)
        fb_grammar_retain(*out);
    pthread_mutex_unlock(&cache->lock);
    if (*out)
        return FB_OK;

    FB_TRY(fb_grammar_compile(constraint, out, err));
    pthread_mutex_lock(&cache->lock);
    keep(cache, &key, *out);
    pthread_mutex_unlock(&cache->lock);
    return FB_OK;
}
