#include "base/pages.h"

#include <sys/mman.h>

#include "base/gang.h"
#include "base/numbers.h"
#include "base/system.h"

enum { MOST_THREADS = 32, LEAST_PAGE_BYTES = 4096, PIECE_BYTES = 2 << 20 };

typedef struct {
    volatile char *memory;
    size_t bytes;
} region;

static void touch(void *context, int64_t piece, int32_t thread)
{
    const region *all = context;
    size_t start = piece * PIECE_BYTES, end = FB_MIN(start + PIECE_BYTES, all->bytes);

    (void)thread;
    for (size_t at = start; at < end; at += LEAST_PAGE_BYTES)
        all->memory[at] = 0;
}

/* The kernel zeroes a page when it is first touched, and one thread would take seconds over it. */
void *fb_take_pages(size_t bytes)
{
    char *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    int cpus = fb_system_resources().cpus;
    fb_gang *gang;

    if (memory == MAP_FAILED)
        return NULL;
    madvise(memory, bytes, MADV_HUGEPAGE);
    madvise(memory, bytes, MADV_DONTFORK); /* A fork would copy pinned pages at once. */
    if (fb_gang_open(FB_MIN(cpus, MOST_THREADS), &gang, NULL) != FB_OK) {
        munmap(memory, bytes);
        return NULL;
    }
    fb_gang_run(gang, touch, &(region){memory, bytes}, (int64_t)FB_CEIL_DIV(bytes, PIECE_BYTES),
                true);
    fb_gang_close(gang);
    return memory;
}
