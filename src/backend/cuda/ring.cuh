/* The pipeline of a product: one thread fills a ring of stages in shared memory with weights and
 * rows, a block of K at a time, and warpgroups drain it. */
#pragma once

#include "backend/cuda/hopper.cuh"
#include "backend/cuda/kernel.cuh"

namespace fb
{

/* A product leaves some shared memory free, so that the short kernels around it fit beside it. */
constexpr int PRODUCT_SHARED_BYTES = 218 * 1024;

struct RingBarriers {
    static constexpr int MAX_STAGES = 32;

    Barrier full[MAX_STAGES], empty[MAX_STAGES];

    /* The whole block calls it. */
    __device__ void init(int draining_warps)
    {
        if (threadIdx.x < MAX_STAGES) {
            full[threadIdx.x].init(1);
            empty[threadIdx.x].init(draining_warps);
            fence_async_proxy();
        }
        __syncthreads();
    }
};

/* One party's place in the ring. */
struct Ring {
    RingBarriers &barriers;
    int stages;
    int stage = 0;
    uint32_t lap = 0;

    __device__ void advance()
    {
        if (++stage == stages) {
            stage = 0;
            lap ^= 1;
        }
    }

    __device__ void wait_until_full() const
    {
        barriers.full[stage].wait(lap);
    }

    /* Every draining warp calls it, once it has finished with that stage. */
    __device__ void free(int used_stage) const
    {
        if (threadIdx.x % 32 == 0)
            barriers.empty[used_stage].arrive();
    }
};

/* Runs in one thread. A Cursor walks through the block's stages: done, next, bytes, fetch_weights,
 * prefetch_weights and fetch_rows. Weights do not depend on the kernel before, so a whole ring of
 * them, and `ahead` more stages into L2, are on their way before it ends. */
template <typename Cursor>
__device__ inline void fill(Turn turn, Ring ring, Cursor cursor, int ahead)
{
    Cursor early = cursor;

    for (int stage = 0; stage < ring.stages && !early.done(); stage++, early.next()) {
        ring.barriers.full[stage].arrive_expecting(early.bytes());
        early.fetch_weights(stage, ring.barriers.full[stage]);
    }
    for (int stage = 0; stage < ahead && !early.done(); stage++, early.next())
        early.prefetch_weights();
    turn.wait();
    for (int stage = 0; stage < ring.stages && !cursor.done(); stage++, cursor.next())
        cursor.fetch_rows(stage, ring.barriers.full[stage]);
    for (; !cursor.done(); ring.advance(), cursor.next()) {
        Barrier &full = ring.barriers.full[ring.stage];

        ring.barriers.empty[ring.stage].wait(ring.lap);
        full.arrive_expecting(cursor.bytes());
        cursor.fetch_weights(ring.stage, full);
        cursor.fetch_rows(ring.stage, full);
    }
}

} // namespace fb
