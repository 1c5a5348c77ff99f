/* Reading weights and tokens as operands, for every multiplier. */
#pragma once

#include "backend/cpu/kernels/operand.h"
#include "base/numbers.h"

#define ITEM_BYTES ((int32_t)sizeof(vec) / STEP)

KERNEL int64_t column_bytes(fb_weight_format format, int64_t cols)
{
    return format == FB_WEIGHT_F32    ? cols * 4
           : format == FB_WEIGHT_BF16 ? cols * 2
           : format == FB_WEIGHT_FP8  ? cols
                                      : cols / 2;
}

KERNEL const uint8_t *row_scales(fb_weight_format format, const fb_cpu_panel *panel, int64_t row)
{
    return format == FB_WEIGHT_MXFP4 ? panel->scales + row * panel->scale_stride : panel->scales;
}

/* The step-th operand in a row's block. */
KERNEL vec load_weights(fb_weight_format format, const uint8_t *row, const uint8_t *scales,
                        int64_t block, int step)
{
    const uint8_t *from =
        row + block * column_bytes(format, FB_CPU_BLOCK) + column_bytes(format, step * STEP);

    return format == FB_WEIGHT_F32    ? operand_from_floats(from)
           : format == FB_WEIGHT_BF16 ? operand_load_bf16(from)
           : format == FB_WEIGHT_FP8  ? operand_load_fp8(from, scales[block])
                                      : operand_load_fp4(from, scales[block]);
}

/* The same for an F32 or BF16 row of `cols` columns, which may end inside the block. */
KERNEL vec load_padded(fb_weight_format format, const void *row, int32_t cols, int64_t block,
                       int step)
{
    uint8_t padded[FB_CPU_BLOCK * sizeof(float)];
    int64_t first = block * FB_CPU_BLOCK;

    if (first + FB_CPU_BLOCK <= cols)
        return load_weights(format, row, NULL, block, step);
    memset(padded, 0, sizeof padded);
    memcpy(padded, (const uint8_t *)row + column_bytes(format, first),
           column_bytes(format, cols - first));
    return load_weights(format, padded, NULL, 0, step);
}
