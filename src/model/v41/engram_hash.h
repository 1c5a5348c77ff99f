/* Which rows of an Engram table a token reads: a hash of each n-gram that ends in it, once for
 * each head. The constants are not in the checkpoint, and are derived as the reference does. */
#pragma once

#include <stdint.h>

#define FB_ENGRAM_MAX_ORDER 8
#define FB_ENGRAM_MAX_HEADS 16
#define FB_ENGRAM_MAX_COLUMNS ((FB_ENGRAM_MAX_ORDER - 1) * FB_ENGRAM_MAX_HEADS)

/* A column is one head of one order, from 2 up. Each owns a prime number of the table's rows. */
typedef struct {
    int32_t order, heads, columns;
    int64_t table_rows;
    uint64_t multipliers[FB_ENGRAM_MAX_ORDER];
    uint32_t primes[FB_ENGRAM_MAX_COLUMNS];
} fb_engram_hash;

/* Takes the primes from *from on, and moves *from past them for the next layer. */
fb_engram_hash fb_engram_hash_make(int32_t layer, int32_t order, int32_t heads, int32_t classes,
                                   uint32_t *from);

/* classes[i] is that of the token i positions back. Writes rows[columns]. */
void fb_engram_hash_rows(const fb_engram_hash *hash, const int32_t *classes, int64_t *rows);
