#include "backend/cpu/device.h"

#include <stdlib.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/numbers.h"

#define HUGE_PAGE_BYTES ((size_t)2 << 20)

/* A few microseconds of one core. */
#define PARALLEL_COST (1 << 18)

static void *allocate(fb_cpu *cpu, size_t bytes, size_t alignment)
{
    void **list, *memory = NULL;

    if (cpu->status != FB_OK)
        return NULL;
    list = realloc(cpu->allocations, (cpu->allocation_count + 1) * sizeof *list);
    if (list)
        cpu->allocations = list;
    if (!list || posix_memalign(&memory, alignment, FB_MAX(bytes, 1))) {
        cpu->status =
            fb_fail(&cpu->error, FB_NO_MEMORY, "cpu: no memory for %zu more bytes", bytes);
        return NULL;
    }
    list[cpu->allocation_count++] = memory;
    return memory;
}

void *fb_cpu_alloc(fb_cpu *cpu, size_t bytes)
{
    return allocate(cpu, bytes, 64);
}

void *fb_cpu_alloc_huge(fb_cpu *cpu, size_t bytes)
{
    void *memory;

    if (bytes < HUGE_PAGE_BYTES)
        return fb_cpu_alloc(cpu, bytes);
    memory = allocate(cpu, bytes, HUGE_PAGE_BYTES);
    if (memory)
        madvise(memory, bytes, MADV_HUGEPAGE); /* Only a hint. */
    return memory;
}

void fb_cpu_free_all(fb_cpu *cpu)
{
    for (size_t i = 0; i < cpu->allocation_count; i++)
        free(cpu->allocations[i]);
    free(cpu->allocations);
}

typedef struct {
    const fb_cpu *cpu;
    fb_cpu_task *task;
    const void *context;
} loop;

static void run_task(void *context, int64_t index, int32_t thread)
{
    const loop *all = context;

    all->task(all->cpu, all->context, index, all->cpu->scratch + thread * FB_CPU_SCRATCH_BYTES);
}

void fb_cpu_run(const fb_cpu *cpu, fb_cpu_task *task, const void *context, int64_t count,
                int64_t cost)
{
    fb_gang_run(cpu->backend.gang, run_task, &(loop){cpu, task, context}, count,
                cost >= PARALLEL_COST);
}

bool fb_cpu_task_is_followed(const fb_cpu *cpu, int64_t index, const uint8_t *scratch)
{
    return fb_gang_is_followed(cpu->backend.gang, index,
                               (int32_t)((scratch - cpu->scratch) / FB_CPU_SCRATCH_BYTES));
}
