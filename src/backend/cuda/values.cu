/* Plain values in and out: vectors, and the tensors and caches that tests and benchmarks fill. */
#include "backend/cuda/loader.cuh"
#include "backend/dummy.h"

namespace fb
{
namespace
{

__global__ void widen_vector(Turn turn, fb_weight w, float *out)
{
    int i = blockIdx.x * blockDim.x + threadIdx.x;

    turn.wait();
    if (i < w.rows * w.cols)
        out[i] = w.format == FB_WEIGHT_F32 ? static_cast<const float *>(w.data)[i]
                                           : float(static_cast<const bf16 *>(w.data)[i]);
}

__global__ void fill_pages(Turn turn, fb_cache cache, fb_entry_kind kind, int entries, int words,
                           uint64_t seed)
{
    auto *page = reinterpret_cast<uint32_t *>(cache.base + blockIdx.x * cache.page_bytes);

    turn.wait();
    for (int i = threadIdx.x; i < words; i += blockDim.x)
        page[i] = fb_dummy_entry_word(kind, entries, seed, blockIdx.x, i);
}

void copy_rows(Device &d, fb_tensor t, int rows, void *host, cudaMemcpyKind direction)
{
    size_t width = size_t(t.cols) * t.item_bytes, pitch = t.stride * t.item_bytes;
    bool in = direction == cudaMemcpyHostToDevice;

    if (d.status == FB_OK)
        check(d,
              cudaMemcpy2DAsync(in ? t.data : host, in ? pitch : width, in ? host : t.data,
                                in ? width : pitch, width, rows, direction, d.stream),
              "copying a tensor");
    check(d, cudaStreamSynchronize(d.stream), "copying a tensor");
}

} // namespace

const float *make_vector(fb_backend *backend, const fb_weight *weight)
{
    Device &d = device(backend);
    fb_weight w = *weight;
    float *out = allocate<float>(d, size_t(w.rows) * w.cols);

    if (load(d, &w, 1))
        launch(d, "load", widen_vector, {ceil_div(w.rows * w.cols, 256), 256}, w, out);
    return out;
}

void write_tensor(fb_backend *backend, fb_tensor t, int32_t rows, const void *values)
{
    Device &d = device(backend);
    const auto *in = static_cast<const float *>(values);
    size_t count = size_t(rows) * t.cols, width = t.cols / t.groups;

    if (t.item_bytes == 4)
        return copy_rows(d, t, rows, const_cast<void *>(values), cudaMemcpyHostToDevice);
    std::vector<uint16_t> rounded(count);
    std::transform(in, in + count, rounded.begin(), fb_bf16_encode);
    if (t.kind == FB_BF16)
        return copy_rows(d, t, rows, rounded.data(), cudaMemcpyHostToDevice);

    std::vector<uint8_t> codes(count);
    std::vector<float> scales(count / width);
    for (size_t group = 0; group < scales.size(); group++) {
        float largest = 0;

        for (size_t i = group * width; i < (group + 1) * width; i++)
            largest = std::max(largest, fabsf(fb_bf16_decode(rounded[i])));
        scales[group] = fb_e8m0_decode(fb_q8_scale(largest));
        for (size_t i = group * width; i < (group + 1) * width; i++)
            codes[i] = fb_e4m3_encode(fb_bf16_decode(rounded[i]) / scales[group]);
    }
    upload(d, t.scales, scales.data(), scales.size());
    copy_rows(d, t, rows, codes.data(), cudaMemcpyHostToDevice);
}

void read_tensor(fb_backend *backend, fb_tensor t, int32_t rows, void *values)
{
    Device &d = device(backend);
    auto *out = static_cast<float *>(values);
    size_t count = size_t(rows) * t.cols, width = t.cols / t.groups;

    if (t.item_bytes == 4)
        return copy_rows(d, t, rows, values, cudaMemcpyDeviceToHost);
    if (t.kind == FB_BF16) {
        std::vector<uint16_t> codes(count);

        copy_rows(d, t, rows, codes.data(), cudaMemcpyDeviceToHost);
        std::transform(codes.begin(), codes.end(), out, fb_bf16_decode);
        return;
    }
    std::vector<uint8_t> codes(count);
    std::vector<float> scales(count / width);
    copy_rows(d, t, rows, codes.data(), cudaMemcpyDeviceToHost);
    download(d, scales.data(), t.scales, scales.size());
    for (size_t i = 0; i < count; i++)
        out[i] = fb_e4m3_decode(codes[i]) * scales[i / width];
}

void scramble(fb_backend *backend, fb_cache cache, fb_entry_kind kind, int32_t pages,
              int32_t entries, uint64_t seed)
{
    launch(device(backend), "scramble", fill_pages, {pages, 256}, cache, kind, entries,
           entries * backend->entry_bytes[kind] / 4, seed);
}

} // namespace fb
