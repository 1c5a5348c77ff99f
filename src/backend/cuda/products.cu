/* Dense products in FP8 and bf16, several in one launch.
 *
 * Shapes  A tile is one or two slabs of weights by N tokens, over all of K.
 * Launch  Persistent blocks take the tiles of all the products in turn. A warpgroup has a slab, and
 *         one more warp fills the ring.
 * Order   Each sum runs through K in ascending steps of 32 bytes in one accumulator, and is then
 *         multiplied by two powers of two. The tile's shape does not enter into it.
 * Bound   Memory up to about 200 rows, then the tensor cores.
 */
#include "backend/cuda/products.cuh"

#include "backend/cuda/epilogue.cuh"
#include "backend/cuda/ring.cuh"
#include "backend/cuda/tuning.cuh"

namespace fb
{
namespace
{

/* Tiles go through the weights with this many token tiles at a time, which then stay in L2. */
constexpr int BAND = 8;

struct Problem {
    CUtensorMap in;
    fb_matrix matrix;
    const float *in_scales;
    void *out;
    int out_stride, rows;
    int in_groups;
    bool out_f32;
    int token_tiles, part_tiles; /* Across the rows, and down one part's slabs. */
    int first_tile;
};

struct Launch {
    Problem list[FB_MAX_PRODUCTS];
    int count, tiles;
    int slabs, stages; /* Of a tile, and of the ring. */
    int ahead;
};

struct Tile {
    const Problem *problem;
    int part, slab, first_token;

    __device__ Tile(const Launch &launch, int index, int width)
    {
        int which = 0;

        while (which + 1 < launch.count && index >= launch.list[which + 1].first_tile)
            which++;
        problem = &launch.list[which];
        index -= problem->first_tile;
        first_token = 0;
        if (problem->token_tiles > 1) {
            int band_tiles = BAND * problem->matrix.parts * problem->part_tiles;
            int band = index / band_tiles, within = index % band_tiles;
            int band_width = min(BAND, problem->token_tiles - band * BAND);

            first_token = (band * BAND + within % band_width) * width;
            index = within / band_width;
        }
        part = index / problem->part_tiles;
        slab = index % problem->part_tiles * launch.slabs;
    }
};

template <int N>
struct Cursor {
    const Launch &launch;
    uint32_t ring;
    int index, block, k_blocks, slabs, column, first_token;
    const CUtensorMap *in;
    const uint8_t *weights;
    Keep keep;

    __device__ Cursor(const Launch &all, uint32_t ring_address)
        : launch(all), ring(ring_address), index(blockIdx.x)
    {
        enter();
    }

    __device__ void enter()
    {
        if (done())
            return;
        Tile tile(launch, index, N);
        const fb_matrix &m = tile.problem->matrix;

        block = 0;
        k_blocks = m.k_blocks;
        slabs = min(launch.slabs, m.slabs - tile.slab);
        column = tile.part * m.in_bytes;
        first_token = tile.first_token;
        in = &tile.problem->in;
        weights = m.blocks + size_t(tile.part * m.slabs + tile.slab) * k_blocks * SLAB_BLOCK_BYTES;
        keep = tile.problem->token_tiles == 1 ? Keep::BRIEFLY : Keep::NORMALLY;
    }

    __device__ bool done() const
    {
        return index >= launch.tiles;
    }

    __device__ void next()
    {
        if (++block == k_blocks) {
            index += gridDim.x;
            enter();
        }
    }

    __device__ uint32_t bytes() const
    {
        return slabs * SLAB_BLOCK_BYTES + N * BLOCK_BYTES;
    }

    __device__ uint32_t at(int stage) const
    {
        return ring + stage * (launch.slabs * SLAB_BLOCK_BYTES + N * BLOCK_BYTES);
    }

    __device__ const uint8_t *slab_block(int slab) const
    {
        return weights + (slab * k_blocks + block) * SLAB_BLOCK_BYTES;
    }

    __device__ void fetch_weights(int stage, Barrier &full) const
    {
        uint32_t to = at(stage) + N * BLOCK_BYTES;

        copy_bulk(to, slab_block(0), SLAB_BLOCK_BYTES, full, keep);
        if (slabs > 1)
            copy_bulk(to + SLAB_BLOCK_BYTES, slab_block(1), SLAB_BLOCK_BYTES, full, keep);
    }

