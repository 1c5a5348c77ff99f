#include "base/workers.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"

struct fb_workers {
    pthread_mutex_t lock; /* For the next three. */
    pthread_cond_t changed;
    STAILQ_HEAD(, fb_task) tasks;
    bool closing;

    atomic_int numbered;
    int thread_count;
    pthread_t threads[];
};

static fb_task *next_task(fb_workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    while (STAILQ_EMPTY(&workers->tasks) && !workers->closing)
        pthread_cond_wait(&workers->changed, &workers->lock);

    fb_task *next = STAILQ_FIRST(&workers->tasks);

    if (next && --next->runs_left == 0)
        STAILQ_REMOVE_HEAD(&workers->tasks, link);
    pthread_mutex_unlock(&workers->lock);
    return next;
}

static void *work(void *argument)
{
    fb_workers *workers = argument;
    int worker = workers->numbered++;

    for (fb_task *task; (task = next_task(workers));)
        task->run(task, worker);
    return NULL;
}

fb_status fb_workers_open(int threads, fb_workers **out, fb_error *err)
{
    fb_workers *workers = malloc(sizeof *workers + threads * sizeof *workers->threads);

    *out = NULL;
    if (!workers)
        return fb_fail(err, FB_NO_MEMORY, "no memory for %d threads", threads);
    *workers = (fb_workers){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    STAILQ_INIT(&workers->tasks);
    for (; workers->thread_count < threads; workers->thread_count++) {
        int error = pthread_create(&workers->threads[workers->thread_count], NULL, work, workers);

        if (error) {
            fb_workers_close(workers);
            return fb_fail(err, FB_IO, "cannot start %d threads: %s", threads, strerror(error));
        }
    }
    *out = workers;
    return FB_OK;
}

void fb_workers_close(fb_workers *workers)
{
    if (!workers)
        return;
    pthread_mutex_lock(&workers->lock);
    workers->closing = true;
    pthread_cond_broadcast(&workers->changed);
    pthread_mutex_unlock(&workers->lock);
    for (int i = 0; i < workers->thread_count; i++)
        pthread_join(workers->threads[i], NULL);
    free(workers);
}

void fb_workers_add(fb_workers *workers, fb_task *task)
{
    fb_workers_repeat(workers, task, 1);
}

void fb_workers_repeat(fb_workers *workers, fb_task *task, size_t runs)
{
    if (runs == 0)
        return;
    task->runs_left = runs;
    pthread_mutex_lock(&workers->lock);
    STAILQ_INSERT_TAIL(&workers->tasks, task, link);
    pthread_mutex_unlock(&workers->lock);
    if (runs == 1)
        pthread_cond_signal(&workers->changed);
    else
        pthread_cond_broadcast(&workers->changed);
}
