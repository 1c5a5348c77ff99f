/* Between the choice of a GPU's code, and that code. */
#pragma once

#include "backend/backend.h"

/* What the code may use of a GPU. A proxy build can make it less than the GPU has. */
typedef struct {
    int sm_count;
    int shared_bytes; /* The most that a block may have. */
} fb_gpu_limits;

/* The back end as compiled for one chip. */
typedef struct {
    int chip; /* Its compute capability, times ten. */
    fb_status (*open)(fb_gpu_limits limits, int threads, fb_backend **out, fb_error *err);
    __typeof__(fb_cuda_open_wire) *open_wire;
} fb_cuda_build;
