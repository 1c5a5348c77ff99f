#include "backend/cpu/device.h"

#include <omp.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "base/error.h"
#include "base/numbers.h"

#define HUGE_PAGE_BYTES ((size_t)2 << 20)

/* About ten microseconds of one core. */
#define PARALLEL_COST (1 << 20)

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

void fb_cpu_run(const fb_cpu *cpu, fb_cpu_task *task, const void *context, int64_t count,
                int64_t cost)
{
    /* Neighbouring tasks read neighbouring weights, so a thread takes them in runs. */
    int64_t run = FB_MAX(count / (8 * cpu->threads), 1);

    if (cpu->threads == 1 || count < 2 || cost < PARALLEL_COST) {
        for (int64_t i = 0; i < count; i++)
            task(cpu, context, i, cpu->scratch);
        return;
    }
#pragma omp parallel num_threads(cpu->threads)
    {
        uint8_t *scratch = cpu->scratch + omp_get_thread_num() * FB_CPU_SCRATCH_BYTES;

#pragma omp for schedule(dynamic, run) nowait
        for (int64_t i = 0; i < count; i++)
            task(cpu, context, i, scratch);
    }
}
