#include "checkpoint/jobs.h"

#include <semaphore.h>
#include <time.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/system.h"
#include "base/workers.h"

#define MAX_THREADS 8
#define WATCH_PERIOD_NS 100000000

typedef struct {
    fb_task task;
    const fb_jobs *jobs;
    atomic_size_t next;
    atomic_bool stop; /* Whoever sets it writes `status` and `error`. */
    fb_status status;
    fb_error error;
    sem_t finished;
} crew;

static void stop_crew(crew *all, fb_status status, const fb_error *error)
{
    if (!atomic_exchange(&all->stop, true)) {
        all->status = status;
        all->error = *error;
    }
}

static void run_next(fb_task *task, int worker)
{
    crew *all = (crew *)task;
    fb_error error;
    fb_status status =
        all->stop ? FB_OK : all->jobs->run(all->jobs->context, all->next++, &all->stop, &error);

    (void)worker;
    if (status != FB_OK)
        stop_crew(all, status, &error);
    sem_post(&all->finished);
}

static bool one_finished(crew *all)
{
    struct timespec until = fb_system_deadline(WATCH_PERIOD_NS);

    return sem_timedwait(&all->finished, &until) == 0;
}

fb_status fb_jobs_run(const fb_jobs *jobs, fb_error *err)
{
    crew all = {.task.run = run_next, .jobs = jobs};
    fb_workers *workers;

    FB_TRY(fb_workers_open((int)FB_MIN(jobs->count, MAX_THREADS), &workers, err));
    sem_init(&all.finished, 0, 0);
    fb_workers_repeat(workers, &all.task, jobs->count);
    for (size_t left = jobs->count; left > 0;) {
        left -= one_finished(&all);
        if (jobs->watch && !jobs->watch(jobs->context))
            stop_crew(&all, FB_IO, &(fb_error){"cancelled"});
    }
    fb_workers_close(workers);
    sem_destroy(&all.finished);
    if (all.status != FB_OK && err)
        *err = all.error;
    return all.status;
}
