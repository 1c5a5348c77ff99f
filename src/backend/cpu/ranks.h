/* Selection without sorting, for the router, the indexer and the sampler. Ranks are fb_rank's. */
#pragma once

#include "backend/sampling.h"

/* The rank of the last item in the shortest run from the top that weighs `target`, or 0 if they all
 * weigh less. Without weights, each item weighs 1. `scratch` holds `count` integers. */
uint64_t fb_cpu_cut(const float *values, const uint32_t *weights, int32_t count, uint64_t target,
                    int32_t *scratch);

/* Writes the indices of the `wanted` best, ascending. */
void fb_cpu_top_set(const float *values, int32_t count, int32_t wanted, int32_t *indices,
                    int32_t *scratch);

/* Writes the ranks of a few of the best, best first, and zeros where the items run out. */
void fb_cpu_top_list(const float *values, int32_t count, int32_t wanted, uint64_t *ranks);
