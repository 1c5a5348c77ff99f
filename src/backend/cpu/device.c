#include "backend/cpu/device.h"

#include <omp.h>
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

/* The next task of a share, or its end. Looking first spares a finished share's cache line. */
static int64_t claim(fb_cpu_share *share)
{
    if (__atomic_load_n(&share->next, __ATOMIC_RELAXED) >= share->end)
        return share->end;
    return __atomic_fetch_add(&share->next, 1, __ATOMIC_RELAXED);
}

/* Neighbouring tasks read neighbouring weights, so a thread runs its own share in order, and only
 * then helps with the others'. */
void fb_cpu_run(const fb_cpu *cpu, fb_cpu_task *task, const void *context, int64_t count,
                int64_t cost)
{
    if (cpu->threads == 1 || count < 2 || cost < PARALLEL_COST) {
        for (int64_t i = 0; i < count; i++)
            task(cpu, context, i, cpu->scratch);
        return;
    }
    for (int32_t i = 0; i < cpu->threads; i++)
        cpu->shares[i] = (fb_cpu_share){fb_cpu_share_start(cpu, count, i),
                                        fb_cpu_share_start(cpu, count, i + 1)};
#pragma omp parallel num_threads(cpu->threads)
    {
        int32_t thread = omp_get_thread_num();
        uint8_t *scratch = cpu->scratch + thread * FB_CPU_SCRATCH_BYTES;

        for (int32_t i = 0; i < cpu->threads; i++) {
            fb_cpu_share *share = &cpu->shares[(thread + i) % cpu->threads];

            for (int64_t index; (index = claim(share)) < share->end;)
                task(cpu, context, index, scratch);
        }
    }
}
