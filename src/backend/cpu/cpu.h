/* Ways to open the CPU back end that only tests and benchmarks need. Everything else calls
 * fb_cpu_open. */
#pragma once

#include "backend/backend.h"

/* The index-th instruction path that this machine can run, best first; NULL past the last. */
const char *fb_cpu_path_name(int32_t index);

fb_status fb_cpu_open_path(const char *path, int32_t threads, fb_backend **out, fb_error *err);

/* In the library fb_cpu_plain: fp32 throughout, with every bf() and quantiser left out, and cache
 * entries of floats. */
__attribute__((visibility("default"))) fb_status fb_cpu_plain_open(int32_t threads,
                                                                   fb_backend **out, fb_error *err);
