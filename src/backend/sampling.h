/* What sampling means, written once for every back end. See sample.h for the operation.
 *
 * A token's *value* is its logit after bias, penalties and mask. Its *exponent* is
 * (value - the best value) / temperature. Top-k and top-p each keep a run from the top of the
 * tokens' ranks, so each is one number: the rank of the last token kept.
 */
#pragma once

#include <float.h>

#include "backend/elementary.h"
#include "backend/sample.h"

#define FB_MAX_VOCABULARY (1 << 20)

/* Orders as the floats do, with -0 equal to +0. */
FB_INLINE uint32_t fb_order_key(float value)
{
    uint32_t bits = fb_float_bits(value + 0.0f);

    return bits ^ ((uint32_t)((int32_t)bits >> 31) | 0x80000000);
}

FB_INLINE float fb_order_value(uint32_t key)
{
    return fb_bits_float(key & 0x80000000 ? key ^ 0x80000000 : ~key);
}

/* A total order: the larger value ranks higher, and then the lower index. */
FB_INLINE uint64_t fb_rank(float value, int32_t index)
{
    return (uint64_t)fb_order_key(value) << 32 | ~(uint32_t)index;
}

FB_INLINE int32_t fb_rank_index(uint64_t rank)
{
    return (int32_t) ~(uint32_t)rank;
}

FB_INLINE float fb_rank_value(uint64_t rank)
{
    return fb_order_value((uint32_t)(rank >> 32));
}

/* A row with a logit that is NaN or +infinity has no distribution. */
FB_INLINE bool fb_sample_is_broken(float logit)
{
    return !(logit < INFINITY);
}

/* How many of a row's first `count` drafts are this token. */
FB_INLINE int32_t fb_sample_recent(const fb_sample_op *op, const fb_sample_row *row, int32_t count,
                                   int32_t token)
{
    int32_t times = 0;

    for (int32_t i = 0; i < count; i++)
        times += op->recent[row->first_recent + i * op->recent_stride] == token;
    return times;
}

/* The bias, and then the penalties, which count the row's drafts as generated. */
FB_INLINE float fb_sample_adjust(const fb_sample_op *op, const fb_sample_row *row,
                                 fb_adjustment adjustment, float logit)
{
    int32_t times =
        adjustment.generated + fb_sample_recent(op, row, row->recent_count, adjustment.token);
    float value = logit + adjustment.bias;

    if (times || adjustment.in_prompt)
        value = value > 0 ? value / row->repetition_penalty : value * row->repetition_penalty;
    if (times)
        value -= fmaf((float)times, row->frequency_penalty, row->presence_penalty);
    return value > FLT_MAX ? FLT_MAX : value == value ? value : -INFINITY;
}

FB_INLINE bool fb_sample_allows(const uint32_t *mask, int32_t token)
{
    return mask[token >> 5] >> (token & 31) & 1;
}

/* 1 / temperature. A greedy row has no filters, and reports log-probabilities at temperature 1. */
FB_INLINE float fb_sample_sharpness(const fb_sample_row *row)
{
    return row->temperature > 0 ? fmaxf(fminf(1.0f / row->temperature, FLT_MAX), FLT_MIN) : 1.0f;
}

FB_INLINE float fb_sample_exponent(float value, float best, float sharpness)
{
    return (value - best) * sharpness;
}

/* Top-p sums these integers, so that the order of the sum cannot matter. The best token's is 2^30.
 */
FB_INLINE uint32_t fb_sample_weight(float exponent)
{
    return (uint32_t)(int32_t)fmaf(fb_exp(exponent), 0x1p30f, 0.5f);
}

/* Top-p keeps the shortest run that weighs this much. `total` is the weight of what top-k kept. */
FB_INLINE uint64_t fb_sample_nucleus(const fb_sample_row *row, uint64_t total)
{
    return (uint64_t)fmax(ceil((double)row->top_p * (double)total), 1.0);
}

/* Min-p keeps the exponents from this one up. */
FB_INLINE float fb_sample_least_exponent(const fb_sample_row *row)
{
    return row->min_p >= FLT_MIN ? fb_log(fminf(row->min_p, 1.0f)) : -FLT_MAX;
}

/* The noise. SplitMix64's finaliser makes a row's key; two keyed rounds of 32 bits, which vector
 * units are good at, then permute the token ids. */

FB_INLINE uint64_t fb_noise_mix64(uint64_t z)
{
    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

/* MurmurHash3's finaliser, without its first and last steps. */
FB_INLINE uint32_t fb_noise_mix32(uint32_t z)
{
    z *= 0x85EBCA6Bu;
    return (z ^ z >> 13) * 0xC2B2AE35u;
}

FB_INLINE uint32_t fb_noise_fold(uint32_t z)
{
    return z ^ z >> 16;
}

FB_INLINE uint64_t fb_noise_key(const fb_sample_row *row)
{
    uint64_t counter = (uint64_t)(uint32_t)row->sample << 32 | (uint32_t)row->position;

    return fb_noise_mix64(fb_noise_mix64(row->seed + 0x9E3779B97F4A7C15u) +
                          (counter + 1) * 0x9E3779B97F4A7C15u);
}

/* A fold undoes a fold, so the two between the rounds act on the key alone. */
FB_INLINE uint32_t fb_noise_bits(uint64_t key, int32_t token)
{
    uint32_t inner = fb_noise_mix32(fb_noise_fold((uint32_t)token * 0x9E3779B9u + (uint32_t)key));

    return fb_noise_fold(fb_noise_mix32(inner ^ fb_noise_fold((uint32_t)(key >> 32))));
}

/* In [2^-32, 1 - 2^-24]. Small values make large noise, so that is where the precision is: with 24
 * bits, the long tail of a large vocabulary could never win. */
FB_INLINE float fb_noise_uniform(uint32_t bits)
{
    float uniform = fmaf((float)(int32_t)(bits >> 1), 0x1p-31f, 0x1p-32f);

    return uniform < 1.0f ? uniform : 0x1.fffffep-1f;
}

/* The highest-ranked score wins: the exponent plus standard Gumbel noise. */
FB_INLINE float fb_sample_score(float exponent, uint32_t noise_bits)
{
    return exponent - fb_log(-fb_log_complement(fb_noise_uniform(noise_bits)));
}
