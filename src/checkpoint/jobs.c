#include "checkpoint/jobs.h"

#include <pthread.h>
#include <semaphore.h>
#include <time.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/system.h"

#define MAX_THREADS 8
#define WATCH_PERIOD_NS 100000000

typedef struct {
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

static void *work(void *argument)
{
    crew *all = argument;
    fb_error error;

    for (size_t index = all->next++; index < all->jobs->count && !all->stop; index = all->next++) {
        fb_status status = all->jobs->run(all->jobs->context, index, &all->stop, &error);

        if (status != FB_OK)
            stop_crew(all, status, &error);
    }
    sem_post(&all->finished);
    return NULL;
}

static bool one_finished(crew *all)
{
    struct timespec until = fb_system_deadline(WATCH_PERIOD_NS);

    return sem_timedwait(&all->finished, &until) == 0;
}

fb_status fb_jobs_run(const fb_jobs *jobs, fb_error *err)
{
    pthread_t threads[MAX_THREADS];
    crew all = {.jobs = jobs};
    size_t started = 0;

    sem_init(&all.finished, 0, 0);
    while (started < FB_MIN(jobs->count, MAX_THREADS) &&
           pthread_create(&threads[started], NULL, work, &all) == 0)
        started++;
    if (jobs->count && !started)
        stop_crew(&all, FB_NO_MEMORY, &(fb_error){"cannot start a thread"});
    for (size_t running = started; running > 0;) {
        running -= one_finished(&all);
        if (jobs->watch && !jobs->watch(jobs->context))
            stop_crew(&all, FB_IO, &(fb_error){"cancelled"});
    }
    for (size_t i = 0; i < started; i++)
        pthread_join(threads[i], NULL);
    sem_destroy(&all.finished);
    if (all.status != FB_OK && err)
        *err = all.error;
    return all.status;
}
