#include "model/v41/engram.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#include "backend/dummy.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/system.h"
#include "text/token_classes.h"

#define CACHE_LINE_BYTES 64
/* Below this, waking the other threads takes longer than the gather. */
#define PARALLEL_FROM_TOKENS 48

static fb_status classify(fb_engram_lookup *lookup, int32_t vocab_size, const fb_loader *loader)
{
    int32_t found;

    lookup->classes = malloc(vocab_size * sizeof *lookup->classes);
    if (!lookup->classes)
        return fb_fail(loader->err, FB_NO_MEMORY, "no memory for Engram's token classes");
    if (!loader->checkpoint) {
        for (int32_t token = 0; token < vocab_size; token++)
            lookup->classes[token] = (int32_t)(fb_dummy_hash(0, token) % lookup->class_count);
        return FB_OK;
    }
    if (!loader->tokenizer)
        return fb_fail(loader->err, FB_INVALID, "tokenizer.json: missing, but Engram needs it");
    FB_TRY(fb_token_classes(loader->tokenizer, vocab_size, lookup->classes, &found, loader->err));
    if (found != lookup->class_count)
        return fb_fail(loader->err, FB_INVALID,
                       "tokenizer.json: found %d token classes, expected the %d of "
                       "engram_compressed_vocab_size: it is not this model's tokenizer",
                       found, lookup->class_count);
    return FB_OK;
}

void fb_engram_load_classes(fb_engram_lookup *lookup, int32_t vocab_size, fb_loader *loader)
{
    lookup->threads = fb_host_threads(loader->backend);
    if (loader->status == FB_OK && !loader->measuring)
        loader->status = classify(lookup, vocab_size, loader);
}

/* Values from 2 to 30 of either sign, under scales of 1/16 and 1/8. */
static fb_status make_dummy(fb_engram_table *table, size_t value_bytes, int32_t threads,
                            fb_error *err)
{
    const uint64_t each_byte = 0x0101010101010101;
    size_t word_count = FB_CEIL_DIV(table->size_bytes, 8);
    uint64_t *words = MAP_FAILED, seed = table->hash.multipliers[0];

    if (table->size_bytes < fb_system_resources().memory_available_bytes)
        words = mmap(NULL, table->size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
                     -1, 0);
    if (words == MAP_FAILED)
        return fb_fail(err, FB_NO_MEMORY, "no host memory for a dummy Engram table of %.1f GB",
                       table->size_bytes / 1e9);
    madvise(words, table->size_bytes, MADV_HUGEPAGE);
#pragma omp parallel for num_threads(threads)
    for (size_t i = 0; i < word_count; i++) {
        uint64_t bits = fb_dummy_hash(seed, i);

        words[i] = i < value_bytes / 8 ? (bits & 0x9F * each_byte) | 0x40 * each_byte
                                       : (bits & each_byte) + 123 * each_byte;
    }
    table->dummy = words;
    table->values = table->dummy;
    table->scales = table->values + value_bytes;
    return FB_OK;
}

/* Rows are read at random, so reading ahead from disk would only push others out of memory. */
static void advise_random(const uint8_t *bytes, size_t size_bytes)
{
    size_t into_page = (uintptr_t)bytes % (size_t)sysconf(_SC_PAGESIZE);

    madvise((void *)(bytes - into_page), size_bytes + into_page, MADV_RANDOM);
}

void fb_engram_load_table(fb_engram_table *table, const fb_engram_lookup *lookup, fb_loader *loader)
{
    int64_t rows = table->hash.table_rows;
    size_t value_bytes = rows * lookup->head_dim;

    table->size_bytes = value_bytes + value_bytes / 32;
    loader->host_bytes += table->size_bytes;
    table->values = fb_load_bytes(loader, "embed.weight", FB_DTYPE_F8_E4M3, rows, lookup->head_dim);
    table->scales =
        fb_load_bytes(loader, "embed.scale", FB_DTYPE_F8_E8M0, rows, lookup->head_dim / 32);
    if (loader->status != FB_OK || loader->measuring)
        return;
    if (loader->checkpoint) {
        advise_random(table->values, value_bytes);
        advise_random(table->scales, value_bytes / 32);
        return;
    }

    /* Ranks share a checkpoint's tables through the page cache, and a dummy's by its address. */
    fb_rank *rank = loader->rank;
    void *dummies[FB_MAX_RANKS];

    if (!rank || rank->index == rank->machine.first)
        loader->status = make_dummy(table, value_bytes, lookup->threads, loader->err);
    if (rank && loader->status == FB_OK && fb_rank_share_address(rank, table->dummy, dummies)) {
        table->values = dummies[rank->machine.first];
        table->scales = table->values + value_bytes;
    }
}

void fb_engram_release_table(fb_engram_table *table)
{
    if (table->dummy)
        munmap(table->dummy, table->size_bytes);
}

static void gather_token(const fb_engram_table *table, const fb_engram_lookup *lookup,
                         fb_history history, uint8_t *values, uint8_t *scales)
{
    size_t width = lookup->head_dim, blocks = width / 32;
    int32_t classes[FB_ENGRAM_MAX_ORDER];
    int64_t rows[FB_ENGRAM_MAX_COLUMNS];

    /* Zeros give a value of zero, which leaves the streams alone. */
    if (fb_in_image(&history)) {
        memset(values, 0, table->hash.columns * width);
        memset(scales, 0, table->hash.columns * blocks);
        return;
    }
    for (int32_t back = 0, at = history.position; back < table->hash.order; back++, at--)
        classes[back] =
            lookup->classes[at < fb_text_from(&history) ? lookup->pad_token : history.tokens[at]];
    fb_engram_hash_rows(&table->hash, classes, rows);

    /* Every row misses the caches and the TLB: ask for all of them before waiting for one. */
    for (int32_t column = 0; column < table->hash.columns; column++) {
        for (size_t at = 0; at < width; at += CACHE_LINE_BYTES)
            __builtin_prefetch(table->values + rows[column] * width + at);
        __builtin_prefetch(table->scales + rows[column] * blocks);
    }
    for (int32_t column = 0; column < table->hash.columns; column++) {
        memcpy(values + column * width, table->values + rows[column] * width, width);
        memcpy(scales + column * blocks, table->scales + rows[column] * blocks, blocks);
    }
}

void fb_engram_gather(const fb_engram_table *table, const fb_engram_lookup *lookup,
                      const fb_history *histories, int32_t count, uint8_t *values, uint8_t *scales)
{
    size_t width = (size_t)table->hash.columns * lookup->head_dim;

    /* Not OpenMP's `if`: libgomp allocates for a team of one, and the decode loop must not. */
    if (count < PARALLEL_FROM_TOKENS || lookup->threads == 1) {
        for (int32_t i = 0; i < count; i++)
            gather_token(table, lookup, histories[i], values + i * width, scales + i * width / 32);
        return;
    }
#pragma omp parallel for num_threads(lookup->threads)
    for (int32_t i = 0; i < count; i++)
        gather_token(table, lookup, histories[i], values + i * width, scales + i * width / 32);
}
