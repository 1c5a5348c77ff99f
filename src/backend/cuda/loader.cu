#include "backend/cuda/loader.cuh"

#include <cstring>
#include <mutex>
#include <utility>

#include "backend/cuda/device.cuh"
#include "backend/dummy.h"
#include "checkpoint/checkpoint.h"

namespace fb
{

/* One thread copies from the page cache at a fraction of the host link's rate, so many do. Each has
 * two pinned buffers: it fills one while the GPU reads the other. */
struct Loader {
    static constexpr size_t PIECE_BYTES = 2 << 20;

    struct Lane {
        cudaEvent_t read[2];
        int side;
    };

    uint8_t *raw, *pinned;
    size_t raw_bytes;
    std::vector<Lane> lanes; /* By thread. */
};

namespace
{

struct Piece {
    uint8_t *to;
    const uint8_t *from;
    size_t bytes;
    const fb_checkpoint *checkpoint;
};

__global__ void make_dummy(Turn turn, fb_weight w)
{
    auto *words = static_cast<uint32_t *>(const_cast<void *>(w.data));
    size_t first = size_t(blockIdx.x) * blockDim.x + threadIdx.x, step = gridDim.x * blockDim.x;

    turn.wait();
    for (size_t i = first; i < ceil_div(fb_weight_bytes(&w), size_t(4)); i += step)
        words[i] = fb_dummy_word(&w, i);
    for (size_t i = first; i < fb_weight_scale_bytes(&w); i += step)
        const_cast<uint8_t *>(w.scales)[i] = fb_dummy_scale(&w, i);
}

size_t padded(size_t bytes)
{
    return ceil_div(bytes, size_t(256)) * 256;
}

struct Copying {
    Device &d;
    const std::vector<Piece> &pieces;
    std::mutex failing;
};

void copy_piece(void *context, int64_t index, int32_t thread)
{
    auto &[d, pieces, failing] = *static_cast<Copying *>(context);
    const Piece &piece = pieces[index];
    Loader::Lane &lane = d.loader->lanes[thread];
    uint8_t *buffer = d.loader->pinned + (2 * thread + (lane.side ^= 1)) * Loader::PIECE_BYTES;
    cudaEvent_t &read = lane.read[lane.side];
    fb_status status = FB_OK;
    fb_error err;
    cudaError_t result = cudaSetDevice(d.index);

    if (!result)
        result = read ? cudaEventSynchronize(read)
                      : cudaEventCreateWithFlags(&read, cudaEventDisableTiming);
    if (piece.checkpoint)
        status = fb_checkpoint_read(piece.checkpoint, buffer, piece.from, piece.bytes, &err);
    else
        memcpy(buffer, piece.from, piece.bytes);
    if (!result)
        result = cudaMemcpyAsync(piece.to, buffer, piece.bytes, cudaMemcpyHostToDevice, d.stream);
    if (!result)
        result = cudaEventRecord(read, d.stream);

    std::lock_guard lock(failing);
    if (status != FB_OK)
        fail(d, status, "%s", err.message);
    check(d, result, "loading weights");
}

void copy_pieces(Device &d, Loader &loader, const std::vector<Piece> &pieces)
{
    Copying copying{d, pieces, {}};

    if (const Piece &only = pieces[0]; pieces.size() == 1) { /* Not worth pinning memory for. */
        check(d, cudaMemcpyAsync(only.to, only.from, only.bytes, cudaMemcpyHostToDevice, d.stream),
              "loading weights");
        return;
    }
    loader.lanes.resize(d.threads);
    if (loader.pinned ||
        check(d, cudaMallocHost(&loader.pinned, 2 * d.threads * Loader::PIECE_BYTES),
              "pinning host memory"))
        fb_gang_run(d.gang, copy_piece, &copying, int64_t(pieces.size()), true);
}

} // namespace

bool load(Device &d, fb_weight *weights, int count)
{
    std::vector<Piece> pieces;
    size_t total = 0;

    if (d.status != FB_OK)
        return false;
    if (!d.loader)
        d.loader = new Loader();
    Loader &loader = *d.loader;
    for (int i = 0; i < count; i++)
        total += padded(fb_weight_bytes(&weights[i])) + padded(fb_weight_scale_bytes(&weights[i]));
    if (total > loader.raw_bytes) {
        cudaFree(loader.raw);
        loader.raw = nullptr;
        loader.raw_bytes = total;
        if (!check(d, cudaMalloc(&loader.raw, total), "allocating room to load weights"))
            return false;
    }

    uint8_t *to = loader.raw;
    auto place = [&](const fb_weight *w, const void *from, size_t bytes) {
        for (size_t at = 0; from && at < bytes; at += Loader::PIECE_BYTES)
            pieces.push_back({to + at, static_cast<const uint8_t *>(from) + at,
                              std::min(Loader::PIECE_BYTES, bytes - at), w->checkpoint});
        return std::exchange(to, to + padded(bytes));
    };
    for (fb_weight *w = weights; w < weights + count; w++) {
        bool dummy = !w->data;

        w->data = place(w, w->data, fb_weight_bytes(w));
        w->scales = place(w, w->scales, fb_weight_scale_bytes(w));
        if (dummy && w->rows)
            launch(d, "dummy weights", make_dummy, {8 * d.sm_count, 256}, *w);
    }
    if (!pieces.empty())
        copy_pieces(d, loader, pieces);
    return d.status == FB_OK;
}

void close_loader(Device &d)
{
    if (!d.loader)
        return;
    cudaFree(d.loader->raw);
    cudaFreeHost(d.loader->pinned);
    for (const Loader::Lane &lane : d.loader->lanes)
        for (cudaEvent_t event : lane.read)
            if (event)
                cudaEventDestroy(event);
    delete std::exchange(d.loader, nullptr);
}

} // namespace fb
