#pragma once

#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The GPUs that CUDA shows this process. 0 if it cannot say: opening one then gives the reason. */
int32_t fb_gpu_count(void);

#ifdef __cplusplus
}
#endif
