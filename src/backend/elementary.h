/* exp and log in fused multiply-adds, with no branch and no table. Compilers vectorise them, and
 * they give the same bits on every CPU and GPU, whatever the C library. Both err by under 2 ulp. */
#pragma once

#include "backend/formats.h"

/* Zero below -87, and no more than exp(88). NaN stays NaN. */
FB_INLINE float fb_exp(float x)
{
    const float round = 0x1.8p23f; /* Adding this leaves the nearest integer in the low bits. */
    float clamped = x > 88.0f ? 88.0f : x;
    float shifted = fmaf(clamped, 1.44269504f, round), n = shifted - round;
    float r = fmaf(n, 2.12194440e-4f, fmaf(n, -0.693359375f, clamped));
    float series = fmaf(r, 1.0f / 5040, 1.0f / 720);

    series = fmaf(r, fmaf(r, fmaf(r, series, 1.0f / 120), 1.0f / 24), 1.0f / 6);
    series = fmaf(r, fmaf(r, fmaf(r, series, 0.5f), 1.0f), 1.0f);
    series *= fb_bits_float((fb_float_bits(shifted) + 127) << 23);
    return x < -87.0f ? 0.0f : series;
}

/* log((1 + f) * 2^exponent), for 1 + f between sqrt(1/2) and sqrt(2). */
FB_INLINE float fb_log_parts(float f, float exponent)
{
    float p =
        fmaf(f, fmaf(f, -0.0765141025f, 0.128917083f), -0.132232159f); /* A least-squares fit. */

    p = fmaf(f, fmaf(f, fmaf(f, p, 0.141829833f), -0.166119397f), 0.200019792f);
    p = fmaf(f, fmaf(f, fmaf(f, p, -0.250014395f), 0.333333254f), -0.499999911f);
    return fmaf(exponent, 0.693147181f, fmaf(f * f, p, f));
}

/* For a positive normal x. */
FB_INLINE float fb_log(float x)
{
    uint32_t bits = fb_float_bits(x), exponent = (bits - 0x3F3504F3) & 0xFF800000;

    return fb_log_parts(fb_bits_float(bits - exponent) - 1.0f, (float)((int32_t)exponent >> 23));
}

/* log(1 - x) for x in [0, 1), as accurate near 0 as elsewhere. */
FB_INLINE float fb_log_complement(float x)
{
    uint32_t bits = fb_float_bits(1.0f - x), exponent = (bits - 0x3F3504F3) & 0xFF800000;
    float scale = fb_bits_float(0x3F800000 - exponent);

    return fb_log_parts(fmaf(-x, scale, scale - 1.0f), (float)((int32_t)exponent >> 23));
}

FB_INLINE float fb_sigmoid(float x)
{
    return 1.0f / (1.0f + fb_exp(-x));
}

/* x times the normal distribution at x. Its erfc is formula 7.1.26 of Abramowitz and Stegun, which
 * errs by under 1.5e-7. */
FB_INLINE float fb_gelu(float x)
{
    float z = fabsf(x) * 0.707106781f, t = 1.0f / fmaf(z, 0.3275911f, 1.0f);
    float p = fmaf(t, fmaf(t, 1.061405429f, -1.453152027f), 1.421413741f);
    float tail = 0.5f * t * fmaf(t, fmaf(t, p, -0.284496736f), 0.254829592f) * fb_exp(-z * z);

    return x * (x < 0 ? tail : 1.0f - tail);
}
