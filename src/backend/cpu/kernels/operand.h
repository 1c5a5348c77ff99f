/* What a product multiplies: a register of STEP consecutive columns, as floats or as pairs of bf16.
 * The loads of quantised weights take the E8M0 code of their block's scale. */
#pragma once

#include "backend/cpu/kernels/vector.h"

#ifndef __AVX512BF16__

#define STEP LANES
#define OPERAND_FORMAT FB_WEIGHT_F32

#define operand_dot vec_fma
#define operand_from_floats vec_load
#define operand_load_bf16 vec_load_bf16

KERNEL vec operand_load_fp8(const uint8_t *from, uint8_t scale)
{
    return vec_load_fp8(from, fb_e8m0_decode(scale));
}

KERNEL vec operand_load_fp4(const uint8_t *from, uint8_t scale)
{
    return vec_load_fp4(from, fb_e8m0_decode(scale));
}

#else

#define STEP 32
#define OPERAND_FORMAT FB_WEIGHT_BF16

#define operand_load_bf16 vec_load

KERNEL vec operand_dot(vec a, vec b, vec sums)
{
    return _mm512_dpbf16_ps(sums, (__m512bh)a, (__m512bh)b);
}

KERNEL vec operand_from_floats(const void *from)
{
    return (vec)_mm512_cvtne2ps_pbh(vec_load((const float *)from + LANES), vec_load(from));
}

/* Scaling is an addition to the exponent. Scales under 2^-117, which would leave bf16's normal
 * range, count as that. */
KERNEL vec operand_load_fp8(const uint8_t *from, uint8_t scale)
{
    __m512i offset = _mm512_set1_epi16((short)(((scale < 10 ? 10 : scale) - 7) * 128));
    __m512i subnormals = _mm512_maskz_add_epi16(
        0xFE, _mm512_castsi128_si512(_mm_setr_epi16(0, -256, -128, -64, 0, 32, 64, 96)), offset);
    __m512i codes = _mm512_cvtepi8_epi16(_mm256_loadu_si256((const void *)from));
    __m512i normal =
        _mm512_add_epi16(_mm512_slli_epi16(codes, 4) & _mm512_set1_epi16(0x7F0), offset);
    __m512i magnitude = _mm512_mask_permutexvar_epi16(
        normal, _mm512_testn_epi16_mask(codes, _mm512_set1_epi16(0x78)), codes, subnormals);

    return (vec)_mm512_ternarylogic_epi32(magnitude, codes, _mm512_set1_epi16(INT16_MIN), 0xF8);
}

/* For each scale, the 16 E2M1 values in bf16. They stand twice, so that a lookup may ignore the
 * fifth bit of its index. */
#define SCALED(e, bits, sign) ((e) < 2 ? (sign) : (uint16_t)((e)*128 + (bits)) | (sign))
#define SIGNED(e, s)                                                                               \
    s, SCALED(e, -128, s), SCALED(e, 0, s), SCALED(e, 64, s), SCALED(e, 128, s),                   \
        SCALED(e, 192, s), SCALED(e, 256, s), SCALED(e, 320, s)
#define TABLES_1(e) SIGNED(e, 0), SIGNED(e, 0x8000), SIGNED(e, 0), SIGNED(e, 0x8000)
#define TABLES_4(e) TABLES_1(e), TABLES_1((e) + 1), TABLES_1((e) + 2), TABLES_1((e) + 3)
#define TABLES_16(e) TABLES_4(e), TABLES_4((e) + 4), TABLES_4((e) + 8), TABLES_4((e) + 12)
#define TABLES_64(e) TABLES_16(e), TABLES_16((e) + 16), TABLES_16((e) + 32), TABLES_16((e) + 48)

static const _Alignas(64) uint16_t fp4_tables[256 * 32] = {TABLES_64(0), TABLES_64(64),
                                                           TABLES_64(128), TABLES_64(192)};

KERNEL vec operand_load_fp4(const uint8_t *from, uint8_t scale)
{
    /* Word i takes byte i / 2, and an odd word its high nibble. */
    __m512i places =
        _mm512_mullo_epi32(_mm512_setr_epi32(0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15),
                           _mm512_set1_epi32(0x01010101));
    __m512i bytes =
        _mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const void *)from)), places);

    return (vec)_mm512_permutexvar_epi16(_mm512_srlv_epi16(bytes, _mm512_set1_epi32(4 << 16)),
                                         _mm512_load_si512(fp4_tables + 32 * (size_t)scale));
}

#endif
