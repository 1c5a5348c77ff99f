/* Sparse attention's arithmetic. Every kernel is put together from these steps, which is why they
 * all give the same bits.
 *
 * Shapes  A row's entries are cut into tiles of 64: the window's, oldest first, then the selected
 *         ones. Each list's last tile repeats an entry to fill up, with no weight. A warpgroup
 * works on all 64 heads at once; fewer heads are filled up the same way. Order   A score sums its
 * channels in the order of `chunk_offset`. A tile's weights are bf(2^(score - level)), where the
 * level is the tile's own top score, rounded up to a multiple of 16; so tiles are weighed
 * independently. They are then mixed one after another, in the tensor core's accumulator. Changes
 * of level are exact powers of two, and rare.
 */
#pragma once

#include "backend/cuda/device.cuh"
#include "backend/cuda/entries.cuh"
#include "backend/cuda/hopper.cuh"

namespace fb::attention
{

constexpr int HEADS = 64, TILE = 64, WARPGROUP = 128;
constexpr int WINDOW_TILES = 3, SELECTED_TILES = 8, MAX_TILES = WINDOW_TILES + SELECTED_TILES;
constexpr int SLAB_BYTES = TILE * 128; /* 64 rows of 64 channels, swizzled. */
constexpr int TILE_BYTES = FB_HEAD_DIM / 64 * SLAB_BYTES;
constexpr float LOG2_E = 1.4426950408889634f;

/* `early` says that entries and selections may be read before the wait. */
void attend_whole_rows(Device &, const fb_attend_op &, bool early);
void attend_split_rows(Device &, const fb_attend_op &, bool early);

/* What one row attends to. */
struct Entries {
    int window, selected;

    __host__ __device__ Entries(const fb_attend_op &op, const fb_row &row)
        : window(row.window_last - row.window_first + 1),
          selected(op.ratio ? std::min(op.selection.cols, over_ratio(row.position + 1, op.ratio))
                            : 0)
    {
    }

    __host__ __device__ int window_tiles() const
    {
        return unsigned(window + TILE - 1) / TILE;
    }

    __host__ __device__ int tiles() const
    {
        return window_tiles() + unsigned(selected + TILE - 1) / TILE;
    }

    /* How many of its list's entries remain from the start of this tile. */
    __device__ int left_at(int tile) const
    {
        return tile < window_tiles() ? window - tile * TILE
                                     : selected - (tile - window_tiles()) * TILE;
    }
};

/* Finds some of a row's entries, by their slots in its tiles. A slot past the end finds the last
 * entry. Each stage's loads are all in flight together. */
template <int COUNT>
__device__ inline void locate(const fb_attend_op &op, const fb_row &row, int index,
                              const int (&slots)[COUNT], const uint8_t *(&found)[COUNT])
{
    Entries entries(op, row);
    int first_selected = entries.selected ? entries.window_tiles() * TILE : INT_MAX;
    const int32_t *selection = row_of<int32_t>(op.selection, index);
    int positions[COUNT], pages[COUNT];

#pragma unroll
    for (int i = 0; i < COUNT; i++)
        positions[i] = slots[i] < first_selected
                           ? min(row.window_first + slots[i], row.window_last)
                           : selection[min(slots[i] - first_selected, entries.selected - 1)];
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        bool window = slots[i] < first_selected;

        positions[i] *= window ? 1 : op.ratio;
        pages[i] = page_of(op.rows, window ? row.windows : row.pages, positions[i]);
    }
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        found[i] = slots[i] < first_selected
                       ? window_entry(op.window, pages[i], positions[i])
                       : global_entry(op.entries, pages[i], place_of(positions[i], op.ratio));
}

/* 32 channels of an entry, still packed. */
struct Block {
    uint4 codes[2];
    uint32_t scales;

    template <bool WINDOW>
    __device__ void load(const uint8_t *entry, int block)
    {
        auto *words = reinterpret_cast<const uint4 *>(entry);

        __builtin_assume(__isGlobal(entry));
        if (WINDOW) {
            codes[0] = words[2 * block], codes[1] = words[2 * block + 1];
            scales = entry[FB_HEAD_DIM + block];
        } else {
            codes[0] = words[block];
            scales = reinterpret_cast<const uint16_t *>(entry + FB_HEAD_DIM / 2)[block];
        }
    }

