/* Repacks a dense matrix, and looks rows up in one.
 *
 * Hopper has no block-scaled product, but the scales are powers of two. So each row is rewritten
 * under the one scale that its largest value needs, which changes only values that become
 * subnormal.
 */
#include "backend/cuda/matrix.cuh"

#include <array>
#include <cstdio>

#include "backend/cuda/crew.cuh"
#include "backend/cuda/loader.cuh"

namespace fb
{
namespace
{

/* A block whose largest folded value is below this has lost more than 0.2% of its norm. */
constexpr float SMALLEST_FOLDED = 0.25f;

struct Packing {
    fb_matrix matrix;
    fb_weight weights[2];
    int cols;      /* Of one part. */
    bool segments; /* The parts lie side by side in the weight, not one above the other. */
    uint32_t *unfoldable;
};

__device__ float value_at(const fb_weight &w, int row, int col)
{
    size_t at = size_t(row) * w.cols + col;

    if (w.format == FB_WEIGHT_F32)
        return static_cast<const float *>(w.data)[at];
    if (w.format == FB_WEIGHT_BF16)
        return static_cast<const bf16 *>(w.data)[at];
    return unpack_e4m3(static_cast<const uint8_t *>(w.data)[at]).x *
           fb_e8m0_decode(w.scales[row / 32 * (w.cols / 32) + col / 32]);
}

/* One warp a packed row. */
__global__ void pack(Turn turn, const __grid_constant__ Packing p)
{
    const fb_matrix &m = p.matrix;
    int lane = threadIdx.x % 32, packed_row = blockIdx.x * 8 + threadIdx.x / 32;
    int part = packed_row / (m.slabs * SLAB_ROWS);
    Source source(m.pairing, packed_row % (m.slabs * SLAB_ROWS));
    uint8_t *slab = m.blocks + size_t(packed_row / SLAB_ROWS) * m.k_blocks * SLAB_BLOCK_BYTES;
    auto value = [&](int col) {
        if (source.channel >= m.channels || col >= p.cols)
            return 0.0f;
        float v = value_at(p.weights[m.pairing == Pairing::GATED ? source.side : 0],
                           source.channel + (p.segments ? 0 : part * m.channels),
                           col + (p.segments ? part * p.cols : 0));
        return m.pairing == Pairing::HALVES && source.side ? v - bf(v) : v;
    };
    auto word = [&](int block) -> uint32_t & {
        return *reinterpret_cast<uint32_t *>(slab + size_t(block) * SLAB_BLOCK_BYTES +
                                             swizzled(packed_row % SLAB_ROWS, lane / 4) +
                                             lane % 4 * 4);
    };

    turn.wait();
    if (!m.scales) {
        for (int block = 0; block < m.k_blocks; block++)
            word(block) = pack_bf16(value(block * 64 + 2 * lane), value(block * 64 + 2 * lane + 1));
        return;
    }
    float largest = 0;
    for (int col = lane; col < p.cols; col += 32)
        largest = fmaxf(largest, fabsf(value(col)));
    float scale = fb_e8m0_decode(fb_up2(fmaxf(warp_max(largest), 0x1p-100f) / FB_E4M3_MAX));
    m.scales[packed_row] = scale;
    for (int block = 0; block < m.k_blocks; block++) {
        float v[4];

        largest = 0;
        for (int i = 0; i < 4; i++) {
            v[i] = value(block * 128 + 4 * lane + i) * inverse_of_power(scale);
            largest = fmaxf(largest, fabsf(v[i]));
        }
        word(block) = pack_e4m3(v[0], v[1], v[2], v[3]);
        largest = warp_max<8>(largest);
        if (largest > 0 && largest < SMALLEST_FOLDED)
            *p.unfoldable = 1;
    }
}

/* Returns whether the weights fitted the format. */
bool pack_as(Device &d, Packing &p, bool fp8)
{
    fb_matrix &m = p.matrix;
    int rows = m.parts * m.slabs * SLAB_ROWS;
    uint32_t unfoldable = 0;

    m.in_bytes = p.cols * (fp8 ? 1 : 2);
    m.k_blocks = ceil_div(m.in_bytes, BLOCK_BYTES);
    size_t bytes = size_t(rows) * m.k_blocks * BLOCK_BYTES;
    m.blocks = allocate<uint8_t>(d, bytes + rows * sizeof(float));
    m.scales = fp8 ? reinterpret_cast<float *>(m.blocks + bytes) : nullptr;
    launch(d, "load", pack, {rows / 8, 256}, p);
    download(d, &unfoldable, p.unfoldable, 1);
    if (!unfoldable)
        return true;
    check(d, cudaMemsetAsync(p.unfoldable, 0, sizeof *p.unfoldable, d.stream), "loading a matrix");
    cudaFree(m.blocks);
    d.device_memory.pop_back();
    return false;
}

const char *name_by_shape(Device &d, const fb_weight &weight)
{
    std::array<char, 40> name;

    snprintf(name.data(), name.size(), "product %d x %d", weight.rows, weight.cols);
    auto *kept = keep(d, name);
    return kept ? kept->data() : "";
}

__global__ void look_up(Turn turn, fb_matrix table, const int32_t *tokens, fb_tensor out)
{
    int chunks = table.in_bytes / 16;

    turn.release();
    turn.wait();
    int token = tokens[blockIdx.x];
    const uint8_t *slab =
        table.blocks + size_t(token / SLAB_ROWS) * table.k_blocks * SLAB_BLOCK_BYTES;
    for (int chunk = threadIdx.x; chunk < chunks; chunk += blockDim.x) {
        uint4 values = *reinterpret_cast<const uint4 *>(slab + chunk / 8 * SLAB_BLOCK_BYTES +
                                                        swizzled(token % SLAB_ROWS, chunk % 8));

        for (int copy = chunk; copy < out.cols / 8; copy += chunks)
            reinterpret_cast<uint4 *>(row_of<bf16>(out, blockIdx.x))[copy] = values;
    }
}

fb_matrix build(Device &d, const fb_matrix_spec *spec)
{
    Packing p = {{}, {spec->weight, spec->up}, spec->weight.cols, spec->segments > 1, d.zeroed};
    fb_matrix &m = p.matrix;
    bool fp8 = spec->weight.format == FB_WEIGHT_FP8;

    m.parts = std::max({spec->groups, spec->segments, 1});
    m.channels = spec->weight.rows / (p.segments ? 1 : m.parts);
    p.cols /= p.segments ? m.parts : 1;
    m.pairing = spec->up.rows                          ? Pairing::GATED
                : spec->weight.format == FB_WEIGHT_F32 ? Pairing::HALVES
                                                       : Pairing::NONE;
    m.slabs = ceil_div(m.channels, slab_channels(m.pairing));
    m.limit = spec->limit;
    m.bias = spec->bias;
    m.name = name_by_shape(d, spec->weight);
    if (!load(d, p.weights, 2))
        return m;
    if (!pack_as(d, p, fp8)) {
        pack_as(d, p, false);
        m.widened = d.tensor(&d, FB_BF16, fb_matrix::WIDENED_ROWS, p.cols * m.parts, 1);
    }
    return m;
}

} // namespace

const fb_matrix *make_matrix(fb_backend *backend, const fb_matrix_spec *spec)
{
    fb_matrix *matrix = keep(device(backend), fb_matrix{});

    load_later(device(backend), [matrix, spec = *spec](Device &d) { *matrix = build(d, &spec); });
    return matrix;
}

void embed(fb_backend *backend, const fb_embed_op *op)
{
    finish_loading(device(backend));
    if (op->table)
        launch(device(backend), "embed", look_up, {op->rows, 256}, *op->table, op->tokens, op->out);
}

} // namespace fb
