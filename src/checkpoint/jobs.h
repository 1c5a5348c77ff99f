/* Long work on several files at once, which the calling thread watches. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#include "finback.h"

typedef struct {
    size_t count;
    void *context;

    /* Runs on another thread, and should return soon after *stop is set. */
    fb_status (*run)(void *context, size_t index, const atomic_bool *stop, fb_error *err);

    /* Runs on the caller's thread, ten times a second and after each job. False cancels. Optional.
     */
    bool (*watch)(void *context);
} fb_jobs;

/* The first failure stops the other jobs, and is returned. */
fb_status fb_jobs_run(const fb_jobs *jobs, fb_error *err);
