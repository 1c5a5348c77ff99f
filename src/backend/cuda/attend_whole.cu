/* Sparse attention for many rows: each block takes whole rows, one after another.
 *
 * Shapes  See fb_attend_op and attend.cuh.
 * Launch  One block a multiprocessor, of four warpgroups that form a pipeline over tiles. One
 * widens entries into shared memory, one scores and weighs them, and two mix 256 channels each. The
 *         pipeline runs on from row to row.
 * Order   See attend.cuh.
 * Bound   A tile takes 2,048 cycles of the tensor cores, and about 2,400 of shared memory's port.
 */
#include "backend/cuda/attend.cuh"

namespace fb::attention
{
namespace
{

constexpr int THREADS = 4 * WARPGROUP, SLOTS = MAX_TILES * TILE;
enum { WIDENERS = 1, SCORERS, MIXERS }; /* Barriers among a role's threads. */

using HalfOutput = Output<FB_HEAD_DIM / 16>;

/* Tiles and weights alternate between two stages; `entries` and `largest` alternate by row. */
struct Shared {
    uint8_t queries[TILE_BYTES], tiles[2][TILE_BYTES];
    Weights::Stored weights[2];
    const uint8_t *entries[2][SLOTS];
    HalfOutput::Largest largest[2];
    Barrier widened[2][2], mixed[2][2]; /* For each half of a stage's channels. */
    Barrier weighed[2];
};
static_assert(sizeof(Shared) <= SHARED_BYTES);

__device__ void arrive_as_warp(Barrier &barrier)
{
    __syncwarp();
    if (threadIdx.x % 32 == 0)
        barrier.arrive();
}

/* Finds a row's entries, and asks L2 for them. */
__device__ void locate_row(const fb_attend_op &op, int index, const uint8_t **entries)
{
    constexpr int COUNT = ceil_div(SLOTS, WARPGROUP);
    fb_row row = op.rows.device[index];
    int window_slots = Entries(op, row).window_tiles() * TILE, slots[COUNT];
    const uint8_t *found[COUNT];

#pragma unroll
    for (int i = 0; i < COUNT; i++)
        slots[i] = min(i * WARPGROUP + int(threadIdx.x % WARPGROUP), SLOTS - 1);
    locate(op, row, index, slots, found);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
        entries[slots[i]] = found[i];
    sync_threads(WIDENERS, WARPGROUP);
#pragma unroll
    for (int i = 0; i < COUNT; i++)
#pragma unroll
        for (int at = 0; at < WINDOW_ENTRY_BYTES; at += 128)
            if (at < GLOBAL_ENTRY_BYTES || slots[i] < window_slots)
                asm volatile("prefetch.global.L2 [%0];" ::"l"(found[i] + at));
}

/* A tile's loads start before its stage is free. No earlier: a fence would wait for them. */
template <bool WINDOW>
__device__ void widen_tile(const uint8_t *const *entries, Shared &shared, unsigned step)
{
    HalfTile halves[2];

#pragma unroll
    for (int half = 0; half < 2; half++)
        halves[half].load<WINDOW>(half, [&](int i) { return entries[HalfTile::slot(i)]; });
#pragma unroll
    for (int half = 0; half < 2; half++) {
        shared.mixed[step % 2][half].wait(~step / 2 % 2);
        halves[half].store<WINDOW>(half, shared.tiles[step % 2]);
        fence_async_proxy();
        arrive_as_warp(shared.widened[step % 2][half]);
    }
}

__device__ void widen_tiles(const fb_attend_op &op, Shared &shared)
{
    unsigned step = 0;

    locate_row(op, blockIdx.x, shared.entries[0]);
    for (int index = blockIdx.x, side = 0; index < op.rows.count; index += gridDim.x, side ^= 1) {
        Entries entries(op, op.rows.device[index]);

        for (int tile = 0; tile < entries.tiles(); tile++, step++) {
            if (tile < entries.window_tiles())
                widen_tile<true>(shared.entries[side] + tile * TILE, shared, step);
            else
                widen_tile<false>(shared.entries[side] + tile * TILE, shared, step);
            /* Here both stages are full, and the others are still changing rows. */
            if (tile == min(1, entries.tiles() - 1) && index + gridDim.x < op.rows.count) {
                sync_threads(WIDENERS, WARPGROUP);
                locate_row(op, index + gridDim.x, shared.entries[side ^ 1]);
            }
        }
    }
}

__device__ void weigh_tiles(const fb_attend_op &op, Shared &shared)
{
    unsigned step = 0;

    request_queries(op, blockIdx.x, shared.queries);
    for (int index = blockIdx.x; index < op.rows.count; index += gridDim.x) {
        fb_row row = op.rows.device[index];
        Entries entries(op, row);
        int next = index + gridDim.x;

        rotate_queries(Rope(row.position, op.frequencies), shared.queries);
        sync_threads(SCORERS, WARPGROUP);
        if (next < op.rows.count && threadIdx.x % WARPGROUP == 0)
            prefetch_to_l2(row_of<bf16>(op.queries, next), op.queries.cols * sizeof(bf16));
        for (int tile = 0; tile < entries.tiles(); tile++, step++) {
            Scores scores;
            Weights weights;

#pragma unroll
            for (int half = 0; half < 2; half++) {
                shared.widened[step % 2][half].wait(step / 2 % 2);
                score_half(scores, shared.queries, shared.tiles[step % 2], half);
            }
            wgmma_wait<0>();
            pin(scores);
            weights.weigh(scores, entries.left_at(tile));
            weights.store(shared.weights[step % 2]);
            arrive_as_warp(shared.weighed[step % 2]);
        }
        sync_threads(SCORERS, WARPGROUP);
        if (next < op.rows.count)
            request_queries(op, next, shared.queries);
    }
}

__device__ void mix_tiles(const fb_attend_op &op, Shared &shared, int half)
{
    unsigned step = 0;

    for (int index = blockIdx.x, side = 0; index < op.rows.count; index += gridDim.x, side ^= 1) {
        Mixture<2, 128> mixture;

        for (unsigned end = step + Entries(op, op.rows.device[index]).tiles(); step < end; step++) {
            Weights weights;

            shared.weighed[step % 2].wait(step / 2 % 2);
            weights.load(shared.weights[step % 2]);
            mixture.add(weights, shared.tiles[step % 2] + half * TILE_BYTES / 2);
            arrive_as_warp(shared.mixed[step % 2][half]);
        }
        HalfOutput output(mixture, load_sinks(op), [](int chunk) {
            int offset = chunk_offset(0, chunk / 4, chunk % 4);

            return offset / SLAB_BYTES * 64 + offset % SLAB_BYTES / 2;
        });
        if (half == 1)
            output.rotate(Rope(op.rows.device[index].position, op.frequencies).inverse());
#pragma unroll
        for (int h = 0; h < 2; h++)
            shared.largest[side][head_of(h)][half] = output.largest(h);
        sync_threads(MIXERS, 2 * WARPGROUP);
        output.store(op, index, half, shared.largest[side]);
    }
}

__global__ void __launch_bounds__(THREADS, 1)
    attend_rows(Turn turn, const __grid_constant__ fb_attend_op op, bool early)
{
    extern __shared__ __align__(1024) uint8_t memory[];
    auto &shared = *reinterpret_cast<Shared *>(memory);
    int role = warp_index() / 4;

    turn.release();
    if (threadIdx.x < 4) {
        shared.widened[threadIdx.x / 2][threadIdx.x % 2].init(4);
        shared.mixed[threadIdx.x / 2][threadIdx.x % 2].init(4);
        if (threadIdx.x < 2)
            shared.weighed[threadIdx.x].init(4);
    }
    __syncthreads();
    if (role < 2) {
        take_registers<176>();
        turn.wait();
        mix_tiles(op, shared, role);
    } else if (role == 2) {
        give_registers<64>();
        turn.wait();
        weigh_tiles(op, shared);
    } else {
        give_registers<96>();
        if (!early)
            turn.wait();
        widen_tiles(op, shared);
    }
}

} // namespace

void attend_whole_rows(Device &d, const fb_attend_op &op, bool early)
{
    launch(d, "attend", attend_rows, {std::min(op.rows.count, d.sm_count), THREADS, sizeof(Shared)},
           op, early);
}

} // namespace fb::attention
