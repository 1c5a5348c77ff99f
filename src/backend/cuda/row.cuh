/* A block that holds one row in its registers. */
#pragma once

#include "backend/cuda/kernel.cuh"

namespace fb
{

/* Reduces SUMS sums, then MAXIMA maxima, over a block, and gives every thread the results. Lanes
 * combine first, then warps, each by warp_sum's order. A barrier must lie between two calls. */
template <int SUMS, int MAXIMA>
__device__ inline void reduce_block(float (&values)[SUMS + MAXIMA])
{
    __shared__ float of_warp[SUMS + MAXIMA][32];
    int lane = threadIdx.x % 32;

#pragma unroll
    for (int i = 0; i < SUMS + MAXIMA; i++) {
        float value = i < SUMS ? warp_sum(values[i]) : warp_max_magnitude(values[i]);

        if (lane == 0)
            of_warp[i][threadIdx.x / 32] = value;
    }
    __syncthreads();
#pragma unroll
    for (int i = 0; i < SUMS + MAXIMA; i++) {
        float value = lane < blockDim.x / 32 ? of_warp[i][lane] : 0;

        values[i] = i < SUMS ? warp_sum(value) : warp_max_magnitude(value);
    }
}

/* Up to four runs of eight channels a thread. Past the row's end they are zero. */
struct HeldRow {
    static constexpr int RUNS = 4, MAX_COLS = 1024 * 8 * RUNS;

    Eight runs[RUNS];
    int cols;

    static int threads(int cols)
    {
        return ceil_div(cols, 32 * 8 * RUNS) * 32;
    }

    __device__ static int column(int run)
    {
        return 8 * (run * blockDim.x + threadIdx.x);
    }

    /* fetch(run, column) gives eight channels. */
    template <typename Fetch>
    __device__ HeldRow(int width, Fetch fetch) : cols(width)
    {
#pragma unroll
        for (int run = 0; run < RUNS; run++)
            runs[run] = column(run) < cols ? fetch(run, column(run)) : Eight{};
    }

    __device__ static HeldRow load(int width, const bf16 *row)
    {
        return {width, [row](int, int col) { return Eight::load(row + col); }};
    }

    /* Calls visit(column, channels) for the runs inside the row. */
    template <typename Visit>
    __device__ void each(Visit visit)
    {
#pragma unroll
        for (int run = 0; run < RUNS; run++)
            if (column(run) < cols)
                visit(column(run), runs[run]);
    }

    /* The scale of the row as FB_Q8. */
    __device__ float scale()
    {
        float largest[1] = {};

        each([&](int, Eight &x) { largest[0] = fmaxf(largest[0], x.largest()); });
        reduce_block<0, 1>(largest);
        return q8_scale(largest[0]);
    }

    __device__ void store_q8(const fb_tensor &out, int row, float scale)
    {
        each([&](int col, Eight &x) { store_eight_q8(out, row, col, x, scale); });
    }

    __device__ static void store_eight_q8(const fb_tensor &out, int row, int col, const Eight &x,
                                          float scale)
    {
        *reinterpret_cast<uint2 *>(row_of<uint8_t>(out, row) + col) =
            x.to_e4m3(inverse_of_power(scale));
        if (col == 0)
            out.scales[row] = scale;
    }
};

} // namespace fb
