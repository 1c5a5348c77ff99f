/* Engram: decoding the gathered table rows, and the gate.
 *
 * Launch  One block a row; the gate has one for each of a row's streams.
 * Order   A thread sums its channels in order, then reduce_block.
 * Bound   Memory.
 */
#include "backend/cuda/device.cuh"
#include "backend/cuda/row.cuh"

namespace fb
{
namespace
{

__global__ void __launch_bounds__(1024)
    unpack_rows(Turn turn, const __grid_constant__ fb_unpack_op op)
{
    size_t first = size_t(blockIdx.x) * op.out.cols;

    turn.release();
    HeldRow held(op.out.cols, [&](int, int col) {
        return Eight::from_e4m3(*reinterpret_cast<const uint2 *>(op.values + first + col)) *
               fb_e8m0_decode(op.scales[(first + col) / 32]);
    });
    float scale = held.scale();
    turn.wait();
    held.store_q8(op.out, blockIdx.x, scale);
}

__global__ void __launch_bounds__(1024) gate(Turn turn, const __grid_constant__ fb_engram_op op)
{
    int dim = op.streams.cols / FB_STREAMS, row = blockIdx.x / FB_STREAMS;
    int first = blockIdx.x % FB_STREAMS * dim;
    bf16 *stream = row_of<bf16>(op.streams, row) + first;
    const bf16 *keys_value = row_of<bf16>(op.keys_value, row);
    float sums[3] = {}; /* The stream's squares, the key's, and their weighted product. */

    turn.release();
    turn.wait();
    auto held = HeldRow::load(dim, stream);
    held.each([&](int col, Eight &x) {
        Eight key = Eight::load(keys_value + first + col);
        Eight query =
            x * Eight::load(op.q_weight + first + col) * Eight::load(op.k_weight + first + col);

        sums[0] = x.add_squares(sums[0]);
        sums[1] = key.add_squares(sums[1]);
#pragma unroll
        for (int i = 0; i < 8; i++)
            sums[2] = fmaf(query.v[i], key.v[i], sums[2]);
    });
    reduce_block<3, 0>(sums);

    float agreement = sums[2] * inverse_rms(sums[0], dim, op.eps) *
                      inverse_rms(sums[1], dim, op.eps) * rsqrtf(dim);
    float open = sigmoid(copysignf(sqrtf(fmaxf(fabsf(agreement), 1e-6f)), agreement));
    held.each([&](int col, Eight &x) {
        x.plus(open, Eight::load(keys_value + FB_STREAMS * dim + col)).store(stream + col);
    });
}

} // namespace

void unpack(fb_backend *backend, const fb_unpack_op *op)
{
    launch(device(backend), "engram rows", unpack_rows, {op->rows, HeldRow::threads(op->out.cols)},
           *op);
}

void engram(fb_backend *backend, const fb_engram_op *op)
{
    launch(device(backend), "engram gate", gate,
           {op->rows * FB_STREAMS, HeldRow::threads(op->streams.cols / FB_STREAMS)}, *op);
}

} // namespace fb
