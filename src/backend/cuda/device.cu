/* Opening the GPU, and its memory, queues and failures. */
#include <sys/mman.h>

#include <cstdarg>
#include <cstdio>
#include <cstring>
#include <new>

#include "backend/cuda/crew.cuh"
#include "backend/cuda/device.cuh"
#include "backend/cuda/exchange.cuh"
#include "backend/cuda/loader.cuh"
#include "backend/cuda/offload.cuh"
#include "base/error.h"

extern "C" {
#include "base/pages.h"
}

namespace fb
{

void fail(Device &d, fb_status status, const char *format, ...)
{
    va_list args;

    if (d.status != FB_OK)
        return;
    d.status = status;
    va_start(args, format);
    vsnprintf(d.error.message, sizeof d.error.message, format, args);
    va_end(args);
}

bool check(Device &d, cudaError_t result, const char *what)
{
    if (result != cudaSuccess)
        fail(d, result == cudaErrorMemoryAllocation ? FB_NO_MEMORY : FB_DEVICE, "GPU: %s: %s", what,
             cudaGetErrorString(result));
    return d.status == FB_OK;
}

bool has_happened(Device &d, cudaEvent_t event, bool wait, const char *what)
{
    if (d.status != FB_OK)
        return true;
    cudaError_t result = wait ? cudaEventSynchronize(event) : cudaEventQuery(event);
    if (result == cudaErrorNotReady)
        return false;
    check(d, result, what);
    return true;
}

namespace
{

void memory(fb_backend *backend, size_t *free_bytes, size_t *total_bytes)
{
    *free_bytes = *total_bytes = 0;
    check(device(backend), cudaMemGetInfo(free_bytes, total_bytes), "reading its free memory");
}

void *alloc(fb_backend *backend, size_t bytes)
{
    Device &d = device(backend);
    void *memory = nullptr;

    if (d.status == FB_OK &&
        check(d, cudaMalloc(&memory, std::max(bytes, size_t(1))), "allocating memory"))
        d.device_memory.push_back(memory);
    return memory;
}

/* Several times as fast as cudaMallocHost, which also holds up other threads' calls. */
void *pin_pages(Device &d, size_t bytes)
{
    void *memory = fb_take_pages(bytes);

    if (!memory) {
        fail(d, FB_NO_MEMORY, "no host memory for %.1f GB beside the GPU", bytes / 1e9);
    } else if (check(d, cudaHostRegister(memory, bytes, cudaHostRegisterPortable),
                     "pinning host memory")) {
        d.pinned_pages.emplace_back(memory, bytes);
        return memory;
    } else {
        munmap(memory, bytes);
    }
    return nullptr;
}

/* Kernels reach only small allocations by their host addresses, which not every system allows of
 * registered pages. */
void *alloc_host(fb_backend *backend, size_t bytes)
{
    constexpr size_t LARGE_BYTES = 64 << 20;
    Device &d = device(backend);
    void *memory = nullptr;

    if (d.status == FB_OK && bytes >= LARGE_BYTES)
        return pin_pages(d, bytes);
    if (d.status == FB_OK &&
        check(d, cudaMallocHost(&memory, std::max(bytes, size_t(1))), "pinning host memory"))
        d.pinned_memory.push_back(memory);
    return memory;
}

fb_tensor tensor(fb_backend *backend, fb_kind kind, int32_t rows, int32_t cols, int32_t groups)
{
    fb_tensor t = {};

    t.kind = kind;
    t.cols = cols;
    t.item_bytes = kind == FB_Q8 ? 1 : kind == FB_BF16 ? 2 : 4;
    t.groups = std::max(groups, 1);
    t.stride = kind == FB_I32 ? cols : ceil_div(cols * t.item_bytes, 16) * 16 / t.item_bytes;
    if (kind == FB_Q8)
        t.scales = allocate<float>(device(backend), size_t(rows) * t.groups);
    t.data = alloc(backend, size_t(rows) * t.stride * t.item_bytes);
    return t;
}

void reserve(fb_backend *backend, size_t staging_bytes, size_t workspace_bytes)
{
    Device &d = device(backend);

    d.staging = static_cast<uint8_t *>(alloc_host(backend, staging_bytes));
    d.staging_mirror = allocate<uint8_t>(d, staging_bytes);
    d.staging_bytes = staging_bytes;
    d.workspace = allocate<uint8_t>(d, workspace_bytes);
    d.workspace_bytes = workspace_bytes;
}

void *stage(fb_backend *backend, size_t bytes)
{
    Device &d = device(backend);
    size_t at = d.staged_bytes;

    d.staged_bytes += fb_staged_bytes(bytes);
    assert(d.staged_bytes <= d.staging_bytes);
    return d.staging ? d.staging + at : nullptr;
}

/* On a stream of its own, so that the copy runs beside the kernels that are queued already. */
void *upload(fb_backend *backend, void *staged, size_t bytes)
{
    Device &d = device(backend);
    void *mirror = d.staging_mirror + (static_cast<uint8_t *>(staged) - d.staging);

    if (d.status != FB_OK || bytes == 0)
        return mirror;
    check(d, cudaMemcpyAsync(mirror, staged, bytes, cudaMemcpyHostToDevice, d.upload_stream),
          "uploading");
    check(d, cudaEventRecord(d.uploaded, d.upload_stream), "uploading");
    check(d, cudaStreamWaitEvent(d.stream, d.uploaded), "uploading");
    return mirror;
}

void download(fb_backend *backend, void *staged, const void *from, size_t bytes)
{
    Device &d = device(backend);

    mark_profile(d, "download, and the host");
    if (d.status == FB_OK)
        check(d, cudaMemcpyAsync(staged, from, bytes, cudaMemcpyDeviceToHost, d.stream),
              "downloading");
}

bool busy(fb_backend *backend)
{
    return cudaStreamQuery(device(backend).stream) == cudaErrorNotReady;
}

fb_status finish(fb_backend *backend, fb_error *err)
{
    Device &d = device(backend);

    finish_loading(d);
    check(d, cudaStreamSynchronize(d.stream), "running a step");
    check_peers(d);
    close_loader(d);
    settle_offload(d);
    d.staged_bytes = 0;
    return d.status == FB_OK ? FB_OK : fb_fail(err, d.status, "%s", d.error.message);
}

/* Tickets share a ring of events. An overwritten one marks a later copy, which is only cautious. */
uint64_t transfer(fb_backend *backend, void *to, const void *from, size_t bytes)
{
    Device &d = device(backend);
    cudaEvent_t event = d.transfer_events[++d.transfers % Device::TRANSFER_EVENTS];

    if (d.status == FB_OK) {
        check(d, cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, d.transfer_stream), "copying");
        check(d, cudaEventRecord(event, d.transfer_stream), "copying");
    }
    return d.transfers;
}

bool transferred(fb_backend *backend, uint64_t ticket, bool wait)
{
    Device &d = device(backend);

    return ticket == 0 ||
           has_happened(d, d.transfer_events[ticket % Device::TRANSFER_EVENTS], wait, "copying");
}

void close(fb_backend *backend)
{
    Device &d = device(backend);

    finish_loading(d);
    cudaDeviceSynchronize();
    for (Device *worker : d.workers)
        close(worker);
    close_loader(d);
    close_offload(d);
    for (void *memory : d.device_memory)
        cudaFree(memory);
    for (void *memory : d.pinned_memory)
        cudaFreeHost(memory);
    for (auto [memory, bytes] : d.pinned_pages) {
        cudaHostUnregister(memory);
        munmap(memory, bytes);
    }
    for (void *memory : d.host_memory)
        free(memory);
    for (cudaEvent_t event : d.transfer_events)
        if (event)
            cudaEventDestroy(event);
    if (d.uploaded)
        cudaEventDestroy(d.uploaded);
    for (cudaStream_t stream : {d.stream, d.upload_stream, d.transfer_stream})
        if (stream)
            cudaStreamDestroy(stream);
    fb_gang_close(d.gang);
    delete &d;
}

void fill_table(fb_backend &b)
{
    b.entry_bytes[FB_ENTRY_WINDOW] = FB_HEAD_DIM + FB_HEAD_DIM / 32;
    b.entry_bytes[FB_ENTRY_GLOBAL] = FB_HEAD_DIM / 2 + FB_HEAD_DIM / 16;
    b.entry_bytes[FB_ENTRY_KEY] = FB_INDEX_DIM / 2 + FB_INDEX_DIM / 32;
    b.entry_bytes[FB_ENTRY_VALUE] = sizeof(bf16);
    b.close = close;
    b.memory = memory;
    b.alloc = alloc;
    b.alloc_host = alloc_host;
    b.tensor = tensor;
    b.vector = make_vector;
    b.matrix = make_matrix;
    b.experts = make_experts;
    b.reserve = reserve;
    b.stage = stage;
    b.upload = upload;
    b.download = download;
    b.finish = finish;
    b.busy = busy;
    b.transfer = transfer;
    b.transferred = transferred;
    b.write = write_tensor;
    b.read = read_tensor;
    b.scramble = scramble;
    b.profile = profile;
    b.embed = embed;
    b.products = products;
    b.norm = norm;
    b.mix = mix;
    b.unpack = unpack;
    b.engram = engram;
    b.latents = latents;
    b.compress = compress;
    b.index_keys = index_keys;
    b.select = select;
    b.attend = attend;
    b.moe = moe;
    b.foresee = foresee;
    b.dense_attend = dense_attend;
    b.patches = patches;
    b.gather = gather;
    b.gelu = gelu;
    b.sample = sample;
}

void start(Device &d)
{
    cudaDeviceProp properties;

    if (!check(d, cudaGetDevice(&d.index), "opening it") ||
        !check(d, cudaGetDeviceProperties(&properties, d.index), "opening it"))
        return;
    snprintf(d.name, sizeof d.name, "%.127s", properties.name);
    d.integrated = properties.integrated;
    if (chip::WGMMA)
        strcpy(d.numerics, "cuda-wgmma-1");
    else /* Each generation's tensor cores round in their own way. */
        snprintf(d.numerics, sizeof d.numerics, "cuda-mma-%s-sm%d%d-1", chip::FP8 ? "fp8" : "bf16",
                 properties.major, properties.minor);
    d.shared_percent = int(100 * d.shared_bytes / properties.sharedMemPerBlockOptin);
    for (cudaStream_t *stream : {&d.stream, &d.upload_stream, &d.transfer_stream})
        check(d, cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking), "opening it");
    check(d, cudaEventCreateWithFlags(&d.uploaded, cudaEventDisableTiming), "opening it");
    for (cudaEvent_t &event : d.transfer_events)
        check(d, cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "opening it");
    prepare_exchange(d);
    d.zeroed = allocate<uint32_t>(d, Device::ZEROED_WORDS);
    if (d.zeroed)
        check(d, cudaMemsetAsync(d.zeroed, 0, Device::ZEROED_WORDS * sizeof *d.zeroed, d.stream),
              "opening it");
}

} // namespace

fb_status open_device(fb_gpu_limits limits, int threads, fb_backend **out, fb_error *err)
{
    auto *d = new (std::nothrow) Device();

    *out = nullptr;
    if (!d)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the CUDA back end");
    static_cast<fb_gpu_limits &>(*d) = limits;
    fill_table(*d);
    d->threads = threads;
    d->status = fb_gang_open(threads, &d->gang, &d->error);
    start(*d);
    if (d->status != FB_OK) {
        fb_status status = fb_fail(err, d->status, "%s", d->error.message);

        close(d);
        return status;
    }
    *out = d;
    return FB_OK;
}

} // namespace fb

extern "C" const fb_cuda_build FB_BUILD = {FB_CHIP, fb::open_device, fb::open_wire};
