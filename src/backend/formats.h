/* The model's number formats, in plain C that host and device code share. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __CUDACC__
#define FB_INLINE static inline __host__ __device__
#else
#define FB_INLINE static inline
#endif

#define FB_E4M3_MAX 448.0f
#define FB_E2M1_MAX 6.0f

FB_INLINE uint32_t fb_float_bits(float value)
{
    uint32_t bits;

    memcpy(&bits, &value, sizeof bits);
    return bits;
}

FB_INLINE float fb_bits_float(uint32_t bits)
{
    float value;

    memcpy(&value, &bits, sizeof value);
    return value;
}

FB_INLINE float fb_bf16_decode(uint16_t code)
{
    return fb_bits_float((uint32_t)code << 16);
}

/* To nearest, ties to even. */
FB_INLINE uint16_t fb_bf16_encode(float value)
{
    uint32_t bits = fb_float_bits(value);

    return (uint16_t)(value != value ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

FB_INLINE float fb_e8m0_decode(uint8_t code)
{
    return fb_bits_float(code ? (uint32_t)code << 23 : 0x00400000);
}

FB_INLINE float fb_e4m3_decode(uint8_t code)
{
    uint32_t magnitude = code & 0x7F;
    float value = magnitude == 0x7F ? NAN
                  : magnitude < 8   ? (float)magnitude * 0x1p-9f
                                    : fb_bits_float((magnitude + (120 << 3)) << 20);

    return code & 0x80 ? -value : value;
}

/* To nearest, ties to even, clamped to the largest value. */
FB_INLINE uint8_t fb_e4m3_encode(float value)
{
    float magnitude = fminf(fabsf(value), FB_E4M3_MAX);
    uint32_t bits = fb_float_bits(magnitude);
    uint32_t code = magnitude < 0x1p-6f ? (uint32_t)rintf(magnitude * 0x1p9f)
                                        : ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20) - (120 << 3);

    return (uint8_t)(code | (fb_float_bits(value) >> 24 & 0x80));
}

FB_INLINE float fb_e2m1_decode(uint32_t code)
{
    float value = (float)(0xC8643210u >> 4 * (code & 7) & 15) * 0.5f;

    return code & 8 ? -value : value;
}

/* To nearest, ties to the even code, clamped to the largest value. */
FB_INLINE uint8_t fb_e2m1_encode(float value)
{
    float m = fabsf(value);
    int code = (m > 0.25f) + (m >= 0.75f) + (m > 1.25f) + (m >= 1.75f) + (m > 2.5f) + (m >= 3.5f) +
               (m > 5.0f);

    return (uint8_t)(code | (fb_float_bits(value) >> 28 & 8));
}

/* The E8M0 code of the smallest power of two that is at least `value`, a positive normal float. */
FB_INLINE uint8_t fb_up2(float value)
{
    return (uint8_t)((fb_float_bits(value) + 0x7FFFFF) >> 23);
}

/* The three quantisers' scales, from a block's largest magnitude: two E8M0 codes, and an E4M3. */

FB_INLINE uint8_t fb_q8_scale(float largest)
{
    return fb_up2(fmaxf(largest, 1e-4f) * (1.0f / FB_E4M3_MAX));
}

FB_INLINE uint8_t fb_q4i_scale(float largest)
{
    return fb_up2(fmaxf(largest, FB_E2M1_MAX * 0x1p-126f) * (1.0f / FB_E2M1_MAX));
}

FB_INLINE uint8_t fb_q4g_scale(float largest)
{
    return fb_e4m3_encode(fmaxf(largest, FB_E2M1_MAX * 0x1p-9f) / FB_E2M1_MAX);
}
