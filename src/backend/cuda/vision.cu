/* The small operations around the vision encoder.
 *
 * Launch  One block a row.
 * Bound   Memory. Together they take under 1% of the encoder's time.
 */
#include "backend/cuda/device.cuh"
#include "backend/elementary.h"

namespace fb
{
namespace
{

constexpr int THREADS = 256;

__global__ void cut_patches(Turn turn, const __grid_constant__ fb_patches_op op)
{
    turn.release();
    turn.wait();
    for (int col = threadIdx.x; col < op.out.cols; col += THREADS)
        row_of<bf16>(op.out, blockIdx.x)[col] = fb_patch_value(&op, blockIdx.x, col);
}

__global__ void gather_rows(Turn turn, const __grid_constant__ fb_gather_op op)
{
    int width = op.ways * op.in.cols;

    turn.release();
    turn.wait();
    bf16 *out = row_of<bf16>(op.out, op.to ? op.to[blockIdx.x] : blockIdx.x);
    for (int col = threadIdx.x; col < width; col += THREADS) {
        int from = op.from[blockIdx.x * op.ways + col % op.ways];
        bf16 value = from < 0 ? bf16(0.0f) : row_of<bf16>(op.in, from)[col / op.ways];

        for (int copy = col; copy < op.out.cols; copy += width)
            out[copy] = value;
    }
}

__global__ void gelu_rows(Turn turn, const __grid_constant__ fb_gelu_op op)
{
    bf16 *values = row_of<bf16>(op.values, blockIdx.x);

    turn.release();
    turn.wait();
    for (int col = threadIdx.x; col < op.values.cols; col += THREADS)
        values[col] = fb_gelu(values[col]);
}

} // namespace

void patches(fb_backend *backend, const fb_patches_op *op)
{
    launch(device(backend), "patches", cut_patches,
           {(op->width / op->side) * (op->height / op->side), THREADS}, *op);
}

void gather(fb_backend *backend, const fb_gather_op *op)
{
    launch(device(backend), "gather", gather_rows, {op->rows, THREADS}, *op);
}

void gelu(fb_backend *backend, const fb_gelu_op *op)
{
    launch(device(backend), "gelu", gelu_rows, {op->rows, THREADS}, *op);
}

} // namespace fb
