/* What the machine offers this process. */
#pragma once

#include <stdint.h>
#include <time.h>

#include "finback.h"

typedef struct {
    int cpus;                        /* The affinity mask, cut to the cgroup's quota; at least 1. */
    uint64_t memory_total_bytes;     /* Installed, cut to the cgroup's limit. */
    uint64_t memory_available_bytes; /* What of that is unused now, or holds only page cache. */
} fb_resources;

/* Respects cgroups v1 and v2, and the limits of a group's ancestors. */
fb_resources fb_system_resources(void);

/* The same, with /proc and /sys/fs/cgroup looked for below `root`. */
fb_resources fb_system_resources_under(const char *root);

/* Free space where `path` is, or would be if it were created. */
fb_status fb_system_free_disk(const char *path, uint64_t *out_bytes, fb_error *err);

/* A monotonic clock. */
double fb_system_seconds(void);

/* The wall-clock time after a delay, for the timed waits of pthreads. */
struct timespec fb_system_deadline(int64_t delay_ns);

/* 64 bits from the kernel's generator. */
uint64_t fb_system_random(void);
