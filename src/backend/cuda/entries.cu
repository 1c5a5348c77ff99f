/* Making cache entries: the operations latents, compress and index_keys.
 *
 * Shapes  See ops.h. Entries are stored packed, as fb_entry_kind describes.
 * Launch  One warp for each vector, or for each piece of it in latents, which every layer waits
 *         for. Lane l holds the vector's 8-channel chunks l, l + 32, ...
 * Order   A lane adds its squares by ascending channel, and lanes combine at XOR distances from the
 *         widest down; warps add in order. Only the vector's length decides this order.
 * Bound   Memory; for a few rows, the latency of one load, since all else is read before the wait.
 */
#include "backend/cuda/device.cuh"
#include "backend/cuda/entries.cuh"
#include "backend/cuda/row.cuh"

namespace fb
{
namespace
{

constexpr int WARPS = 4;
constexpr int PIECE = 32 * 8; /* The channels that a warp moves in one access. */
constexpr int HEAD_PIECES = FB_HEAD_DIM / PIECE, QUERY_PIECES = 8;

Grid warp_grid(int warps)
{
    return {ceil_div(warps, WARPS), WARPS * 32};
}

__device__ int warp_in_grid()
{
    return blockIdx.x * WARPS + threadIdx.x / 32;
}

/* The first of this lane's channels in a piece. */
__device__ int channel(int piece)
{
    return piece * PIECE + threadIdx.x % 32 * 8;
}

/* The channels from `at` on, of a vector of `cols`. The whole warp calls it. */
__device__ Eight rotated(const Eight &x, const Rope &rope, int at, int cols)
{
    return Eight::from_bf16(rope.apply(x.to_bf16(), (at - (cols - FB_ROPE_DIM)) / 8));
}

/* A vector spread over a warp, with zeros past its end. */
template <int PIECES>
struct Vector {
    Eight pieces[PIECES];

    template <typename T>
    __device__ Vector(const T *from, int cols)
    {
#pragma unroll
        for (int i = 0; i < PIECES; i++)
            pieces[i] = channel(i) < cols ? Eight::load(from + channel(i)) : Eight{};
    }

    __device__ void normalise(const Vector &weight, int cols, float eps)
    {
        float squares = 0;

#pragma unroll
        for (const Eight &piece : pieces)
            squares = piece.add_squares(squares);
        float by = inverse_rms(warp_sum(squares), cols, eps);
#pragma unroll
        for (int i = 0; i < PIECES; i++) {
#pragma unroll
            for (int j = 0; j < 8; j++)
                pieces[i].v[j] = weight.pieces[i].v[j] * (pieces[i].v[j] * by);
            pieces[i] = pieces[i].rounded();
        }
    }

