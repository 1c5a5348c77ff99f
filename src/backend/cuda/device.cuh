/* The CUDA back end's host side: the device's state, and launching a kernel on it. */
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cassert>
#include <optional>
#include <vector>

#include "backend/cuda/gpus.h"
#include "backend/cuda/kernel.cuh"
#include "base/workers.h"

namespace fb
{

struct Loader;
struct Offload;

/* Whom a kernel gave up waiting for. Zeroed, nobody. */
struct Lateness {
    int rank_after; /* The rank, plus one. */
    float seconds;
};

struct Device : fb_backend, fb_gpu_limits {
    int index;
    int threads;         /* Its gang's. */
    int shared_percent;  /* How much of a multiprocessor's most shared memory kernels ask for. */
    cudaStream_t stream; /* The queue of operations. */

    /* Any operation's scratch, until the next operation has passed its wait. */
    uint8_t *workspace;
    size_t workspace_bytes;
    /* ZEROED_WORDS of counters. Whoever uses them leaves them zero for the next kernel. */
    static constexpr int ZEROED_WORDS = 1 << 16;
    uint32_t *zeroed;

    /* Set while the latest kernel in the queue is a product (see Turn): to its output, or to NULL
     * if it has several. */
    std::optional<const void *> being_multiplied;

    Lateness *late, *late_on_host;

    fb_status status; /* The first failure, and its message. */
    fb_error error;

    std::vector<void *> device_memory, pinned_memory, host_memory;
    std::vector<std::pair<void *, size_t>> pinned_pages;
    Loader *loader;
    Offload *offload; /* NULL if all experts are resident. */
    fb_workers *crew; /* While weights load. */
    std::vector<Device *> workers;

    cudaStream_t upload_stream;
    cudaEvent_t uploaded;
    uint8_t *staging, *staging_mirror;
    size_t staging_bytes, staged_bytes;

    static constexpr int TRANSFER_EVENTS = 1024;
    cudaStream_t transfer_stream;
    cudaEvent_t transfer_events[TRANSFER_EVENTS];
    uint64_t transfers;

    static constexpr int KERNEL_SLOTS = 509;
    const void *prepared[KERNEL_SLOTS]; /* A hash set of the kernels launched so far. */

    static constexpr int MAX_STAMPS = 1 << 17;
    uint64_t *stamps; /* While profiling: when each kernel's turn came. */
    std::vector<const char *> stamp_names;
    bool profiling;
};

inline Device &device(fb_backend *backend)
{
    return *static_cast<Device *>(backend);
}

fb_status open_device(fb_gpu_limits, int threads, fb_backend **out, fb_error *err);

/* Records the first failure. `check` returns whether all is still well. */
void fail(Device &, fb_status, const char *format, ...) __attribute__((format(printf, 3, 4)));
bool check(Device &, cudaError_t result, const char *what);

/* Whether a queue has passed the event. True after a failure too, so that nobody waits for ever. */
bool has_happened(Device &, cudaEvent_t, bool wait, const char *what);

/* Device memory that lasts as long as the back end. NULL after a failure. */
template <typename T>
T *allocate(Device &d, size_t count)
{
    return static_cast<T *>(d.alloc(&d, count * sizeof(T)));
}

/* A copy in host memory that lasts as long as the back end. NULL after a failure. */
template <typename T>
T *keep(Device &d, const T &value)
{
    T *copy = d.status == FB_OK ? static_cast<T *>(malloc(sizeof(T))) : nullptr;

    if (!copy) {
        fail(d, FB_NO_MEMORY, "no host memory for the CUDA back end");
        return nullptr;
    }
    d.host_memory.push_back(copy);
    return &(*copy = value);
}

/* Blocking copies, in the queue's order, for set-up and tests. They wait for the queue first: a
 * copy of pageable memory that waits holds up other threads' copies. */
template <typename T>
void download(Device &d, T *to, const T *from, size_t count)
{
    check(d, cudaStreamSynchronize(d.stream), "reading back");
    d.download(&d, to, from, count * sizeof(T));
    check(d, cudaStreamSynchronize(d.stream), "reading back");
}

template <typename T>
void upload(Device &d, T *to, const T *from, size_t count)
{
    if (check(d, cudaStreamSynchronize(d.stream), "writing"))
        check(d, cudaMemcpyAsync(to, from, count * sizeof(T), cudaMemcpyDefault, d.stream),
              "writing");
    check(d, cudaStreamSynchronize(d.stream), "writing");
}

/* Hands out the workspace, a piece at a time. */
struct Scratch {
    Device &d;
    size_t used = 0;

