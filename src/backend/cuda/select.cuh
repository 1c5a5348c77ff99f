/* What the indexer's two kernels share. A row's scores pass between them as ranks: the bits of a
 * bf16, changed so that a larger score is a larger integer. */
#pragma once

#include "backend/cuda/device.cuh"
#include "backend/cuda/entries.cuh"

namespace fb::indexer
{

/* The entries that one row chooses among. */
struct Candidates {
    int visible; /* All that it sees. */
    bool pooled; /* Whether a pool leaves some of them out. */
    int count;   /* How many are scored: the visible ones, or the pool's blocks. */
    bool ranked; /* Whether any list leaves something out, so that scores matter. */

    __host__ __device__ Candidates(const fb_select_op &op, int position)
        : visible(over_ratio(position + 1, op.ratio))
    {
        int room = op.pool.cols * FB_POOL_BLOCK;

        pooled = op.pool_mode == FB_POOL_USE && visible > room;
        count = pooled ? room : visible;
        ranked = count > op.selection.cols || (op.pool_mode == FB_POOL_BUILD && visible > room);
    }
};

/* Some consecutive rows, whose ranks are in the workspace together. */
struct Ranks {
    int first_row, rows;
    int padded; /* The most candidates of any row, rounded up to a multiple of PADDING. */
    uint16_t *data;

    static constexpr int PADDING = 128;

    /* A row has its candidates' ranks, then room for each block's best. */
    __host__ __device__ static size_t stride(int padded)
    {
        return padded + padded / FB_POOL_BLOCK;
    }

    __device__ uint16_t *of(int row) const
    {
        return data + row * stride(padded);
    }
};

/* A team is a few consecutive rows of one sequence, which are scored against the same keys. Team i
 * has the rows and the thread blocks from starts[i] up to starts[i + 1]. */
struct Teams {
    static constexpr int MOST = 896, MOST_ROWS = 8;

    int count;
    struct {
        uint16_t row, block;
    } starts[MOST + 1];
};

/* Scores as many of the rows from `first_row` on as fit the workspace. */
Ranks score_rows(Device &, const fb_select_op &, int first_row);

} // namespace fb::indexer