    /* Calls store(i, chunk) for its four chunks of 8 bf16. */
    template <bool WINDOW, typename Store>
    __device__ void widen(Store store) const
    {
        if (WINDOW) {
            uint32_t factor = power_factor(scales, E4M3_LIFT);

            store(0, widen_e4m3_words(codes[0].x, codes[0].y, factor));
            store(1, widen_e4m3_words(codes[0].z, codes[0].w, factor));
            store(2, widen_e4m3_words(codes[1].x, codes[1].y, factor));
            store(3, widen_e4m3_words(codes[1].z, codes[1].w, factor));
        } else {
            float2 scale = unpack_e4m3(scales);
            float lift = __uint_as_float((127 + E2M1_LIFT) << 23);
            uint32_t first = twice_bf16(scale.x * lift), second = twice_bf16(scale.y * lift);

            store(0, widen_e2m1_word(codes[0].x, first));
            store(1, widen_e2m1_word(codes[0].y, first));
            store(2, widen_e2m1_word(codes[0].z, second));
            store(3, widen_e2m1_word(codes[0].w, second));
        }
    }
};

/* Where chunk i of a block lies in a row of a tile of queries or entries. Channels are shuffled so
 * that neither 8 neighbouring chunks nor chunk i of 8 neighbouring blocks share a bank. */
__host__ __device__ constexpr int chunk_offset(int row, int block, int i)
{
    return (block / 8 * 4 + i) * SLAB_BYTES + swizzled(row, block % 8 ^ 2 * i);
}

/* A thread's share of half a tile's channels: one block of four entries. */
struct HalfTile {
    static constexpr int ENTRIES = 4;
    Block blocks[ENTRIES];

    __device__ static int slot(int i)
    {
        return threadIdx.x % WARPGROUP / 8 + 16 * i;
    }

    template <bool WINDOW, typename Find>
    __device__ void load(int half, Find entry)
    {
#pragma unroll
        for (int i = 0; i < ENTRIES; i++)
            blocks[i].load<WINDOW>(entry(i), 8 * half + threadIdx.x % 8);
    }

    template <bool WINDOW>
    __device__ void store(int half, uint8_t *tile) const
    {
#pragma unroll
        for (int i = 0; i < ENTRIES; i++)
            blocks[i].widen<WINDOW>([&](int chunk, uint4 values) {
                *reinterpret_cast<uint4 *>(tile + half * TILE_BYTES / 2 + 16 * i * 128 +
                                           chunk_offset(slot(0), threadIdx.x % 8, chunk)) = values;
            });
    }
};

__device__ inline int head_count(const fb_attend_op &op)
{
    return unsigned(op.queries.cols) / FB_HEAD_DIM;
}

/* A warpgroup starts copying a row's queries. Each warp takes 16 heads. */
__device__ inline void request_queries(const fb_attend_op &op, int index, uint8_t *queries)
{
    int lane = threadIdx.x % 32, first = threadIdx.x % WARPGROUP / 32 * 16;
    const bf16 *from = row_of<bf16>(op.queries, index) + 8 * lane;

#pragma unroll 8
    for (int head = first; head < first + 16; head++)
#pragma unroll
        for (int half = 0; half < 2; half++)
            asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(
                             queries + chunk_offset(head, 8 * half + lane / 4, lane % 4))),
                         "l"(from + min(head, head_count(op) - 1) * FB_HEAD_DIM + 256 * half)
                         : "memory");
}

/* Waits for the queries and turns them in place. A barrier must follow. */
__device__ inline void rotate_queries(const Rope &rope, uint8_t *queries)
{
    int lane = threadIdx.x % 32, first = threadIdx.x % WARPGROUP / 32 * 16 + lane / 8;
    auto *at = reinterpret_cast<uint4 *>(queries);
    auto offset = [&](int i) { return chunk_offset(first + 4 * i, 14 + lane % 8 / 4, lane % 4); };
    uint4 chunks[4];

    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 4; i++)
        chunks[i] = at[offset(i) / 16];
#pragma unroll
    for (int i = 0; i < 4; i++)
        at[offset(i) / 16] = rope.apply(chunks[i], lane % 8);
    fence_async_proxy();
}

using Scores = float[TILE / 2];

/* Starts the products of the queries with half a tile's channels. */
__device__ inline void score_half(Scores &scores, const uint8_t *queries, const uint8_t *tile,
                                  int half)
{
    uint64_t a = tile_descriptor(shared_address(queries));
    uint64_t b = tile_descriptor(shared_address(tile));

    wgmma_fence();
#pragma unroll
    for (int step = 16 * half; step < 16 * half + 16; step++) {
        int offset = (step / 4 * SLAB_BYTES + step % 4 * 32) / 16;

        Wgmma<TILE>::run<Bf16<>>(scores, a + offset, b + offset, step > 0);
    }
    wgmma_commit();
}

__device__ inline float power_of_two(float exponent)
{
    float value;

    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(value) : "f"(exponent));
    return value;
}

/* A thread's share of a tile's weights, for its two heads, as the next product takes them. */
struct Weights {
    uint32_t pairs[TILE / 16][4];
    float level[2], sum[2];

