#include "model/v41/engram_hash.h"

#include <stdbool.h>

__extension__ typedef unsigned __int128 uint128;

/* NumPy's default_rng: a SeedSequence that starts a PCG64. */
typedef struct {
    uint128 state, increment;
} generator;

static uint32_t fold(uint32_t value)
{
    return value ^ value >> 16;
}

static uint32_t seed_hash(uint32_t value, uint32_t *constant, uint32_t multiplier)
{
    value ^= *constant;
    *constant *= multiplier;
    return fold(value * *constant);
}

static void advance(generator *rng)
{
    rng->state =
        rng->state * ((uint128)0x2360ED051FC65DA4 << 64 | 0x4385DF649FCCF645) + rng->increment;
}

static generator generator_of(uint32_t seed)
{
    uint32_t pool[4], constant = 0x43B0D7E5;
    uint64_t words[4] = {0};
    generator rng;

    for (int i = 0; i < 4; i++)
        pool[i] = seed_hash(i == 0 ? seed : 0, &constant, 0x931E8875);
    for (int i = 0; i < 4; i++)
        for (int j = 0; j < 4; j++)
            if (j != i)
                pool[j] = fold(0xCA01F9DD * pool[j] -
                               0x4973F715 * seed_hash(pool[i], &constant, 0x931E8875));
    constant = 0x8B51F9DD;
    for (int i = 0; i < 8; i++)
        words[i / 2] |= (uint64_t)seed_hash(pool[i % 4], &constant, 0x58F38DED) << 32 * (i % 2);

    rng.increment = ((uint128)words[2] << 64 | words[3]) << 1 | 1;
    rng.state = rng.increment + ((uint128)words[0] << 64 | words[1]);
    advance(&rng);
    return rng;
}

/* Lemire's unbiased draw. */
static uint64_t draw_below(generator *rng, uint64_t bound)
{
    uint128 product;

    do {
        uint64_t bits;
        unsigned turn;

        advance(rng);
        bits = (uint64_t)(rng->state >> 64) ^ (uint64_t)rng->state;
        turn = (unsigned)(rng->state >> 122);
        product = (uint128)(bits >> turn | bits << (-turn & 63)) * bound;
    } while ((uint64_t)product < -bound % bound);
    return (uint64_t)(product >> 64);
}

static bool is_prime(uint32_t number)
{
    for (uint32_t divisor = 2; divisor * divisor <= number; divisor++)
        if (number % divisor == 0)
            return false;
    return number >= 2;
}

fb_engram_hash fb_engram_hash_make(int32_t layer, int32_t order, int32_t heads, int32_t classes,
                                   uint32_t *from)
{
    fb_engram_hash hash = {.order = order, .heads = heads, .columns = (order - 1) * heads};
    generator rng = generator_of(10007 * layer);

    for (int32_t i = 0; i < order; i++)
        hash.multipliers[i] = 2 * draw_below(&rng, INT64_MAX / classes / 2) + 1;
    for (int32_t column = 0; column < hash.columns; column++) {
        while (!is_prime(*from))
            ++*from;
        hash.primes[column] = (*from)++;
        hash.table_rows += hash.primes[column];
    }
    return hash;
}

void fb_engram_hash_rows(const fb_engram_hash *hash, const int32_t *classes, int64_t *rows)
{
    const uint32_t *prime = hash->primes;
    uint64_t mixed = classes[0] * hash->multipliers[0];
    int64_t first_row = 0;

    for (int32_t back = 1; back < hash->order; back++) {
        mixed ^= classes[back] * hash->multipliers[back];
        for (int32_t head = 0; head < hash->heads; head++) {
            *rows++ = first_row + (int64_t)(mixed % *prime);
            first_row += *prime++;
        }
    }
}
