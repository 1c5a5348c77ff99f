/* Seeded weights and cache entries, in the formats that real ones have. Each word is a function of
 * its index, so every back end makes the same bytes, in any order. */
#pragma once

#include "backend/formats.h"
#include "backend/tensor.h"

/* SplitMix64's output for this place in the seed's sequence. */
FB_INLINE uint64_t fb_dummy_hash(uint64_t seed, uint64_t index)
{
    uint64_t z = seed * 0xD1342543DE82EF95u + (index + 1) * 0x9E3779B97F4A7C15u;

    z = (z ^ z >> 30) * 0xBF58476D1CE4E5B9u;
    z = (z ^ z >> 27) * 0x94D049BB133111EBu;
    return z ^ z >> 31;
}

/* Bell-shaped, with mean 0 and deviation 1, from 16 random bits. */
FB_INLINE float fb_dummy_bell(uint64_t bits)
{
    return (float)((int)(bits & 63) + (int)(bits >> 6 & 31) * 2 + (int)(bits >> 11 & 31) * 2) *
               (1.0f / 32) -
           93.5f / 32;
}

/* Four E4M3 values with a deviation of 128. */
FB_INLINE uint32_t fb_dummy_e4m3(uint64_t bits)
{
    uint32_t word = 0;

    for (int i = 0; i < 4; i++)
        word |= (uint32_t)fb_e4m3_encode(128 * fb_dummy_bell(bits >> 16 * i)) << 8 * i;
    return word;
}

FB_INLINE size_t fb_weight_bytes(const fb_weight *w)
{
    int bits = w->format == FB_WEIGHT_F32    ? 32
               : w->format == FB_WEIGHT_BF16 ? 16
               : w->format == FB_WEIGHT_FP8  ? 8
                                             : 4;

    return (size_t)w->rows * w->cols * bits / 8;
}

FB_INLINE size_t fb_weight_scale_bytes(const fb_weight *w)
{
    size_t blocks = (size_t)w->rows * (w->cols / 32);

    return w->format == FB_WEIGHT_MXFP4 ? blocks : w->format == FB_WEIGHT_FP8 ? blocks / 32 : 0;
}

/* The index-th four bytes of a dummy's data. The mean applies to F32 and BF16 alone. */
FB_INLINE uint32_t fb_dummy_word(const fb_weight *w, uint64_t index)
{
    uint64_t bits = fb_dummy_hash(w->seed, index);
    float first = fmaf(w->deviation, fb_dummy_bell(bits), w->mean);
    float second = fmaf(w->deviation, fb_dummy_bell(bits >> 16), w->mean);

    if (w->format == FB_WEIGHT_F32)
        return fb_float_bits(fmaf(w->deviation / 64, fb_dummy_bell(bits >> 32), first));
    if (w->format == FB_WEIGHT_BF16)
        return fb_bf16_encode(first) | (uint32_t)fb_bf16_encode(second) << 16;
    return w->format == FB_WEIGHT_FP8 ? fb_dummy_e4m3(bits) : (uint32_t)bits;
}

/* The index-th scale: one of four powers of two, which bring the deviation near the one asked. */
FB_INLINE uint8_t fb_dummy_scale(const fb_weight *w, uint64_t index)
{
    float code_deviation = w->format == FB_WEIGHT_FP8 ? 128.0f : 2.93f;

    return (uint8_t)(fb_up2(w->deviation / (code_deviation * 6.5f)) +
                     (fb_dummy_hash(~w->seed, index) & 3));
}

/* The index-th four bytes of one layer's entries in a page. Their values are of the order of 1. */
FB_INLINE uint32_t fb_dummy_entry_word(fb_entry_kind kind, int32_t entries, uint64_t seed,
                                       int64_t page, int32_t index)
{
    uint64_t bits = fb_dummy_hash(seed, (uint64_t)page << 32 | (uint32_t)index);
    uint32_t word = (uint32_t)bits;

    switch (kind) {
    case FB_ENTRY_WINDOW:
        return index % 132 < 128 ? fb_dummy_e4m3(bits) : 0x77777777 + (word & 0x01010101);
    case FB_ENTRY_GLOBAL:
        return index % 72 < 64 ? word : 0x24242424 + (word & 0x0F0F0F0F);
    case FB_ENTRY_KEY:
        return index < entries * 16 ? word : 0x7D7D7D7D + (word & 0x01010101);
    default:
        return fb_bf16_encode(fb_dummy_bell(bits)) |
               (uint32_t)fb_bf16_encode(fb_dummy_bell(bits >> 16)) << 16;
    }
}
