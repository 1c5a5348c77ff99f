/* The indexer's scores, with every rounding that the reference has.
 *
 * Shapes  queries  bf16 [rows, heads * 128]: turned, quantised and kept in shared memory as bf16
 *         keys     read packed, and widened in registers into the product's `a`: 64 to a tile
 *         ranks    see select.cuh
 * Launch  A block takes a stretch of one team's candidates; its two warpgroups take tiles in turn.
 * Order   Q4i values are exact in bf16. A product sums its channels in one fixed order. A lane adds
 *         its 8 heads in order, and four lanes combine at XOR distances 1 and 2.
 * Bound   For a team of one row, memory: 68 bytes a key. For a full team, the tensor cores.
 */
#include "backend/cuda/hopper.cuh"
#include "backend/cuda/select.cuh"

namespace fb::indexer
{
namespace
{

constexpr int HEADS = 32, TILE = 64, THREADS = 256, BLOCKS_PER_SM = 2;
constexpr int ROUND = 2 * TILE, LONGEST_STRETCH = 8192;
constexpr int QUERY_BYTES = HEADS * FB_INDEX_DIM * sizeof(bf16);
constexpr int PAGE_BLOCKS = FB_PAGE_TOKENS / FB_POOL_BLOCK;
static_assert(Ranks::PADDING % ROUND == 0);

struct Shared {
    uint32_t places[LONGEST_STRETCH / FB_POOL_BLOCK]; /* page * PAGE_BLOCKS + the block in it */
    uint4 weights[Teams::MOST_ROWS][4];               /* Each of four lanes' heads, as bf16. */
    /* Each 8 heads have two swizzled atoms of 64 channels. Only the team's rows are allocated. */
    alignas(1024) uint8_t queries[Teams::MOST_ROWS][QUERY_BYTES];
};

/* To the nearest of E2M1's values times a power of two: the sum has no bits below their step. */
__device__ float round_to_e2m1(float value, float scale)
{
    float binade = fmaxf(__uint_as_float(__float_as_uint(value) & 0x7F800000), scale);

    return fmaf(binade, -0x1.8p22f, fmaf(binade, 0x1.8p22f, value));
}

/* A warpgroup prepares one row; a thread has 32 channels of one head. Channels are stored in the
 * order in which Keys::widen yields them, and SHRINK times too large, to make up for the keys. */
__device__ void prepare_queries(const fb_select_op &op, int index, Shared &shared, int member)
{
    int heads = op.weights.cols, head = threadIdx.x % 128 / 4, t = threadIdx.x % 4;
    auto *from = reinterpret_cast<const uint4 *>(row_of<bf16>(op.queries, index) +
                                                 min(head, heads - 1) * FB_INDEX_DIM + 32 * t);
    uint4 chunks[4] = {from[0], from[1], from[2], from[3]};
    float weight = head < heads ? float(row_of<bf16>(op.weights, index)[head]) : 0;
    Rope rope(op.rows.device[index].position, op.frequencies);
    Eight x[4];
    float largest = 0;

#pragma unroll
    for (int i = 0; i < 4; i++) {
        x[i] = Eight::from_bf16(rope.apply(chunks[i], 4 * t + i - 8));
        largest = fmaxf(largest, x[i].largest());
    }
    float scale = fb_e8m0_decode(fb_q4i_scale(largest));
#pragma unroll
    for (int i = 0; i < 16; i++) {
        uint8_t *atom = shared.queries[member] + head / 8 * 2048 + i / 8 * 1024;
        uint32_t pair = pack_bf16(round_to_e2m1(x[i / 4].v[i % 4], scale),
                                  round_to_e2m1(x[i / 4].v[i % 4 + 4], scale));

        reinterpret_cast<uint32_t *>(atom + swizzled(head % 8, i % 8))[t] =
            multiply_bf16(pair, twice_bf16(SHRINK));
    }
    if (t == 0)
        reinterpret_cast<bf16 *>(&shared.weights[member][head % 8 / 2])[head / 8 * 2 + head % 2] =
            weight * (1 / sqrtf(FB_INDEX_DIM * heads));
}

using WideKeys = uint32_t[FB_INDEX_DIM / 16][4];

/* A thread's share of a tile of keys: one scale's channels, in two of them. */
struct Keys {
    uint4 codes[2];
    uint32_t scales[2];

    __device__ void load(const fb_select_op &op, const Shared &shared, int tile)
    {
        int lane = threadIdx.x % 32;
        uint2 places =
            reinterpret_cast<const uint2 *>(shared.places)[4 * tile + threadIdx.x / 32 % 4];

#pragma unroll
        for (int h = 0; h < 2; h++) {
            uint32_t place = h ? places.y : places.x;
            IndexKey block(op.keys, op.ratio, place / PAGE_BLOCKS,
                           place % PAGE_BLOCKS * FB_POOL_BLOCK);

            codes[h] = reinterpret_cast<const uint4 *>(block.codes)[lane];
            scales[h] = block.scales[lane];
        }
    }