    __device__ void rotate(const Rope &rope, int cols)
    {
        pieces[PIECES - 1] = rotated(pieces[PIECES - 1], rope, channel(PIECES - 1), cols);
    }
};

using Head = Vector<HEAD_PIECES>;

__device__ uint32_t to_e2m1(const Eight &x, float scale)
{
    uint32_t word = 0;

#pragma unroll
    for (int i = 0; i < 8; i++)
        word |= uint32_t(fb_e2m1_encode(x.v[i] / scale)) << 4 * i;
    return word;
}

/* A block for each row, in which a warp has one piece: first the entry's, then the query's. */
__global__ void __launch_bounds__((HEAD_PIECES + QUERY_PIECES) * 32)
    make_latents(Turn turn, const __grid_constant__ fb_latents_op op)
{
    __shared__ float2 of_piece[HEAD_PIECES + QUERY_PIECES]; /* Its squares, and its largest. */
    int index = blockIdx.x, warp = threadIdx.x / 32, pieces = blockDim.x / 32;
    bool window = warp < HEAD_PIECES;
    int at = channel(window ? warp : warp - HEAD_PIECES), cols = window ? FB_HEAD_DIM : op.q.cols;
    bool inside = window || (index < op.q_rows && at < cols);
    fb_row row = op.rows.device[index];
    Eight weight = inside ? Eight::load((window ? op.kv_norm : op.q_norm) + at) : Eight{};
    uint8_t *entry = nullptr;
    Rope rope;

    turn.release();
    if (window)
        entry = window_entry(op.window, page_of(op.rows, row.windows, row.position), row.position);
    if (warp == HEAD_PIECES - 1)
        rope = Rope(row.position, op.frequencies);
    turn.wait();

    Eight x = inside ? Eight::load(row_of<bf16>(window ? op.kv : op.q, index) + at) : Eight{};
    float2 all = {warp_sum(x.add_squares(0)), warp_max_magnitude((x * weight).largest())};
    of_piece[warp] = all;
    __syncthreads();
    all = {};
    for (int i = window ? 0 : HEAD_PIECES; i < (window ? HEAD_PIECES : pieces); i++)
        all = {all.x + of_piece[i].x, fmaxf(all.y, of_piece[i].y)};
    float by = inverse_rms(all.x, cols, op.eps);
    x = (x * weight * by).rounded();

    if (warp == HEAD_PIECES - 1)
        x = rotated(x, rope, at, FB_HEAD_DIM);
    if (window) {
        uint8_t scale = fb_q8_scale(warp_max<4>(x.largest()));

        *reinterpret_cast<uint2 *>(entry + at) = x.to_e4m3(inverse_of_power(fb_e8m0_decode(scale)));
        entry[FB_HEAD_DIM + at / 32] = scale;
    } else if (inside) {
        HeldRow::store_eight_q8(op.q_out, index, at, x, q8_scale(bf(all.y * by)));
    }
}

__device__ bool makes_entry(const fb_row &row, int ratio)
{
    return !row.cached && (row.position + 1) % ratio == 0;
}

/* The values, then the gates, of the even position in this row's pair. */
__device__ float *carry_of(const fb_compress_op &op, const fb_row &row)
{
    uint8_t *page =
        op.carry.base + page_of(op.rows, row.windows, row.position) * op.carry.page_bytes;

    return reinterpret_cast<float *>(page) + row.position / 2 % FB_CARRY_SLOTS * 2 * FB_HEAD_DIM;
}

/* Pools the pair's earlier position into x, by a softmax of the two gates in each channel. */
__device__ void pool_pair(Head &x, const Head &gates, const Head &earlier, const Head &its_gates)
{
#pragma unroll
    for (int i = 0; i < HEAD_PIECES; i++)
#pragma unroll
        for (int j = 0; j < 8; j++) {
            float first = its_gates.pieces[i].v[j], second = gates.pieces[i].v[j];
            float top = fmaxf(first, second), a = expf(first - top), b = expf(second - top);
            float by = __frcp_rn(a + b);

            x.pieces[i].v[j] = a * by * earlier.pieces[i].v[j] + b * by * x.pieces[i].v[j];
        }
}

__global__ void __launch_bounds__(WARPS * 32) make_global_entries(Turn turn, fb_compress_op op)
{
    int index = warp_in_grid();

    turn.release();
    if (index >= op.rows.count)
        return;
    fb_row row = op.rows.device[index];
    bf16 *latent = row_of<bf16>(op.latent, index);

    if (!makes_entry(row, op.ratio)) {
        turn.wait();
        for (int i = 0; i < HEAD_PIECES; i++)
            Eight{}.store(latent + channel(i));
        return;
    }
    uint8_t *entry = global_entry(op.entries, page_of(op.rows, row.pages, row.position),
                                  place_of(row.position, op.ratio));
    const float *carry = op.ratio == 2 && row.previous < 0 ? carry_of(op, row) : nullptr;
    Rope rope(row.position + 1 - op.ratio, op.frequencies);
    Head weight(op.norm, FB_HEAD_DIM);

    turn.wait();
    Head x(row_of<float>(op.values, index), FB_HEAD_DIM);
    if (op.ratio == 2)
        pool_pair(
            x, {row_of<float>(op.gates, index), FB_HEAD_DIM},
            {carry ? carry : row_of<float>(op.values, row.previous), FB_HEAD_DIM},
            {carry ? carry + FB_HEAD_DIM : row_of<float>(op.gates, row.previous), FB_HEAD_DIM});
#pragma unroll
    for (Eight &piece : x.pieces)
        piece = piece.rounded();
    x.normalise(weight, FB_HEAD_DIM, op.eps);
#pragma unroll
    for (int i = 0; i < HEAD_PIECES; i++)
        x.pieces[i].store(latent + channel(i));
    x.rotate(rope, FB_HEAD_DIM);
#pragma unroll
    for (int i = 0; i < HEAD_PIECES; i++) {
        uint8_t scale = fb_q4g_scale(warp_max<2>(x.pieces[i].largest()));

        *reinterpret_cast<uint32_t *>(entry + channel(i) / 2) =
            to_e2m1(x.pieces[i], fb_e4m3_decode(scale));
        entry[FB_HEAD_DIM / 2 + channel(i) / 16] = scale;
    }
}

/* A kernel of its own, because a step's first row may read the slot that its last one fills. */
__global__ void __launch_bounds__(WARPS * 32) keep_carries(Turn turn, fb_compress_op op)
{
    int index = warp_in_grid();

    turn.release();
    if (index >= op.rows.count)
        return;
    fb_row row = op.rows.device[index];
    bool keeps = row.last && row.position % 2 == 0;
    auto *carry = reinterpret_cast<float4 *>(keeps ? carry_of(op, row) : nullptr);

    turn.wait();
    if (!keeps)
        return;
    auto *values = reinterpret_cast<const float4 *>(row_of<float>(op.values, index));
    auto *gates = reinterpret_cast<const float4 *>(row_of<float>(op.gates, index));
    float4 kept[2][FB_HEAD_DIM / 128];
    int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < FB_HEAD_DIM / 128; i++)
        kept[0][i] = values[32 * i + lane], kept[1][i] = gates[32 * i + lane];
#pragma unroll
    for (int i = 0; i < FB_HEAD_DIM / 128; i++)
        carry[32 * i + lane] = kept[0][i], carry[FB_HEAD_DIM / 4 + 32 * i + lane] = kept[1][i];
}

__global__ void __launch_bounds__(WARPS * 32) make_index_keys(Turn turn, fb_index_keys_op op)
{
    int index = warp_in_grid();

    turn.release();
    if (index >= op.rows.count)
        return;
    fb_row row = op.rows.device[index];

    if (!makes_entry(row, op.ratio))
        return turn.wait();
    IndexKey key(op.cache, op.ratio, page_of(op.rows, row.pages, row.position),
                 place_of(row.position, op.ratio));
    Rope rope(row.position + 1 - op.ratio, op.frequencies);
    Vector<1> weight(op.norm, FB_INDEX_DIM);

    turn.wait();
    Vector<1> x(row_of<bf16>(op.keys, index), FB_INDEX_DIM);
    x.normalise(weight, FB_INDEX_DIM, op.eps);
    x.rotate(rope, FB_INDEX_DIM);
    uint8_t scale = fb_q4i_scale(warp_max<4>(x.pieces[0].largest()));
    if (channel(0) < FB_INDEX_DIM) {
        *reinterpret_cast<uint32_t *>(key.codes + channel(0) / 2) =
            to_e2m1(x.pieces[0], fb_e8m0_decode(scale));
        key.scales[channel(0) / 32] = scale;
    }
}

} // namespace

void latents(fb_backend *backend, const fb_latents_op *op)
{
    Device &d = device(backend);

    if (op->q_rows && op->q.cols > QUERY_PIECES * PIECE)
        return fail(d, FB_INVALID, "q_lora_rank is %d, and the CUDA back end takes at most %d",
                    op->q.cols, QUERY_PIECES * PIECE);
    int pieces = HEAD_PIECES + (op->q_rows ? ceil_div(op->q.cols, PIECE) : 0);

    launch(d, "latents", make_latents, {op->rows.count, 32 * pieces}, *op);
}

void compress(fb_backend *backend, const fb_compress_op *op)
{
    Device &d = device(backend);

    assert(op->ratio == 1 || op->ratio == 2);
    launch(d, "compress", make_global_entries, warp_grid(op->rows.count), *op);
    if (op->ratio == 2)
        launch(d, "compress: carry", keep_carries, warp_grid(op->rows.count), *op);
}

void index_keys(fb_backend *backend, const fb_index_keys_op *op)
{
    launch(device(backend), "index keys", make_index_keys, warp_grid(op->rows.count), *op);
}

} // namespace fb
