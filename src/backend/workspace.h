/* The scratch memory that operations may take, on any back end. Given less than it could use, an
 * operation works through its rows in turns. */
#pragma once

#include "backend/tensor.h"

/* The tokens in FP8, the hidden rows in bf16 and FP8, and their bookkeeping. Each expert's rows are
 * padded to a multiple of 8. */
static inline size_t fb_moe_workspace(int32_t rows, int32_t top, int32_t experts, int32_t dim,
                                      int32_t hidden)
{
    size_t slots = (size_t)rows * (top + 1) + 8 * (size_t)experts + 256;

    return slots * (dim + 3 * (size_t)hidden + 64) + ((size_t)1 << 20);
}

/* Each row's queries, and up to 1 GiB of bf16 scores. */
static inline size_t fb_select_workspace(int32_t rows, int32_t heads, int32_t max_entries)
{
    size_t scores = (size_t)rows * ((size_t)max_entries + 512) * 2, most = (size_t)1 << 30;

    return (scores < most ? scores : most) + (size_t)rows * heads * 2 * FB_INDEX_DIM +
           ((size_t)16 << 20);
}

/* What is enough for every other operation. */
#define FB_BASE_WORKSPACE ((size_t)128 << 20)
