#include "text/table.h"

#include <stdlib.h>
#include <xxhash.h>

#include "base/numbers.h"

static fb_text key_of(const fb_string_table *table, const fb_string_slot *slot)
{
    return (fb_text){table->keys.data + slot->offset, slot->length};
}

static uint32_t hash_of(fb_text key)
{
    return (uint32_t)XXH3_64bits(key.data, key.length);
}

/* The key's slot, or the empty one where it would go. */
static fb_string_slot *slot_of(const fb_string_table *table, fb_text key, uint32_t hash)
{
    for (size_t at = hash;; at++) {
        fb_string_slot *slot = &table->slots[at & (table->capacity - 1)];

        if (!slot->value || (slot->hash == hash && fb_text_equal(key_of(table, slot), key)))
            return slot;
    }
}

int32_t fb_string_table_get(const fb_string_table *table, fb_text key)
{
    return table->count ? slot_of(table, key, hash_of(key))->value - 1 : -1;
}

static bool enlarge(fb_string_table *table)
{
    fb_string_table larger = *table;

    larger.capacity = FB_MAX(2 * table->capacity, 16);
    larger.slots = calloc(larger.capacity, sizeof *larger.slots);
    if (!larger.slots)
        return false;
    for (size_t i = 0; i < table->capacity; i++) {
        const fb_string_slot *slot = &table->slots[i];

        if (slot->value)
            *slot_of(&larger, key_of(table, slot), slot->hash) = *slot;
    }
    free(table->slots);
    *table = larger;
    return true;
}

int32_t fb_string_table_add(fb_string_table *table, fb_text key, int32_t value)
{
    uint32_t hash = hash_of(key);
    size_t offset = table->keys.length;

    if (2 * table->count >= table->capacity && !enlarge(table))
        return -1;

    fb_string_slot *slot = slot_of(table, key, hash);

    if (!slot->value) {
        fb_buffer_add(&table->keys, key.data, key.length);
        if (table->keys.failed || table->keys.length > UINT32_MAX)
            return -1;
        *slot = (fb_string_slot){hash, (uint32_t)offset, (uint32_t)key.length, value + 1};
        table->count++;
    }
    return slot->value - 1;
}

void fb_string_table_free(fb_string_table *table)
{
    free(table->slots);
    fb_buffer_free(&table->keys);
    *table = (fb_string_table){0};
}

bool fb_pair_table_init(fb_pair_table *table, size_t most_pairs)
{
    table->bits = 1;
    while ((size_t)1 << table->bits < 2 * most_pairs)
        table->bits++;
    table->slots = calloc((size_t)1 << table->bits, sizeof *table->slots);
    return table->slots != NULL;
}
