/* Hopper's barriers and copy engine. */
#pragma once

#include <cuda.h>

#include "backend/cuda/wgmma.cuh"

namespace fb
{

__device__ inline uint32_t shared_address(const void *pointer)
{
    return uint32_t(__cvta_generic_to_shared(pointer));
}

/* The warp's index, in a form that the compiler knows to be the same in all its lanes. */
__device__ inline int warp_index()
{
    return __shfl_sync(0xFFFFFFFF, int(threadIdx.x / 32), 0);
}

/* threadIdx.x, read anew. Otherwise every address that an epilogue derives from it is worked out
 * once, and holds a register through the products. */
__device__ inline int thread_again()
{
    int thread;

    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
    return thread;
}

/* True in one lane of a warp, all of which call it. */
__device__ inline bool elect_one()
{
    uint32_t elected;

    asm volatile("{ .reg .pred p; elect.sync _|p, 0xFFFFFFFF; selp.u32 %0, 1, 0, p; }"
                 : "=r"(elected));
    return elected;
}

/* The same place in the shared memory of the cluster's block `rank`. */
__device__ inline uint32_t address_in_block(const void *pointer, int rank)
{
    uint32_t address;

    asm("mapa.shared::cluster.u32 %0, %1, %2;"
        : "=r"(address)
        : "r"(shared_address(pointer)), "r"(rank));
    return address;
}

/* The two halves of a barrier among all of a cluster's threads that have not ended. It orders no
 * memory accesses but the init of barriers. */
__device__ inline void cluster_arrive()
{
    asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;" ::
                     : "memory");
}

__device__ inline void cluster_wait()
{
    asm volatile("barrier.cluster.wait;" ::: "memory");
}

/* A barrier in shared memory. A phase ends when all its arrivals and expected bytes have come. */
struct Barrier {
    uint64_t word;

    __device__ void init(int arrivals)
    {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                     "r"(arrivals));
    }

    __device__ void arrive()
    {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this))
                     : "memory");
    }

    __device__ void arrive_in_block(int rank)
    {
        asm volatile(
            "mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(this, rank))
            : "memory");
    }

    __device__ void arrive_expecting(uint32_t bytes)
    {
        asm volatile(
            "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
            "r"(bytes)
            : "memory");
    }

    __device__ bool has_ended(uint32_t parity)
    {
        uint32_t ended;

        asm volatile("{ .reg .pred p; mbarrier.test_wait.parity.shared::cta.b64 p, [%1], %2; "
                     "selp.u32 %0, 1, 0, p; }"
                     : "=r"(ended)
                     : "r"(shared_address(this)), "r"(parity)
                     : "memory");
        return ended;
    }

    /* Returns whether the phase ended in time. */
    __device__ bool wait_for(uint32_t parity, uint32_t cycles)
    {
        for (uint32_t start = clock(); !has_ended(parity);)
            if (uint32_t(clock()) - start > cycles)
                return false;
        return true;
    }

    /* Returns once the phase of this parity has ended. A new barrier lets parity 1 through. */
    __device__ void wait(uint32_t parity)
    {
        asm volatile("{ .reg .pred done; again:"
                     "mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
                     "@!done bra again; }" ::"r"(shared_address(this)),
                     "r"(parity)
                     : "memory");
    }
};

/* Makes this thread's writes to shared memory, barriers' init included, visible to the copy engine
 * and the tensor cores. A barrier between the threads must follow. */
__device__ inline void fence_async_proxy()
{
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

/* How long L2 should keep what a copy reads. */
enum class Keep : uint64_t { NORMALLY = 0x1000000000000000, BRIEFLY = 0x12F0000000000000 };

/* Addresses and sizes are multiples of 16. */
__device__ inline void copy_bulk(uint32_t to, const void *from, uint32_t bytes, Barrier &done,
                                 Keep keep = Keep::NORMALLY)
{
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
                 " [%0], [%1], %2, [%3], %4;" ::"r"(to),
                 "l"(from), "r"(bytes), "r"(shared_address(&done)), "l"(uint64_t(keep))
                 : "memory");
}

__device__ inline void copy_box(uint32_t to, const CUtensorMap &map, int column, int row,
                                Barrier &done)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0], [%1, {%2, %3}], [%4];" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done))
                 : "memory");
}

/* To the same place, and the same barrier, in both blocks of a cluster. */
__device__ inline void copy_box_to_pair(uint32_t to, const CUtensorMap &map, int column, int row,
                                        Barrier &done)
{
    asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                 ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(to),
                 "l"(&map), "r"(column), "r"(row), "r"(shared_address(&done)), "h"(uint16_t(3))
                 : "memory");
}

/* Writes 16 bytes to the cluster's block `rank`, and counts them on its barrier. */
__device__ inline void send(float4 *to, float4 value, Barrier &done, int rank)
{
    asm volatile("st.async.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [%0], {%1, %2, %3, "
                 "%4}, [%5];" ::"r"(address_in_block(to, rank)),
                 "f"(value.x), "f"(value.y), "f"(value.z), "f"(value.w),
                 "r"(address_in_block(&done, rank))
                 : "memory");
}

__device__ inline void prefetch_map(const CUtensorMap &map)
{
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map));
}

__device__ inline void prefetch_to_l2(const void *from, uint32_t bytes, Keep keep = Keep::NORMALLY)
{
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(from),
                 "r"(bytes), "l"(uint64_t(keep)));
}

__device__ inline void prefetch_to_l1(const void *from)
{
    asm volatile("prefetch.global.L1 [%0];" ::"l"(from));
}

/* A barrier among some of a block's warps. Id 0 is __syncthreads'. */
__device__ inline void sync_threads(int id, int threads)
{
    asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

/* Moves registers between a block's warpgroups. All four warps call it. */
template <int COUNT>
__device__ inline void give_registers()
{
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

template <int COUNT>
__device__ inline void take_registers()
{
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
}

struct Device;

/* A map of a byte matrix, for copying boxes of box_rows by 128 bytes into swizzled tiles. What lies
 * outside the matrix reads as zero. */
CUtensorMap byte_matrix_map(Device &, const void *data, int64_t rows, int64_t row_bytes,
                            int64_t stride_bytes, int box_rows);

} // namespace fb
