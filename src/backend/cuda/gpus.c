/* Finds the GPUs, and opens one with the code that was compiled for it. */
#include "backend/cuda/gpus.h"

#include <cuda_runtime_api.h>
#include <stdlib.h>

#include "backend/gpu_count.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/system.h"

#define DECLARE(chip) extern const fb_cuda_build fb_cuda_sm##chip;
#define ADDRESS(chip) &fb_cuda_sm##chip,
#define NAME(chip) " " #chip

FB_CHIPS(DECLARE)
static const fb_cuda_build *const builds[] = {FB_CHIPS(ADDRESS)}; /* Ascending. */

enum { OLDEST_CHIP = 80, NEWEST_CHIP = 121, THREADS_BESIDE_GPU = 8 };

/* FINBACK_PROXY=CHIP[,MULTIPROCESSORS] makes an H100 stand in for another GPU. */
static fb_status stand_in(int *chip, fb_gpu_limits *limits, fb_error *err)
{
    const char *text = getenv("FINBACK_PROXY");
    char *end;

    if (!text)
        return FB_OK;
    long named = strtol(text, &end, 10);
    long sm_count = *end == ',' ? strtol(end + 1, &end, 10) : limits->sm_count;
    if (*end || named < OLDEST_CHIP || named > NEWEST_CHIP || sm_count < 2 ||
        sm_count > limits->sm_count)
        return fb_fail(err, FB_INVALID,
                       "FINBACK_PROXY must be a chip from %d to %d, and then perhaps a comma and 2 "
                       "to %d multiprocessors, such as 89,24",
                       OLDEST_CHIP, NEWEST_CHIP, limits->sm_count);
    int kilobytes = named == 80 || named == 87 ? 163 : named >= 90 && named < 120 ? 227 : 99;
    *chip = (int)named;
    *limits = (fb_gpu_limits){(int)sm_count, kilobytes * 1024};
    return FB_OK;
}

/* For the calling thread's GPU. Machine code also runs on later chips of its major version. */
static fb_status choose(const fb_cuda_build **out, fb_gpu_limits *limits, fb_error *err)
{
    struct cudaDeviceProp gpu;
    int index;
    cudaError_t result = cudaGetDevice(&index);

    *out = NULL;
    if (result != cudaSuccess || (result = cudaGetDeviceProperties(&gpu, index)) != cudaSuccess)
        return fb_fail(err, FB_DEVICE, "GPU: opening it: %s", cudaGetErrorString(result));
    int chip = 10 * gpu.major + gpu.minor;
    *limits = (fb_gpu_limits){gpu.multiProcessorCount, (int)gpu.sharedMemPerBlockOptin};
    if (chip < OLDEST_CHIP || chip > NEWEST_CHIP)
        return fb_fail(err, FB_DEVICE,
                       "%.64s has compute capability %d.%d, and the CUDA back end needs 8.0 (A100, "
                       "RTX 30) to 12.1; --device cpu runs without it",
                       gpu.name, gpu.major, gpu.minor);
    if (FB_PROXY && chip != 90)
        return fb_fail(err, FB_DEVICE, "a FINBACK_CUDA_PROXY build needs an H100, not %.64s",
                       gpu.name);
    if (FB_PROXY && stand_in(&chip, limits, err) != FB_OK)
        return FB_INVALID;
    for (size_t i = 0; i < FB_COUNT(builds); i++)
        if (builds[i]->chip / 10 == chip / 10 && builds[i]->chip <= chip)
            *out = builds[i];
    if (!*out)
        return fb_fail(err, FB_DEVICE,
                       "%.64s needs code for SM%d, and this build has only%s: build again with "
                       "-DFINBACK_CUDA_ARCHS=%d",
                       gpu.name, chip, FB_CHIPS(NAME), chip);
    return FB_OK;
}

fb_status fb_cuda_open(fb_backend **out, fb_error *err)
{
    const fb_cuda_build *build;
    fb_gpu_limits limits;
    fb_status status = choose(&build, &limits, err);
    int cpus = fb_system_resources().cpus;

    *out = NULL;
    return build ? build->open(limits, FB_MIN(cpus, THREADS_BESIDE_GPU), out, err) : status;
}

fb_status fb_cuda_open_wire(fb_backend *backend, int32_t rank, int32_t ranks,
                            bool (*share)(void *context, void *table, size_t row_bytes),
                            void *context, fb_wire **out, fb_error *err)
{
    const fb_cuda_build *build;
    fb_gpu_limits limits;
    fb_status status = choose(&build, &limits, err);

    *out = NULL;
    return build ? build->open_wire(backend, rank, ranks, share, context, out, err) : status;
}

int32_t fb_gpu_count(void)
{
    int visible = 0;

    return cudaGetDeviceCount(&visible) == cudaSuccess ? visible : 0;
}

fb_status fb_cuda_survey(int32_t count, bool *peers, fb_error *err)
{
    int visible = 0;
    cudaError_t result = cudaGetDeviceCount(&visible);

    *peers = true;
    if (result != cudaSuccess)
        return fb_fail(err, FB_DEVICE, "GPU: counting them: %s", cudaGetErrorString(result));
    if (visible < count)
        return fb_fail(err, FB_INVALID, "this machine needs %d GPUs, and sees %d", count, visible);
    for (int pair = 0, reaches; pair < count * count; pair++)
        if (pair / count != pair % count)
            *peers &=
                cudaDeviceCanAccessPeer(&reaches, pair / count, pair % count) == cudaSuccess &&
                reaches;
    return FB_OK;
}

fb_status fb_cuda_open_among(int32_t index, int32_t peers, fb_backend **out, fb_error *err)
{
    cudaError_t result = cudaSetDevice(index);

    for (int peer = 0; result == cudaSuccess && peer < peers; peer++) {
        result = peer == index ? cudaSuccess : cudaDeviceEnablePeerAccess(peer, 0);
        if (result == cudaErrorPeerAccessAlreadyEnabled) {
            cudaGetLastError();
            result = cudaSuccess;
        }
    }
    *out = NULL;
    return result == cudaSuccess ? fb_cuda_open(out, err)
                                 : fb_fail(err, FB_DEVICE, "GPU %d: opening it: %s", index,
                                           cudaGetErrorString(result));
}
