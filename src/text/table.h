/* Hash tables with open addressing. Both start zeroed, and neither removes entries. */
#pragma once

#include "text/utf8.h"

typedef struct {
    uint32_t hash, offset, length;
    int32_t value; /* Plus one, so that an empty slot is all zeros. */
} fb_string_slot;

/* Byte strings to values that are not negative. Keys are copied. */
typedef struct {
    fb_string_slot *slots;
    size_t count, capacity;
    fb_buffer keys;
} fb_string_table;

int32_t fb_string_table_get(const fb_string_table *table, fb_text key); /* -1 if absent. */

/* Adds the key unless it is there. Returns the value it now has, or -1 without memory. */
int32_t fb_string_table_add(fb_string_table *table, fb_text key, int32_t value);
void fb_string_table_free(fb_string_table *table);

typedef struct {
    int32_t left, right;
    uint32_t rank; /* From 1. An empty slot has 0. */
    int32_t id;
} fb_pair;

/* Pairs of integers to a rank and a token id. Its size is fixed when it is made. */
typedef struct {
    fb_pair *slots;
    int bits;
} fb_pair_table;

bool fb_pair_table_init(fb_pair_table *table, size_t most_pairs);

/* The pair's slot, or the empty one where it would go. */
static inline fb_pair *fb_pair_slot(const fb_pair_table *table, int32_t left, int32_t right)
{
    uint64_t key = (uint64_t)left << 32 | (uint32_t)right;
    size_t mask = ((size_t)1 << table->bits) - 1;

    for (size_t at = key * 0x9E3779B97F4A7C15 >> (64 - table->bits);; at = (at + 1) & mask) {
        fb_pair *slot = &table->slots[at];

        if (!slot->rank || (slot->left == left && slot->right == right))
            return slot;
    }
}
