#include "backend/backend.h"
#include "backend/gpu_count.h"
#include "base/error.h"

static fb_status refuse(fb_error *err)
{
    return fb_fail(err, FB_DEVICE, "this build has no CUDA: build again with nvcc on the PATH");
}

fb_status fb_cuda_open(fb_backend **out, fb_error *err)
{
    *out = NULL;
    return refuse(err);
}

int32_t fb_gpu_count(void)
{
    return 0;
}

fb_status fb_cuda_survey(int32_t count, bool *peers, fb_error *err)
{
    (void)count;
    *peers = false;
    return refuse(err);
}

fb_status fb_cuda_open_among(int32_t index, int32_t peers, fb_backend **out, fb_error *err)
{
    (void)index, (void)peers;
    return fb_cuda_open(out, err);
}

fb_status fb_cuda_open_wire(fb_backend *backend, int32_t rank, int32_t ranks,
                            bool (*share)(void *context, void *table, size_t row_bytes),
                            void *context, fb_wire **out, fb_error *err)
{
    (void)backend, (void)rank, (void)ranks, (void)share, (void)context;
    *out = NULL;
    return refuse(err);
}