    /* In memory, a warpgroup's words are interleaved. */
    using Stored = uint4[TILE / 16 + 1][WARPGROUP];

    __device__ void weigh(Scores &scores, int left)
    {
        constexpr float FACTOR = SHRINK * LOG2_E / 22.627416997969522f; /* sqrt(FB_HEAD_DIM) */

        if (left < TILE)
#pragma unroll
            for (int i = 0; i < TILE / 2; i++)
                if (i / 4 * 8 + i % 2 >= left - int(threadIdx.x % 4 * 2))
                    scores[i] = -INFINITY;
#pragma unroll
        for (int h = 0; h < 2; h++) {
            float top = -INFINITY;

#pragma unroll
            for (int j = 0; j < TILE / 8; j++)
                top = fmaxf(top, fmaxf(scores[4 * j + 2 * h], scores[4 * j + 2 * h + 1]));
            level[h] = 16 * ceilf(warp_max<4>(top) * (FACTOR / 16));
            sum[h] = 0;
#pragma unroll
            for (int j = 0; j < TILE / 8; j++) {
                float a = power_of_two(fmaf(scores[4 * j + 2 * h], FACTOR, -level[h]));
                float b = power_of_two(fmaf(scores[4 * j + 2 * h + 1], FACTOR, -level[h]));

                pairs[j / 2][j % 2 * 2 + h] = pack_bf16(a, b);
                sum[h] += a + b;
            }
        }
    }

    __device__ void store(Stored &to) const
    {
        int thread = threadIdx.x % WARPGROUP;

#pragma unroll
        for (int i = 0; i < TILE / 16; i++)
            to[i][thread] = {pairs[i][0], pairs[i][1], pairs[i][2], pairs[i][3]};
        reinterpret_cast<float4 &>(to[TILE / 16][thread]) = {level[0], level[1], sum[0], sum[1]};
    }

    __device__ void load(const Stored &from)
    {
        int thread = threadIdx.x % WARPGROUP;
        float4 rest = reinterpret_cast<const float4 &>(from[TILE / 16][thread]);

        level[0] = rest.x, level[1] = rest.y, sum[0] = rest.z, sum[1] = rest.w;
#pragma unroll
        for (int i = 0; i < TILE / 16; i++) {
            uint4 words = from[i][thread];

            pairs[i][0] = words.x, pairs[i][1] = words.y;
            pairs[i][2] = words.z, pairs[i][3] = words.w;
        }
    }
};

/* The head of a thread's accumulators, for h = 0 or 1. */
__device__ inline int head_of(int h)
{
    return threadIdx.x % WARPGROUP / 32 * 16 + 8 * h + threadIdx.x % 32 / 4;
}

/* A warpgroup's weighted sums of PARTS * WIDTH channels. */
template <int PARTS, int WIDTH>
struct Mixture {
    float sums[PARTS][WIDTH / 2] = {};
    float level[2] = {-INFINITY, -INFINITY}, total[2] = {};

    /* `slabs` is the tile's first slab of these channels. */
    __device__ void add(Weights &weights, const uint8_t *slabs)
    {
        uint64_t b = tile_descriptor(shared_address(slabs), SLAB_BYTES);
        float keep[2];

#pragma unroll
        for (int h = 0; h < 2; h++) {
            float top = fmaxf(level[h], weights.level[h]);
            float take = power_of_two(weights.level[h] - top);

            keep[h] = level[h] == -INFINITY ? 1 : power_of_two(level[h] - top);
            level[h] = top;
            total[h] = fmaf(total[h], keep[h], weights.sum[h] * take);
#pragma unroll
            for (int j = 0; j < TILE / 8; j++) {
                uint32_t &pair = weights.pairs[j / 2][j % 2 * 2 + h];

                pair = multiply_bf16(pair, twice_bf16(take));
                asm volatile("" : "+r"(pair));
            }
        }
        if (__any_sync(ALL_LANES, keep[0] != 1 || keep[1] != 1))
#pragma unroll
            for (int i = 0; i < PARTS * WIDTH / 2; i++)
                sums[i / (WIDTH / 2)][i % (WIDTH / 2)] *= keep[i / 2 % 2];
        pin_sums();
        wgmma_fence();
#pragma unroll
        for (int step = 0; step < TILE / 16; step++)
#pragma unroll
            for (int part = 0; part < PARTS; part++)
                Wgmma<WIDTH>::template run<Bf16<false, true>>(
                    sums[part], weights.pairs[step],
                    b + (part * WIDTH / 64 * SLAB_BYTES + step * 16 * 128) / 16, true);
        wgmma_commit();
        wgmma_wait<0>();
        pin_sums();
    }

    __device__ void pin_sums()
    {
#pragma unroll
        for (auto &part : sums)
            pin(part);
    }
};