    __device__ void prefetch_weights() const
    {
        prefetch_to_l2(slab_block(0), SLAB_BLOCK_BYTES);
        if (slabs > 1)
            prefetch_to_l2(slab_block(1), SLAB_BLOCK_BYTES);
    }

    __device__ void fetch_rows(int stage, Barrier &full) const
    {
        copy_box(at(stage), *in, column + block * BLOCK_BYTES, first_token, full);
    }
};

/* One block's products stay in flight while the next block's are issued. */
template <int N, typename Type>
__device__ inline void accumulate(float (&d)[N / 2], Ring &ring, uint32_t ring_address,
                                  int stage_bytes, int slab_offset, int k_blocks)
{
    int previous = 0;

    pin(d);
    for (int block = 0; block < k_blocks; block++, ring.advance()) {
        uint32_t stage = ring_address + ring.stage * stage_bytes;
        uint64_t tokens = tile_descriptor(stage), weights = tile_descriptor(stage + slab_offset);

        ring.wait_until_full();
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < 4; step++)
            Wgmma<N>::template run<Type>(d, weights + 2 * step, tokens + 2 * step, true);
        wgmma_commit();
        wgmma_wait<1>();
        if (block)
            ring.free(previous);
        previous = ring.stage;
    }
    wgmma_wait<0>();
    ring.free(previous);
    pin(d);
}

template <int N>
__device__ inline void drain(Turn turn, const Launch &launch, Ring ring, uint32_t ring_address,
                             Turntable table, int group)
{
    int stage_bytes = launch.slabs * SLAB_BLOCK_BYTES + N * BLOCK_BYTES;
    int slab_offset = N * BLOCK_BYTES + group * SLAB_BLOCK_BYTES;
    Tile tile(launch, blockIdx.x, N);

    turn.wait();
    turn.release();
    for (int index = blockIdx.x;;) {
        const Problem &p = *tile.problem;
        const fb_matrix &m = p.matrix;
        int slab = tile.slab + group, count = min(N, p.rows - tile.first_token);

        if (slab >= m.slabs) {
            for (int block = 0; block < m.k_blocks; block++, ring.advance()) {
                ring.wait_until_full();
                ring.free(ring.stage);
            }
        } else {
            int first_channel = slab * slab_channels(m.pairing);
            int channels = m.channels - first_channel;
            int64_t out_at =
                int64_t(tile.first_token) * p.out_stride + tile.part * m.channels + first_channel;
            float d[N / 2] = {}, scale[2] = {1, 1}, bias[2] = {0, 0};
            PerToken<N> in_scale(count, [&](int token) {
                int at = (tile.first_token + token) * p.in_groups + tile.part % p.in_groups;

                return m.scales ? p.in_scales[at] : 1.0f;
            });

#pragma unroll
            for (int h = 0; h < 2; h++) {
                if (m.scales)
                    scale[h] = m.scales[(tile.part * m.slabs + slab) * SLAB_ROWS + slab_row(h)];
                if (m.bias && slab_row(h) < channels)
                    bias[h] = m.bias[tile.part * m.channels + first_channel + slab_row(h)];
            }
            if (m.scales)
                accumulate<N, E4m3>(d, ring, ring_address, stage_bytes, slab_offset, m.k_blocks);
            else
                accumulate<N, Bf16<>>(d, ring, ring_address, stage_bytes, slab_offset, m.k_blocks);

            auto sums = [&](int j, int i) {
                float by = in_scale.of_column(j, i);

                return float2{fmaf(d[4 * j + i] * by, scale[0], bias[0]),
                              fmaf(d[4 * j + 2 + i] * by, scale[1], bias[1])};
            };
            bf16 *out = static_cast<bf16 *>(p.out) + out_at;
            int64_t stride = p.out_stride;
            auto row = [&](int run, int within) { return out + (32 * run + within) * stride; };

            if (p.out_f32) {
                bool halves = m.pairing == Pairing::HALVES;
                int channel = Source(m.pairing, slab_row(0)).channel, own = threadIdx.x % 4 * 2;
                float *to = static_cast<float *>(p.out) + out_at + own * stride + channel;

#pragma unroll
                for (int column = 0; column < N / 4; column++) {
                    int token = column / 2 * 8 + column % 2;
                    float2 sum = sums(column / 2, column % 2);

                    if (token + own < count && channel < channels)
                        to[token * stride] = halves ? sum.x + sum.y : sum.x;
                    if (token + own < count && channel + 8 < channels && !halves)
                        to[token * stride + 8] = sum.y;
                }
            } else if (m.pairing == Pairing::GATED) {
                auto activate = [&, limit = m.limit](int j, int i) {
                    float2 sum = sums(j, i);

                    return float2{gated(sum.x, sum.y, limit, 1), 0};
                };

                table.store<N, true>(count, channels, activate, row);
            } else {
                table.store<N, false>(count, channels, sums, row);
            }
        }
        if ((index += gridDim.x) >= launch.tiles)
            return;
        tile = Tile(launch, index, N);
    }
}

template <int N>
__global__ void __launch_bounds__(288, 1) multiply(Turn turn, const __grid_constant__ Launch launch)
{
    extern __shared__ __align__(1024) uint8_t shared[];
    uint8_t *tables = shared + launch.stages * (launch.slabs * SLAB_BLOCK_BYTES + N * BLOCK_BYTES);
    Ring ring = {*reinterpret_cast<RingBarriers *>(tables + launch.slabs * Turntable::BYTES),
                 launch.stages};
    int group = warp_index() / 4;

    ring.barriers.init(4 * launch.slabs);
    if (group < launch.slabs) {
        drain<N>(turn, launch, ring, shared_address(shared),
                 {tables + group * Turntable::BYTES, 1 + group}, group);
    } else if (elect_one()) {
        Cursor<N> cursor(launch, shared_address(shared));

        prefetch_map(*cursor.in);
        fill(turn, ring, cursor, launch.ahead);
    }
}

struct Width {
    int tokens;
    void (*kernel)(Turn, Launch);
};

const Width WIDTHS[] = {{8, multiply<8>},     {16, multiply<16>},   {32, multiply<32>},
                        {48, multiply<48>},   {64, multiply<64>},   {96, multiply<96>},
                        {128, multiply<128>}, {160, multiply<160>}, {192, multiply<192>},
                        {256, multiply<256>}};

void cut_into_tiles(Launch &launch, int width, int slabs)
{
    launch.slabs = slabs;
    launch.tiles = 0;
    for (Problem *p = launch.list; p < launch.list + launch.count; p++) {
        p->token_tiles = ceil_div(p->rows, width);
        p->part_tiles = ceil_div(p->matrix.slabs, slabs);
        p->first_tile = launch.tiles;
        launch.tiles += p->token_tiles * p->part_tiles * p->matrix.parts;
    }
}

/* The busiest block's clock cycles, roughly. It is one that takes some product's first tile. */
int estimate(const Launch &launch, int width, int blocks)
{
    constexpr int L2_BYTES_A_CYCLE = 44, LEAST_CYCLES_A_BLOCK = 130;
    int block_cycles =
        std::max({2 * width * launch.slabs, LEAST_CYCLES_A_BLOCK,
                  (launch.slabs * SLAB_BLOCK_BYTES + width * BLOCK_BYTES) / L2_BYTES_A_CYCLE});
    int most = 0;

    for (int first = 0; first < launch.count; first++) {
        int block = launch.list[first].first_tile % blocks, cycles = 0;

        for (int i = 0; i < launch.count; i++) {
            int end = i + 1 < launch.count ? launch.list[i + 1].first_tile : launch.tiles;
            int taken =
                ceil_div(end - block, blocks) - ceil_div(launch.list[i].first_tile - block, blocks);

            cycles += taken * (launch.list[i].matrix.k_blocks * block_cycles + 500 + 6 * width);
        }
        most = std::max(most, cycles);
    }
    return most;
}

const Width &choose_tiles(const Device &d, Launch &launch)
{
    int rows = 0, best_cycles = INT32_MAX, best_slabs = 1;
    const Width *best = WIDTHS;

    for (int i = 0; i < launch.count; i++)
        rows = std::max(rows, launch.list[i].rows);
    for (const Width &width : WIDTHS) {
        for (int slabs = 1; slabs <= 2; slabs++) {
            cut_into_tiles(launch, width.tokens, slabs);
            int cycles = estimate(launch, width.tokens, d.sm_count);
            if (cycles < best_cycles)
                best_cycles = cycles, best = &width, best_slabs = slabs;
        }
        if (width.tokens >= rows)
            break;
    }
    if (tuning("WIDTH", 0)) {
        for (const Width &width : WIDTHS)
            if (width.tokens == tuning("WIDTH", 0))
                best = &width;
        best_slabs = tuning("SLABS", 1);
    }
    cut_into_tiles(launch, best->tokens, best_slabs);
    return *best;
}

__global__ void widen(Turn turn, fb_tensor in, fb_tensor out)
{
    turn.wait();
    for (int col = 8 * threadIdx.x; col < in.cols; col += 8 * blockDim.x) {
        float scale = in.scales[blockIdx.x * in.groups + col / (in.cols / in.groups)];
        Eight x =
            Eight::from_e4m3(*reinterpret_cast<uint2 *>(row_of<uint8_t>(in, blockIdx.x) + col));

        for (float &value : x.v)
            value *= scale;
        x.store(row_of<bf16>(out, blockIdx.x) + col);
    }
}

void run_widened(Device &d, const char *name, const fb_product &whole)
{
    fb_matrix matrix = *whole.matrix;
    fb_tensor widened = matrix.widened;

    matrix.widened = {};
    for (int first = 0; first < whole.rows; first += fb_matrix::WIDENED_ROWS) {
        fb_product part = {std::min(whole.rows - first, fb_matrix::WIDENED_ROWS), &matrix, widened,
                           fb_tensor_from(whole.out, first)};

        launch(d, name, widen, {part.rows, 256}, fb_tensor_from(whole.in, first), widened);
        run_products(d, name, &part, 1);
    }
}

} // namespace

