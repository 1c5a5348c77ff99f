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
#define MOST_ROWS_A_PART 64 /* A reader has that many in flight. */
#define FILLED_AT_ONCE ((size_t)2 << 20)
#define POPULATED_AT_ONCE ((size_t)256 << 20)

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
    lookup->gang = loader->backend->gang;
    lookup->checkpoint = loader->checkpoint;
    lookup->readers = loader->readers;
    if (loader->status == FB_OK && !loader->measuring)
        loader->status = classify(lookup, vocab_size, loader);
}

/* Values from 2 to 30 of either sign, under scales of 1/16 and 1/8. */
static void fill_dummy(void *context, int64_t piece, int32_t thread)
{
    const fb_engram_table *table = context;
    const uint64_t each_byte = 0x0101010101010101, seed = table->hash.multipliers[0];
    size_t start = piece * FILLED_AT_ONCE, end = FB_MIN(start + FILLED_AT_ONCE, table->size_bytes);
    size_t value_words = (table->scales - table->values) / 8;
    uint64_t *words = table->dummy;

    (void)thread;
    for (size_t i = start / 8; i < FB_CEIL_DIV(end, 8); i++) {
        uint64_t bits = fb_dummy_hash(seed, i);

        words[i] = i < value_words ? (bits & 0x9F * each_byte) | 0x40 * each_byte
                                   : (bits & each_byte) + 123 * each_byte;
    }
}

static fb_status make_dummy(fb_engram_table *table, size_t value_bytes, fb_error *err)
{
    void *words = MAP_FAILED;

    if (table->size_bytes < fb_system_resources().memory_available_bytes)
        words = mmap(NULL, table->size_bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS,
                     -1, 0);
    if (words == MAP_FAILED)
        return fb_fail(err, FB_NO_MEMORY, "no host memory for a dummy Engram table of %.1f GB",
                       table->size_bytes / 1e9);
    madvise(words, table->size_bytes, MADV_HUGEPAGE);
    table->dummy = words;
    table->values = table->dummy;
    table->scales = table->values + value_bytes;
    fb_gang_run(table->lookup->gang, fill_dummy, table,
                (int64_t)FB_CEIL_DIV(table->size_bytes, FILLED_AT_ONCE), true);
    return FB_OK;
}

typedef struct {
    uint8_t *start;
    size_t bytes;
} mapping;

static void populate_piece(void *context, int64_t piece, int32_t thread)
{
    const mapping *all = context;
    size_t at = piece * POPULATED_AT_ONCE;

    (void)thread;
    madvise(all->start + at, FB_MIN(POPULATED_AT_ONCE, all->bytes - at), MADV_POPULATE_READ);
}

/* Reads a table at the disk's full rate, which a fault for each row would not. If the kernel later
 * drops a page, reading ahead of it would only push others out. */
static void populate(const uint8_t *bytes, size_t size_bytes, fb_gang *gang)
{
    size_t into_page = (uintptr_t)bytes % (size_t)sysconf(_SC_PAGESIZE);
    mapping all = {(uint8_t *)bytes - into_page, size_bytes + into_page};

    fb_gang_run(gang, populate_piece, &all, (int64_t)FB_CEIL_DIV(all.bytes, POPULATED_AT_ONCE),
                true);
    madvise(all.start, all.bytes, MADV_RANDOM);
}

