#include "engine/handover.h"

#include <stdlib.h>

typedef struct {
    fb_block_kind kind;
    const fb_digest *name;
} entry;

/* Keeps only the entries that the store lacks, and returns how many those are. */
static int32_t keep_missing(fb_cache_system *cache, entry *entries, fb_store_item *items,
                            int32_t count)
{
    int32_t missing = 0;

    fb_tiers_flush(&cache->tiers);
    fb_store_flush(cache->store);
    for (int32_t i = 0; i < count; i++)
        items[i] = (fb_store_item){.key = fb_tiers_key(entries[i].kind, *entries[i].name),
                                   .size_bytes = cache->tiers.host[entries[i].kind].block_bytes};
    fb_store_read_free(fb_store_get(cache->store, items, count));
    for (int32_t i = 0; i < count; i++)
        if (!items[i].found)
            entries[missing++] = entries[i];
    return missing;
}

/* A round writes what the host tier and the store's queue have room for. */
static bool write_all(fb_cache_system *cache, entry *entries, fb_store_item *items, int32_t count)
{
    int32_t missing = keep_missing(cache, entries, items, count);

    while (missing > 0 && !fb_store_get_stats(cache->store).away) {
        for (int32_t i = 0; i < missing; i++)
            fb_tiers_write_again(&cache->tiers, entries[i].kind, entries[i].name);
        count = missing;
        missing = keep_missing(cache, entries, items, count);
        if (missing == count)
            break;
    }
    return missing == 0;
}

bool fb_hand_over(fb_cache_system *cache, const fb_sequence *sequence, int32_t prompt_count)
{
    int32_t pages = (prompt_count - 1) / FB_PAGE_TOKENS, count = 0;

    if (pages == 0)
        return true;

    entry *entries = calloc(pages + 1, sizeof *entries);
    fb_store_item *items = calloc(pages + 1, sizeof *items);
    bool whole = entries && items;

    if (whole) {
        for (; count < pages; count++)
            entries[count] = (entry){FB_PAGES, &sequence->names[count]};
        if (cache->tiers.device[FB_WINDOWS].size > 0)
            entries[count++] = (entry){FB_WINDOWS, &sequence->names[pages - 1]};
        whole = write_all(cache, entries, items, count);
    }
    free(entries);
    free(items);
    return whole;
}
