/* The operations that `bench kernels` runs. */
#pragma once

#include "backend/fixture/fixture.h"

typedef struct {
    double bytes, fp8_flops, bf16_flops;
} bench_work;

typedef struct {
    const char *name; /* NULL ends the list. */
    fb_fixture_builder *build;
    const void *shape;
    bench_work (*work)(const fb_fixture *, const void *shape); /* Of the batch that it last ran. */
    int32_t most_rows;                                         /* 0 for no limit. */
} bench_kernel;

extern const bench_kernel bench_kernel_list[];