    /* Pairs channel c with c + 4, which is how they lie in the halves of a word. */
    __device__ void widen(WideKeys &a) const
    {
#pragma unroll
        for (int h = 0; h < 2; h++) {
            uint32_t factor = power_factor(scales[h], E2M1_LIFT);
            uint32_t words[4] = {codes[h].x, codes[h].y, codes[h].z, codes[h].w};

#pragma unroll
            for (int step = 0; step < 8; step++) {
                uint32_t word = words[step / 2] >> step % 2 * 8;

                a[step][h] = widen_e2m1<0>(word & 0x000F000F, factor);
                a[step][2 + h] = widen_e2m1<4>(word & 0x00F000F0, factor);
                asm volatile("" : "+r"(a[step][h]), "+r"(a[step][2 + h]));
            }
        }
    }
};

/* The sum of bf(weight * max(0, bf(product))) over a lane's heads, whose pairs are 4 apart. */
__device__ float add_heads(const float *products, uint4 weights)
{
    uint32_t pairs[4] = {weights.x, weights.y, weights.z, weights.w};
    float sum = 0;

#pragma unroll
    for (int j = 0; j < 4; j++) {
        uint32_t positive;

        asm("cvt.rn.relu.bf16x2.f32 %0, %1, %2;"
            : "=r"(positive)
            : "f"(products[4 * j + 1]), "f"(products[4 * j]));
        float2 terms = unpack_bf16(multiply_bf16(positive, pairs[j]));
        sum = j ? sum + terms.x + terms.y : terms.x + terms.y;
    }
    return sum;
}

/* Lanes that differ in this bit each get one of two sums over them both. */
__device__ float add_across(float first, float second, int bit)
{
    bool upper = threadIdx.x & bit;

    return (upper ? second : first) + __shfl_xor_sync(ALL_LANES, upper ? first : second, bit);
}

__device__ uint16_t rank_of(float score)
{
    uint32_t bits = pack_bf16(0, score + 0.0f); /* Adding zero turns -0 into +0. */

    return (bits ^ (int32_t(bits) >> 31 | 0x80000000)) >> 16;
}

/* Scores a tile for one or two of the team's rows. `out` is this lane's key in the first. */
template <int ROWS>
__device__ void score_tile(const WideKeys &a, const Shared &shared, int member, uint16_t *out,
                           size_t stride)
{
    uint64_t b = tile_descriptor(shared_address(shared.queries[member]), 16, 2048);
    float products[ROWS * HEADS / 2], sums[ROWS];
    uint4 weights[ROWS];
    int t = threadIdx.x % 4;

    wgmma_fence();
#pragma unroll
    for (int step = 0; step < 8; step++)
        Wgmma<ROWS * HEADS>::template run<Bf16<>>(products, a[step],
                                                  b + step / 4 * 64 + step % 4 * 2, step > 0);
    wgmma_commit();
#pragma unroll
    for (int i = 0; i < ROWS; i++)
        weights[i] = shared.weights[member + i][t];
    wgmma_wait<0>();
    pin(products);
#pragma unroll
    for (int i = 0; i < ROWS; i++)
        sums[i] = add_across(add_heads(products + 16 * i, weights[i]),
                             add_heads(products + 16 * i + 2, weights[i]), 1);
    uint16_t rank = rank_of(add_across(sums[0], sums[ROWS - 1], 2));
    if (t / 2 < ROWS)
        out[t / 2 * stride] = rank;
}

__global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    score_keys(Turn turn, const __grid_constant__ fb_select_op op, Ranks ranks,
               const __grid_constant__ Teams teams)
{
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &shared = *reinterpret_cast<Shared *>(memory);
    int team = 0, warpgroup = warp_index() / 4;

    turn.release();
    for (int end = teams.count; end - team > 1;) {
        int middle = (team + end) / 2;

        (teams.starts[middle].block <= blockIdx.x ? team : end) = middle;
    }
    auto start = teams.starts[team], end = teams.starts[team + 1];
    int members = end.row - start.row, index = ranks.first_row + start.row;
    const fb_row *rows = op.rows.device + index;
    Candidates candidates(
        op, __reduce_max_sync(ALL_LANES, rows[min(int(threadIdx.x % 32), members - 1)].position));

    /* The team's rounds are dealt evenly to its blocks. */
    int rounds = ceil_div(candidates.count, ROUND), part = blockIdx.x - start.block;
    int first = part * rounds / (end.block - start.block);
    int tiles = 2 * ((part + 1) * rounds / (end.block - start.block) - first);

    if (candidates.pooled)
        turn.wait();
    for (int i = threadIdx.x; i < tiles * TILE / FB_POOL_BLOCK; i += THREADS) {
        int block = min(first * ROUND / FB_POOL_BLOCK + i, (candidates.count - 1) / FB_POOL_BLOCK);

        if (candidates.pooled)
            block = row_of<int32_t>(op.pool, index)[block];
        int position = block * FB_POOL_BLOCK * op.ratio;
        shared.places[i] = page_of(op.rows, rows->pages, position) * PAGE_BLOCKS +
                           place_of(position, op.ratio) / FB_POOL_BLOCK;
    }
    __syncthreads();
    if (!candidates.pooled)
        turn.wait();

    Keys ahead[2];
    ahead[0].load(op, shared, warpgroup);
    ahead[1].load(op, shared, min(warpgroup + 2, tiles - 1));
    for (int member = warpgroup; member < members; member += 2)
        prepare_queries(op, index + member, shared, member);
    fence_async_proxy();
    __syncthreads();

    size_t stride = Ranks::stride(ranks.padded);
    uint16_t *out = ranks.of(start.row) + first * ROUND + threadIdx.x / 32 % 4 * 16 +
                    threadIdx.x % 2 * 8 + threadIdx.x % 32 / 4;
    for (int tile = warpgroup; tile < tiles;)
#pragma unroll
        for (Keys &keys : ahead) {
            WideKeys a;
            int member = 0;

            keys.widen(a);
            if (tile + 4 < tiles)
                keys.load(op, shared, tile + 4);
#pragma unroll 1
            for (; member + 2 <= members; member += 2)
                score_tile<2>(a, shared, member, out + member * stride + tile * TILE, stride);
            if (member < members)
                score_tile<1>(a, shared, member, out + member * stride + tile * TILE, stride);
            if ((tile += 2) >= tiles)
                break;
        }
}

/* Forms teams while they fit, and gives each one's rounds, which are 0 if it needs no scores. */
Ranks form_teams(const Device &d, const fb_select_op &op, int first_row, Teams &teams, int *rounds)
{
    constexpr int MOST_BLOCKS = UINT16_MAX / 2;
    const fb_row *rows = op.rows.host + first_row;
    Ranks ranks = {first_row, 0, 0, nullptr};
    int left = op.rows.count - first_row, least_blocks = 0;

    for (teams.count = 0; ranks.rows < left && teams.count < Teams::MOST; teams.count++) {
        int start = ranks.rows, end = start + 1, position = rows[start].position;

        for (; end < std::min(left, start + Teams::MOST_ROWS); end++) {
            int furthest = std::max(position, rows[end].position);

            if (rows[end].pages != rows[start].pages || Candidates(op, furthest).pooled)
                break;
            position = furthest;
        }
        Candidates candidates(op, position);
        int count = candidates.ranked ? candidates.count : 0;
        int padded = std::max(ranks.padded, ceil_div(count, Ranks::PADDING) * Ranks::PADDING);

        least_blocks += ceil_div(count, LONGEST_STRETCH);
        if (start > 0 &&
            (end * Ranks::stride(padded) * sizeof(uint16_t) + 1024 > d.workspace_bytes ||
             least_blocks > MOST_BLOCKS))
            break;
        teams.starts[teams.count].row = start;
        rounds[teams.count] = ceil_div(count, ROUND);
        ranks.rows = end;
        ranks.padded = padded;
    }
    return ranks;
}

} // namespace

Ranks score_rows(Device &d, const fb_select_op &op, int first_row)
{
    Teams teams;
    int rounds[Teams::MOST], total = 0, least_blocks = 0, blocks = 0, members = 0;
    Ranks ranks = form_teams(d, op, first_row, teams, rounds);

    if (op.weights.cols > HEADS)
        fail(d, FB_INVALID, "index_n_heads is %d, and the CUDA back end takes at most %d",
             op.weights.cols, HEADS);
    ranks.data = Scratch{d}.take<uint16_t>(ranks.rows * Ranks::stride(ranks.padded));
    teams.starts[teams.count].row = ranks.rows;
    for (int i = 0; i < teams.count; i++) {
        total += rounds[i];
        least_blocks += ceil_div(rounds[i], LONGEST_STRETCH / ROUND);
    }
    /* Teams share out a whole number of waves of blocks, by their lengths. */
    int wave = BLOCKS_PER_SM * d.sm_count;
    float blocks_a_round = std::min(1.0f, float(ceil_div(least_blocks, wave) * wave) / total);

    for (int i = 0; i < teams.count; i++) {
        teams.starts[i].block = blocks;
        blocks +=
            std::max(ceil_div(rounds[i], LONGEST_STRETCH / ROUND), int(rounds[i] * blocks_a_round));
        members = std::max(members, teams.starts[i + 1].row - teams.starts[i].row);
    }
    teams.starts[teams.count].block = blocks;
    launch(d, "select: score", score_keys,
           {blocks, THREADS, int(offsetof(Shared, queries)) + members * QUERY_BYTES}, op, ranks,
           teams);
    return ranks;
}

} // namespace fb::indexer