    template <typename T>
    T *take(size_t count)
    {
        size_t at = used;

        used += ceil_div(count * sizeof(T), size_t(1024)) * 1024;
        if (used > d.workspace_bytes)
            fail(d, FB_NO_MEMORY, "an operation needs more than the %zu bytes of workspace",
                 d.workspace_bytes);
        return reinterpret_cast<T *>(d.workspace + at);
    }

    size_t left() const
    {
        return d.workspace_bytes - std::min(used, d.workspace_bytes);
    }
};

struct Grid {
    dim3 blocks, threads;
    int shared_bytes = 0;
    dim3 cluster = 1;
    bool together =
        false; /* Whether its blocks wait for each other, so that all must run at once. */
};

Turn next_turn(Device &, const char *name);
void launch_untyped(Device &, const char *name, const void *kernel, const Grid &, void **args);

template <typename T>
struct Exactly {
    using type = T;
};

/* Queues a kernel, which may start before the last one ends: see Turn. `name` is its line in a
 * profile. An empty grid launches nothing. */
template <typename... Params>
void launch(Device &d, const char *name, void (*kernel)(Turn, Params...), const Grid &grid,
            typename Exactly<Params>::type... args)
{
    if (d.status != FB_OK || !grid.blocks.x || !grid.blocks.y || !grid.blocks.z)
        return;
    Turn turn = next_turn(d, name);
    void *pointers[] = {&turn, &args...};

    launch_untyped(d, name, reinterpret_cast<const void *>(kernel), grid, pointers);
}

/* While a profile is being taken, names the time until the next kernel. */
void mark_profile(Device &, const char *name);

decltype(fb_cuda_open_wire) open_wire;

/* The members of fb_backend that have files of their own. */
const float *make_vector(fb_backend *, const fb_weight *);
const fb_matrix *make_matrix(fb_backend *, const fb_matrix_spec *);
const fb_experts *make_experts(fb_backend *, const fb_experts_spec *);
void write_tensor(fb_backend *, fb_tensor, int32_t rows, const void *values);
void read_tensor(fb_backend *, fb_tensor, int32_t rows, void *values);
void scramble(fb_backend *, fb_cache, fb_entry_kind, int32_t pages, int32_t entries, uint64_t seed);
int32_t profile(fb_backend *, fb_profile_line *lines, int32_t capacity);
void embed(fb_backend *, const fb_embed_op *);
void products(fb_backend *, const fb_product *, int32_t count);
void norm(fb_backend *, const fb_norm_op *);
void mix(fb_backend *, const fb_mix_op *);
void unpack(fb_backend *, const fb_unpack_op *);
void engram(fb_backend *, const fb_engram_op *);
void latents(fb_backend *, const fb_latents_op *);
void compress(fb_backend *, const fb_compress_op *);
void index_keys(fb_backend *, const fb_index_keys_op *);
void select(fb_backend *, const fb_select_op *);
void attend(fb_backend *, const fb_attend_op *);
void moe(fb_backend *, const fb_moe_op *);
void foresee(fb_backend *, const fb_experts *);
void dense_attend(fb_backend *, const fb_dense_attend_op *);
void sample(fb_backend *, const fb_sample_op *);
void patches(fb_backend *, const fb_patches_op *);
void gather(fb_backend *, const fb_gather_op *);
void gelu(fb_backend *, const fb_gelu_op *);

} // namespace fb
