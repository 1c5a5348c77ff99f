/* A few threads that take tasks in turn, for work that would stall the thread that has it. */
#pragma once

#include <sys/queue.h>

#include "finback.h"

#ifdef __cplusplus
extern "C" {
#endif

/* The first member of whatever the task works on. Its last run may free that. `worker` counts the
 * threads from 0. */
typedef struct fb_task {
    void (*run)(struct fb_task *task, int worker);
    size_t runs_left;
    STAILQ_ENTRY(fb_task) link;
} fb_task;

typedef struct fb_workers fb_workers;

fb_status fb_workers_open(int threads, fb_workers **out, fb_error *err);
void fb_workers_close(fb_workers *workers); /* Runs the queued tasks first. Accepts NULL. */

void fb_workers_add(fb_workers *workers, fb_task *task);

/* Runs it that many times, on as many threads as are free. All start before any later task. */
void fb_workers_repeat(fb_workers *workers, fb_task *task, size_t runs);

#ifdef __cplusplus
}
#endif
