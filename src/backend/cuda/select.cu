/* The indexer's lists: each row's best entries and, where it builds the pool, its best blocks.
 *
 * Shapes  ranks in (select.cuh); selection and pool out, ascending
 * Launch  One block a row. Two histograms find the rank at the cut, a byte each, and a third pass
 *         lists what lies above it and the first of what ties with it.
 * Order   Only integers are added, so order cannot matter.
 * Bound   Instruction issue. A long row's best entries all lie in as many best blocks, so it is
 *         read just once, for each block's best, and the passes run on those.
 */
#include "backend/cuda/select.cuh"

namespace fb::indexer
{
namespace
{

constexpr int THREADS = 512, WARPS = THREADS / 32;
static_assert(FB_POOL_BLOCK * sizeof(uint16_t) == sizeof(uint4));

struct Counters {
    alignas(16) int histograms[2][256];
    uint32_t warp_totals[2][WARPS];
};
static_assert(sizeof Counters::histograms == THREADS * sizeof(int));

/* A block of ranks. Those past the end are 0, which loses every tie by its index. */
struct BlockRanks {
    uint32_t v[FB_POOL_BLOCK];

    __device__ BlockRanks(const uint16_t *ranks, int block, int count)
    {
        int left = count - block * FB_POOL_BLOCK;
        uint4 words = reinterpret_cast<const uint4 *>(ranks)[left > 0 ? block : 0];
        uint32_t pairs[4] = {words.x, words.y, words.z, words.w};

#pragma unroll
        for (int i = 0; i < FB_POOL_BLOCK; i++)
            v[i] = i % 2 ? pairs[i / 2] >> 16 : pairs[i / 2] & 0xFFFF;
        if (left < FB_POOL_BLOCK)
#pragma unroll
            for (int i = 0; i < FB_POOL_BLOCK; i++)
                v[i] = i < left ? v[i] : 0;
    }
};

/* The sum over this lane and those below it. */
__device__ uint32_t warp_scan(uint32_t value)
{
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
        uint32_t below = __shfl_up_sync(ALL_LANES, value, distance);

        value += threadIdx.x % 32 >= distance ? below : 0;
    }
    return value;
}

/* Returns the bin of the wanted-th largest item, and takes those in higher bins off `wanted`. */
__device__ uint32_t find_cut(const int *histogram, int &wanted)
{
    int lane = threadIdx.x % 32;
    auto *bins = reinterpret_cast<const int4 *>(histogram) + 2 * (31 - lane);
    int4 low = bins[0], high = bins[1];
    int counts[8] = {high.w, high.z, high.y, high.x, low.w, low.z, low.y, low.x};
    int own = 0, passed = 0, above = 0;

#pragma unroll
    for (int count : counts)
        own += count;
    int running = warp_scan(own) - own;
#pragma unroll
    for (int count : counts) {
        running += count;
        if (running < wanted)
            passed++, above = running;
    }
    wanted -= __reduce_max_sync(ALL_LANES, above);
    return 255 - __reduce_add_sync(ALL_LANES, passed);
}

/* Lists the indices of the `wanted` best of more ranks than that. All threads call it. */
__device__ __noinline__ void list_best(const uint16_t *ranks, int count, int wanted, int32_t *list,
                                       Counters &counters)
{
    int blocks = ceil_div(count, FB_POOL_BLOCK), lane = threadIdx.x % 32, warp = threadIdx.x / 32;

    __builtin_assume(__isShared(&counters));
    counters.histograms[threadIdx.x / 256][threadIdx.x % 256] = 0;
    __syncthreads();
    for (int block = threadIdx.x; block < blocks; block += THREADS)
#pragma unroll
        for (uint32_t rank : BlockRanks(ranks, block, count).v)
            atomicAdd(&counters.histograms[0][rank >> 8], 1);
    __syncthreads();
    uint32_t cut = find_cut(counters.histograms[0], wanted) << 8;
    for (int block = threadIdx.x; block < blocks; block += THREADS)
#pragma unroll
        for (uint32_t rank : BlockRanks(ranks, block, count).v)
            if (rank - cut < 256)
                atomicAdd(&counters.histograms[1][rank - cut], 1);
    __syncthreads();
    cut += find_cut(counters.histograms[1], wanted);

    /* From here `wanted` counts ties. One scan serves both counts, in the halves of a word. */
    for (int first = 0, side = 0; first < blocks; first += THREADS, side ^= 1) {
        int block = first + threadIdx.x;
        BlockRanks own(ranks, block, count);
        uint32_t above = 0, tied = 0;

#pragma unroll
        for (int i = 0; i < FB_POOL_BLOCK; i++) {
            above |= own.v[i] > cut ? 1 << i : 0;
            tied |= own.v[i] == cut ? 1 << i : 0;
        }
        uint32_t counts = __popc(above) | __popc(tied) << 16, before = warp_scan(counts);
        if (lane == 31)
            counters.warp_totals[side][warp] = before;
        __syncthreads();
        uint32_t total = lane < WARPS ? counters.warp_totals[side][lane] : 0;
        before += __reduce_add_sync(ALL_LANES, lane < warp ? total : 0) - counts;
        total = __reduce_add_sync(ALL_LANES, total);

        int earlier_ties = min(wanted, int(before >> 16)), ties = min(wanted, int(total >> 16));
        int32_t *out = list + (before & 0xFFFF) + earlier_ties;
        for (int left = wanted - earlier_ties; tied && left; left--, tied &= tied - 1)
            above |= tied & -tied;
        for (; above; above &= above - 1)
            *out++ = block * FB_POOL_BLOCK + __ffs(above) - 1;
        list += (total & 0xFFFF) + ties;
        wanted -= ties;
    }
    __syncthreads();
}

__device__ void list_all(int count, int32_t *list)
{
    for (int i = threadIdx.x; i < count; i += THREADS)
        list[i] = i;
}

/* Lists the last block, which may be partly unseen, after the wanted - 1 best of the others. */
__device__ void list_blocks(const uint16_t *bests, int blocks, int wanted, int32_t *list,
                            Counters &counters)
{
    if (threadIdx.x == 0)
        list[wanted - 1] = blocks - 1;
    list_best(bests, blocks - 1, wanted - 1, list, counters);
}

__device__ void find_bests(const uint16_t *ranks, int blocks, uint16_t *bests)
{
    constexpr int DEPTH = 8; /* Loads in flight. */

    for (int first = threadIdx.x; first < blocks; first += DEPTH * THREADS) {
        uint4 words[DEPTH];

#pragma unroll
        for (int i = 0; i < DEPTH; i++)
            words[i] = reinterpret_cast<const uint4 *>(ranks)[min(first + i * THREADS, blocks - 1)];
#pragma unroll
        for (int i = 0; i < DEPTH; i++) {
            uint32_t best =
                __vmaxu2(__vimax3_u16x2(words[i].x, words[i].y, words[i].z), words[i].w);

            if (first + i * THREADS < blocks)
                bests[first + i * THREADS] = max(best >> 16, best & 0xFFFF);
        }
    }
}

/* Candidate i of a list of blocks, as an index into what the blocks were taken from. */
__device__ int through(const int32_t *blocks, unsigned i)
{
    return blocks[i / FB_POOL_BLOCK] * FB_POOL_BLOCK + i % FB_POOL_BLOCK;
}

/* How many candidates a list of blocks holds, of `count` in all. */
__device__ int held(const int32_t *blocks, int length, int count)
{
    return (length - 1) * FB_POOL_BLOCK +
           min(FB_POOL_BLOCK, count - blocks[length - 1] * FB_POOL_BLOCK);
}

constexpr int SHORTLIST_BYTES = sizeof(uint4) + 2 * sizeof(int32_t); /* For each of top + 1. */

__global__ void __launch_bounds__(THREADS, 2)
    list_entries(Turn turn, const __grid_constant__ fb_select_op op, Ranks all_ranks)
{
    __shared__ Counters counters;
    extern __shared__ uint4 shortlist_ranks[];
    int index = all_ranks.first_row + blockIdx.x, top = op.selection.cols;
    auto *shortlist = reinterpret_cast<int32_t *>(shortlist_ranks + top + 1);
    int32_t *best = shortlist + top + 1, *pool = row_of<int32_t>(op.pool, index);
    uint16_t *ranks = all_ranks.of(blockIdx.x), *bests = ranks + all_ranks.padded;

    turn.release();
    Candidates candidates(op, op.rows.device[index].position);
    turn.wait();
    int count = candidates.pooled ? held(pool, op.pool.cols, candidates.visible) : candidates.count;
    int blocks = ceil_div(count, FB_POOL_BLOCK);
    bool builds = op.pool_mode == FB_POOL_BUILD, is_long = blocks > 4 * top;

    if (is_long || (builds && blocks > op.pool.cols))
        find_bests(ranks, blocks - 1, bests);
    if (builds && blocks > op.pool.cols)
        list_blocks(bests, blocks, op.pool.cols, pool, counters);
    else if (builds)
        list_all(blocks, pool);

    if (is_long) {
        list_blocks(bests, blocks, top + 1, shortlist, counters);
        for (int i = threadIdx.x; i <= top; i += THREADS)
            shortlist_ranks[i] = reinterpret_cast<const uint4 *>(ranks)[shortlist[i]];
        list_best(reinterpret_cast<uint16_t *>(shortlist_ranks), held(shortlist, top + 1, count),
                  top, best, counters);
    } else if (count > top) {
        list_best(ranks, count, top, best, counters);
    }
    for (int i = threadIdx.x; i < min(count, top); i += THREADS) {
        int candidate = is_long ? through(shortlist, best[i]) : count > top ? best[i] : i;

        row_of<int32_t>(op.selection, index)[i] =
            candidates.pooled ? through(pool, candidate) : candidate;
    }
}

} // namespace
} // namespace fb::indexer

void fb::select(fb_backend *backend, const fb_select_op *op)
{
    using namespace indexer;
    Device &d = device(backend);

    for (int row = 0; row < op->rows.count;) {
        Ranks ranks = score_rows(d, *op, row);

        launch(d, "select: list", list_entries,
               {ranks.rows, THREADS, (op->selection.cols + 1) * SHORTLIST_BYTES}, *op, ranks);
        row += ranks.rows;
    }
}
