#include "backend/backend.h"
#include "base/error.h"

fb_status fb_cuda_open(fb_backend **out, fb_error *err)
{
    *out = NULL;
    return fb_fail(err, FB_DEVICE, "this build has no CUDA: build again with nvcc on the PATH");
}
