#include "backend/cpu/ranks.h"

#define DIGIT_BITS 11
#define DIGITS (1 << DIGIT_BITS)

static uint32_t digit_of(float value, int32_t shift)
{
    return fb_order_key(value) >> shift & (DIGITS - 1);
}

/* A radix selection: each round weighs the candidates by one digit of their keys, and keeps those
 * with the digit in which the run ends. What remains are equal values, in order of index. */
uint64_t fb_cpu_cut(const float *values, const uint32_t *weights, int32_t count, uint64_t target,
                    int32_t *scratch)
{
    static const int32_t shifts[] = {32 - DIGIT_BITS, 32 - 2 * DIGIT_BITS, 0};

    for (int32_t i = 0; i < count; i++)
        scratch[i] = i;
    for (int round = 0; round < 3; round++) {
        uint64_t sums[DIGITS] = {0};
        uint32_t digit = DIGITS - 1;
        int32_t kept = 0;

        for (int32_t i = 0; i < count; i++)
            sums[digit_of(values[scratch[i]], shifts[round])] += weights ? weights[scratch[i]] : 1;
        for (; digit > 0 && sums[digit] < target; digit--)
            target -= sums[digit];
        for (int32_t i = 0; i < count; i++) {
            int32_t index = scratch[i];

            scratch[kept] = index;
            kept += digit_of(values[index], shifts[round]) == digit;
        }
        count = kept;
    }
    for (int32_t i = 0; i < count; i++) {
        uint64_t weight = weights ? weights[scratch[i]] : 1;

        if (weight >= target)
            return fb_rank(values[scratch[i]], scratch[i]);
        target -= weight;
    }
    return 0;
}

void fb_cpu_top_set(const float *values, int32_t count, int32_t wanted, int32_t *indices,
                    int32_t *scratch)
{
    uint64_t last = count > wanted ? fb_cpu_cut(values, NULL, count, wanted, scratch) : 0;

    for (int32_t i = 0; i < count; i++)
        if (fb_rank(values[i], i) >= last)
            *indices++ = i;
}

void fb_cpu_top_list(const float *values, int32_t count, int32_t wanted, uint64_t *ranks)
{
    memset(ranks, 0, wanted * sizeof *ranks);
    for (int32_t i = 0; wanted && i < count; i++) {
        uint64_t rank = fb_rank(values[i], i);
        int32_t place = wanted - 1;

        if (rank < ranks[place])
            continue;
        for (; place > 0 && ranks[place - 1] < rank; place--)
            ranks[place] = ranks[place - 1];
        ranks[place] = rank;
    }
}
