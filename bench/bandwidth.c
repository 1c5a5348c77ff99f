/* Prints how fast the threads read memory, in GB/s: the best of several passes over 2 GiB of huge
 * pages, in one or four streams a thread, with and without fetching ahead.
 *
 *     cc -O3 -march=native -fopenmp bench/bandwidth.c -o build/bandwidth && build/bandwidth
 */
#include <omp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define BYTES ((size_t)2 << 30)
#define AHEAD_LINES 128
#define PASSES 16

typedef uint64_t line __attribute__((vector_size(64)));

static double read_seconds(const line *lines, size_t streams, int fetch, uint64_t *checksum)
{
    size_t length = BYTES / sizeof *lines / streams;
    double start = omp_get_wtime();
    uint64_t total = 0;

#pragma omp parallel reduction(+ : total)
    {
        line sum = {0};

#pragma omp for schedule(static)
        for (size_t i = 0; i < length; i++) {
            for (const line *at = lines + i; at < lines + streams * length; at += length) {
                if (fetch)
                    __builtin_prefetch(at + AHEAD_LINES, 0, 2);
                sum += *at;
            }
        }
        for (int i = 0; i < 8; i++)
            total += sum[i];
    }
    *checksum = total;
    return omp_get_wtime() - start;
}

int main(void)
{
    size_t count = BYTES / sizeof(line), alignment = (size_t)2 << 20;
    line *lines = aligned_alloc(alignment, BYTES + alignment);
    double best = 1e9;

    if (!lines)
        return EXIT_FAILURE;
    madvise(lines, BYTES, MADV_HUGEPAGE);
#pragma omp parallel for schedule(static)
    for (size_t i = 0; i < count; i++)
        lines[i] = (line){1};
    for (int pass = 0; pass < PASSES; pass++) {
        uint64_t checksum;
        double seconds = read_seconds(lines, pass & 1 ? 4 : 1, pass & 2, &checksum);

        best = checksum == count && seconds < best ? seconds : best;
    }
    printf("%.1f GB/s on %d threads\n", (double)BYTES / best / 1e9, omp_get_max_threads());
    free(lines);
    return EXIT_SUCCESS;
}
