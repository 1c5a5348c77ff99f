/* What the two halves of dense attention share. */
#pragma once

#include "backend/cuda/device.cuh"

namespace fb
{

/* One head's keys (half 0) or values (half 1), in the page of a row's sequence that has this index.
 */
__device__ inline bf16 *dense_page(const fb_dense_attend_op &op, const fb_row &row, int index,
                                   int half, int kv_head)
{
    uint8_t *page = op.cache.base + op.rows.tables[row.pages + index] * op.cache.page_bytes;

    return reinterpret_cast<bf16 *>(page) +
           (half * op.k.cols + kv_head * op.head_dim) * FB_PAGE_TOKENS;
}

/* Normalises and turns the queries in place, and stores the keys and values. */
void dense_store(Device &, const fb_dense_attend_op &);

} // namespace fb
