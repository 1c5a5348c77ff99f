/* The CPU back end's state: its memory and its threads.
 *
 * Operations run at once, on the back end's gang. Tensors of every kind hold four-byte
 * items, and floats are stored already rounded to their kind. A task is always a whole number of
 * outputs, so the number of threads cannot change a result.
 */
#pragma once

#include "backend/backend.h"
#include "backend/cpu/kernels/kernels.h"

/* What each thread has for itself. Pages that no task touches cost nothing. */
#define FB_CPU_SCRATCH_BYTES ((size_t)24 << 20)

/* The longest row of a matrix. */
#define FB_CPU_MAX_COLS 65536

typedef struct fb_cpu_queue fb_cpu_queue;

typedef struct {
    fb_backend backend; /* First, so that the two convert. */
    const fb_cpu_path *path;
    const fb_cpu_kernels *kernels;
    int32_t threads;

    fb_status status; /* The first failure, which lasts. */
    fb_error error;

    void **allocations;
    size_t allocation_count;

    uint8_t *scratch, *workspace, *staging;
    size_t workspace_bytes, staging_bytes, staged_bytes;
    bool finished; /* Nothing has been staged since the last `finish`. */
    uint64_t transfers;
    fb_cpu_queue *queue;

    bool profiling;
    fb_profile_line profile[24];
    int32_t profile_count;
} fb_cpu;

/* Aligned to a cache line, and freed with the back end. NULL after any failure. */
void *fb_cpu_alloc(fb_cpu *cpu, size_t bytes);

/* The same on huge pages, for memory that will all be used. */
void *fb_cpu_alloc_huge(fb_cpu *cpu, size_t bytes);

void fb_cpu_free_all(fb_cpu *cpu);

/* Takes an aligned piece from the front of scratch or workspace. */
static inline void *fb_cpu_take(uint8_t **memory, size_t bytes)
{
    void *piece = *memory;

    *memory += (bytes + 63) / 64 * 64;
    return piece;
}

typedef void fb_cpu_task(const fb_cpu *cpu, const void *context, int64_t index, uint8_t *scratch);

/* Runs tasks [0, count) in any order. `cost` is their total, roughly in multiply-adds of a product:
 * too little is not worth waking the threads for. */
void fb_cpu_run(const fb_cpu *cpu, fb_cpu_task *task, const void *context, int64_t count,
                int64_t cost);

/* Whether the thread with this scratch memory, which is running a task, will probably run the one
 * after it next. */
bool fb_cpu_task_is_followed(const fb_cpu *cpu, int64_t index, const uint8_t *scratch);

/* The cost of one item in a pass over a row, or of reading one weight from memory. */
#define FB_CPU_ITEM_COST 16

static inline float *fb_cpu_row(fb_tensor tensor, int64_t row)
{
    return (float *)tensor.data + row * tensor.stride;
}

static inline int32_t *fb_cpu_integers(fb_tensor tensor, int64_t row)
{
    return (int32_t *)tensor.data + row * tensor.stride;
}