void fb_engram_load_table(fb_engram_table *table, const fb_engram_lookup *lookup, fb_loader *loader)
{
    int64_t rows = table->hash.table_rows;
    size_t value_bytes = rows * lookup->head_dim;

    table->lookup = lookup;
    table->size_bytes = value_bytes + value_bytes / 32;
    loader->host_bytes += table->size_bytes;
    table->values = fb_load_bytes(loader, "embed.weight", FB_DTYPE_F8_E4M3, rows, lookup->head_dim);
    table->scales =
        fb_load_bytes(loader, "embed.scale", FB_DTYPE_F8_E8M0, rows, lookup->head_dim / 32);
    if (loader->status != FB_OK || loader->measuring || lookup->readers)
        return;
    if (loader->checkpoint) {
        populate(table->values, value_bytes, lookup->gang);
        populate(table->scales, value_bytes / 32, lookup->gang);
        return;
    }

    /* Ranks share a checkpoint's tables through the page cache, and a dummy's by its address. */
    fb_rank *rank = loader->rank;
    void *dummies[FB_MAX_RANKS];

    if (!rank || rank->index == rank->machine.first)
        loader->status = make_dummy(table, value_bytes, loader->err);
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

/* False inside an image, whose rows are zeros: they give a value of zero, which leaves the streams
 * alone. */
static bool rows_of(const fb_engram_table *table, const fb_history *history, int64_t *rows)
{
    const fb_engram_lookup *lookup = table->lookup;
    int32_t classes[FB_ENGRAM_MAX_ORDER];

    if (fb_in_image(history))
        return false;
    for (int32_t back = 0, at = history->position; back < table->hash.order; back++, at--)
        classes[back] =
            lookup->classes[at < fb_text_from(history) ? lookup->pad_token : history->tokens[at]];
    fb_engram_hash_rows(&table->hash, classes, rows);
    return true;
}

static void clear_rows(const fb_engram_table *table, size_t first, size_t count)
{
    size_t width = table->lookup->head_dim, blocks = width / 32;

    memset(table->wanted.values + first * width, 0, count * width);
    memset(table->wanted.scales + first * blocks, 0, count * blocks);
}

/* ---- From memory ---- */

static void gather_token(void *context, int64_t token, int32_t thread)
{
    const fb_engram_table *table = context;
    size_t width = table->lookup->head_dim, blocks = width / 32;
    size_t first = (size_t)token * table->hash.columns;
    uint8_t *values = table->wanted.values + first * width;
    uint8_t *scales = table->wanted.scales + first * blocks;
    int64_t rows[FB_ENGRAM_MAX_COLUMNS];

    (void)thread;
    if (!rows_of(table, &table->wanted.histories[token], rows)) {
        clear_rows(table, first, table->hash.columns);
        return;
    }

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

/* ---- From disk: by calls, which can fail, where the mapping would raise a signal ---- */

static int32_t wanted_rows(const fb_engram_table *table)
{
    return table->wanted.count * table->hash.columns;
}

static int32_t rows_a_part(const fb_engram_table *table)
{
    return FB_MIN(FB_CEIL_DIV(wanted_rows(table), FB_TABLE_READERS), MOST_ROWS_A_PART);
}

static fb_status read_row(const fb_engram_table *table, int64_t row, size_t place, fb_error *err)
{
    const fb_checkpoint *checkpoint = table->lookup->checkpoint;
    size_t width = table->lookup->head_dim, blocks = width / 32;

    FB_TRY(fb_checkpoint_read(checkpoint, table->wanted.values + place * width,
                              table->values + row * width, width, err));
    return fb_checkpoint_read(checkpoint, table->wanted.scales + place * blocks,
                              table->scales + row * blocks, blocks, err);
}

static fb_status read_part(void *context, int32_t part, void *scratch, fb_error *err)
{
    const fb_engram_table *table = context;
    const fb_checkpoint *checkpoint = table->lookup->checkpoint;
    size_t width = table->lookup->head_dim, blocks = width / 32;
    int32_t columns = table->hash.columns, first = part * rows_a_part(table);
    int32_t count = FB_MIN(rows_a_part(table), wanted_rows(table) - first);
    int64_t of_token[FB_ENGRAM_MAX_COLUMNS], rows[MOST_ROWS_A_PART];
    bool is_text = false;

    (void)scratch;
    for (int32_t i = 0; i < count; i++) {
        int32_t column = (first + i) % columns;

        if (i == 0 || column == 0)
            is_text = rows_of(table, &table->wanted.histories[(first + i) / columns], of_token);
        rows[i] = is_text ? of_token[column] : -1;
        if (!is_text)
            continue;
        fb_checkpoint_read_ahead(checkpoint, table->values + rows[i] * width, width);
        fb_checkpoint_read_ahead(checkpoint, table->scales + rows[i] * blocks, blocks);
    }
    for (int32_t i = 0; i < count; i++) {
        if (rows[i] < 0) {
            clear_rows(table, first + i, 1);
        } else if (read_row(table, rows[i], first + i, err) != FB_OK) {
            fb_error_prefix(err, "reading an Engram table");
            return FB_IO;
        }
    }
    return FB_OK;
}

void fb_engram_want(fb_engram_table *table, fb_engram_rows rows)
{
    table->wanted = rows;
    if (!table->lookup->readers)
        return;
    table->reading = (fb_reading){.read = read_part,
                                  .context = table,
                                  .parts = FB_CEIL_DIV(wanted_rows(table), rows_a_part(table))};
    fb_readers_start(table->lookup->readers, &table->reading);
}

void fb_engram_gather(fb_engram_table *table)
{
    if (table->lookup->readers)
        fb_readers_done(table->lookup->readers, &table->reading, true);
    else
        fb_gang_run(table->lookup->gang, gather_token, table, table->wanted.count,
                    table->wanted.count >= PARALLEL_FROM_TOKENS);
}