/* What a thread's two heads add to the softmax's denominator, as exponents of two. */
__device__ inline float2 load_sinks(const fb_attend_op &op)
{
    return {op.sinks[min(head_of(0), head_count(op) - 1)] * LOG2_E,
            op.sinks[min(head_of(1), head_count(op) - 1)] * LOG2_E};
}

/* A thread's share of CHUNKS * 8 output channels: two channels of each chunk, for two heads. */
template <int CHUNKS>
struct Output {
    static constexpr int SLICES = FB_HEAD_DIM / (8 * CHUNKS);
    using Largest = float[HEADS][SLICES]; /* The largest magnitude in each slice of each head. */

    uint32_t pairs[2][CHUNKS];

    /* column(c) is where chunk c lies among the mixture's channels. */
    template <int PARTS, int WIDTH, typename Column>
    __device__ Output(const Mixture<PARTS, WIDTH> &mixture, float2 sinks, Column column)
    {
        float by[2];

#pragma unroll
        for (int h = 0; h < 2; h++) {
            float sink = power_of_two((h ? sinks.y : sinks.x) - mixture.level[h]);

            by[h] = __fdividef(SHRINK, warp_sum<4>(mixture.total[h]) + sink);
        }
#pragma unroll
        for (int i = 0; i < 2 * CHUNKS; i++) {
            int h = i % 2, at = column(i / 2);
            const float *sums = &mixture.sums[at / WIDTH][at % WIDTH / 2 + 2 * h];

            pairs[h][i / 2] = pack_bf16(sums[0] * by[h], sums[1] * by[h]);
        }
    }

    /* For the last slice only. */
    __device__ void rotate(const Rope &rope)
    {
#pragma unroll
        for (int i = 0; i < 16; i++) {
            uint32_t &pair = pairs[i % 2][CHUNKS - 8 + i / 2];

            pair = rope.apply(pair, i / 2 * 4 + threadIdx.x % 4);
        }
    }

    __device__ float largest(int h) const
    {
        uint32_t most = 0;

#pragma unroll
        for (uint32_t pair : pairs[h])
            asm("max.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(most) : "r"(pair));
        float2 both = unpack_bf16(most);
        return warp_max<4>(fmaxf(fabsf(both.x), fabsf(both.y)));
    }

    __device__ void store(const fb_attend_op &op, int index, int slice,
                          const Largest &largest) const
    {
        int heads = head_count(op), together = unsigned(heads) / op.out.groups;
        int t = threadIdx.x % 4;

#pragma unroll
        for (int h = 0; h < 2; h++) {
            int head = head_of(h), group = unsigned(min(head, heads - 1)) / together;
            const float *peers = largest[group * together];
            uint8_t *out = row_of<uint8_t>(op.out, index) + head * FB_HEAD_DIM + slice * CHUNKS * 8;
            float most = 0;

#pragma unroll 4
            for (int i = t; i < together * SLICES; i += 4)
                most = fmaxf(most, peers[i]);
            float scale = q8_scale(warp_max<4>(most)), by = inverse_of_power(scale);
            if (slice == 0 && head == group * together && t == 0)
                op.out.scales[int64_t(index) * op.out.groups + group] = scale;
#pragma unroll
            for (int c = 0; c < CHUNKS; c += 4) {
                uint2 chunk = transpose(to_e4m3(h, c, by), to_e4m3(h, c + 2, by));

                if (head < heads)
                    reinterpret_cast<uint2 *>(out)[c + t] = chunk;
            }
        }
    }

  private:
    __device__ uint32_t to_e4m3(int h, int c, float by) const
    {
        float2 a = unpack_bf16(multiply_bf16(pairs[h][c], twice_bf16(by)));
        float2 b = unpack_bf16(multiply_bf16(pairs[h][c + 1], twice_bf16(by)));

        return pack_e4m3(a.x, a.y, b.x, b.y);
    }

    /* Four lanes each have two bytes of four chunks. Lane t gets all of chunk t. */
    __device__ static uint2 transpose(uint32_t first_two, uint32_t last_two)
    {
        bool high = threadIdx.x & 2, odd = threadIdx.x & 1;
        uint32_t own = high ? last_two : first_two;
        uint32_t other = __shfl_xor_sync(ALL_LANES, high ? first_two : last_two, 2);
        uint32_t pick = (high ? 0x1054 : 0x5410) ^ (odd ? 0x2222 : 0);
        uint32_t kept = permute_bytes(own, other, pick);
        uint32_t got = __shfl_xor_sync(ALL_LANES, permute_bytes(own, other, pick ^ 0x2222), 1);
        uint32_t join = odd ? 0x1054 : 0x5410;

        return {permute_bytes(kept, got, join), permute_bytes(kept, got, join ^ 0x2222)};
    }
};

} // namespace fb::attention