void run_products(Device &d, const char *name, const fb_product *products, int count)
{
    const fb_tensor *inputs[FB_MAX_PRODUCTS];
    Launch all;

    if (d.status != FB_OK)
        return;
    all.count = 0;
    for (const fb_product *product = products; product < products + count; product++) {
        if (product->rows == 0)
            continue;
        if (product->matrix->widened.data) {
            run_widened(d, name, *product);
            continue;
        }
        assert((product->in.kind == FB_Q8) == (product->matrix->scales != nullptr));
        inputs[all.count] = &product->in;
        all.list[all.count++] = {{},
                                 *product->matrix,
                                 product->in.scales,
                                 product->out.data,
                                 int(product->out.stride),
                                 product->rows,
                                 product->in.groups,
                                 product->out.kind == FB_F32,
                                 0,
                                 0,
                                 0};
    }
    if (all.count == 0)
        return;

    const Width &width = choose_tiles(d, all);
    int stage_bytes = all.slabs * SLAB_BLOCK_BYTES + width.tokens * BLOCK_BYTES;
    int fixed_bytes = all.slabs * Turntable::BYTES + sizeof(RingBarriers);
    int blocks = std::min(all.tiles, d.sm_count);

    for (int i = 0; i < all.count; i++) {
        const fb_tensor &in = *inputs[i];

        all.list[i].in = byte_matrix_map(d, in.data, all.list[i].rows, in.cols * in.item_bytes,
                                         in.stride * in.item_bytes, width.tokens);
    }
    int budget = width.tokens <= 32 ? tuning("RING", 218) * 1024 : PRODUCT_SHARED_BYTES;
    all.stages = std::min((budget - fixed_bytes) / stage_bytes, RingBarriers::MAX_STAGES);
    all.ahead = tuning("AHEAD", 0) / all.slabs;
    launch(d, name, width.kernel,
           {blocks, 128 * all.slabs + 32, all.stages * stage_bytes + fixed_bytes}, all);
    d.after_product = true;
}

void products(fb_backend *backend, const fb_product *list, int32_t count)
{
    if (count && list->matrix)
        run_products(device(backend), list->matrix->name, list, count);
}

} // namespace fb
