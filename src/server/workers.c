#include "server/workers.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#include "base/error.h"

/* Enough that a few slow requests leave threads for the quick ones. They mostly sleep. */
enum { THREADS = 8 };

typedef struct job {
    STAILQ_ENTRY(job) link;
    fb_exchange *exchange;
    size_t length;
    char body[];
} job;

struct fb_workers {
    pthread_t threads[THREADS];
    int thread_count;

    pthread_mutex_t lock; /* For the rest. */
    pthread_cond_t changed;
    STAILQ_HEAD(, job) jobs;
    bool closing;
};

static job *next_job(fb_workers *workers)
{
    pthread_mutex_lock(&workers->lock);
    while (STAILQ_EMPTY(&workers->jobs) && !workers->closing)
        pthread_cond_wait(&workers->changed, &workers->lock);

    job *next = STAILQ_FIRST(&workers->jobs);

    if (next)
        STAILQ_REMOVE_HEAD(&workers->jobs, link);
    pthread_mutex_unlock(&workers->lock);
    return next;
}

static void *work(void *workers)
{
    for (job *next; (next = next_job(workers)); free(next))
        fb_exchange_start_text(next->exchange, (fb_text){next->body, next->length});
    return NULL;
}

fb_status fb_workers_open(fb_workers **out, fb_error *err)
{
    fb_workers *workers = malloc(sizeof *workers);

    *out = NULL;
    if (!workers)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the server's threads");
    *workers = (fb_workers){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    STAILQ_INIT(&workers->jobs);
    for (; workers->thread_count < THREADS; workers->thread_count++) {
        int error = pthread_create(&workers->threads[workers->thread_count], NULL, work, workers);

        if (error) {
            fb_workers_close(workers);
            return fb_fail(err, FB_IO, "cannot start the server's threads: %s", strerror(error));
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

bool fb_workers_start(fb_workers *workers, fb_exchange *exchange, struct evbuffer *body)
{
    size_t length = evbuffer_get_length(body);
    job *added = malloc(sizeof *added + length);

    if (!added)
        return false;
    added->exchange = exchange;
    added->length = length;
    evbuffer_remove(body, added->body, length);
    pthread_mutex_lock(&workers->lock);
    STAILQ_INSERT_TAIL(&workers->jobs, added, link);
    pthread_cond_signal(&workers->changed);
    pthread_mutex_unlock(&workers->lock);
    return true;
}
