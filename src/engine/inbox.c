#include "engine/inbox.h"

#include "base/error.h"
#include "base/system.h"

void fb_inbox_init(fb_inbox *inbox)
{
    *inbox = (fb_inbox){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
    TAILQ_INIT(&inbox->jobs);
    STAILQ_INIT(&inbox->arrivals);
    STAILQ_INIT(&inbox->cancellations);
}

void fb_job_list_free(fb_job_list *jobs)
{
    for (fb_job *job = TAILQ_FIRST(jobs), *next; job; job = next) {
        next = TAILQ_NEXT(job, link);
        fb_job_free(job);
    }
    TAILQ_INIT(jobs);
}

void fb_inbox_destroy(fb_inbox *inbox)
{
    fb_job_list_free(&inbox->jobs);
    pthread_cond_destroy(&inbox->changed);
    pthread_mutex_destroy(&inbox->lock);
}

fb_status fb_inbox_add(fb_inbox *inbox, fb_job *job, uint64_t *id, fb_error *err)
{
    pthread_mutex_lock(&inbox->lock);

    fb_status status = inbox->status;

    if (status == FB_OK) {
        job->id = inbox->last_id = job->id ? job->id : inbox->last_id + 1;
        if (id)
            *id = job->id;
        inbox->arriving += job->sample_count;
        TAILQ_INSERT_TAIL(&inbox->jobs, job, link);
        STAILQ_INSERT_TAIL(&inbox->arrivals, job, arrival_link);
        pthread_cond_signal(&inbox->changed);
    } else {
        fb_error_set(err, "%s", inbox->error.message);
    }
    pthread_mutex_unlock(&inbox->lock);
    return status;
}

/* From the nearer end, so that cancelling a long queue in either order is linear. */
static fb_job *find(fb_job_list *jobs, uint64_t id)
{
    fb_job *older = TAILQ_FIRST(jobs), *newer = TAILQ_LAST(jobs, fb_job_list);

    while (older && older->id < id && newer->id > id) {
        older = TAILQ_NEXT(older, link);
        newer = TAILQ_PREV(newer, fb_job_list, link);
    }
    return !older ? NULL : older->id == id ? older : newer->id == id ? newer : NULL;
}

void fb_inbox_cancel(fb_inbox *inbox, uint64_t id)
{
    pthread_mutex_lock(&inbox->lock);

    fb_job *job = find(&inbox->jobs, id);

    if (job && !job->cancelled) {
        job->cancelled = true;
        STAILQ_INSERT_TAIL(&inbox->cancellations, job, cancel_link);
    }
    pthread_mutex_unlock(&inbox->lock);
}

bool fb_inbox_wait(fb_inbox *inbox, int32_t timeout_ms)
{
    struct timespec deadline = fb_system_deadline(timeout_ms > 0 ? timeout_ms * 1000000LL : 0);
    bool expired = timeout_ms == 0;

    pthread_mutex_lock(&inbox->lock);
    while (TAILQ_EMPTY(&inbox->jobs) && !inbox->woken && !expired)
        expired = timeout_ms < 0 ? pthread_cond_wait(&inbox->changed, &inbox->lock)
                                 : pthread_cond_timedwait(&inbox->changed, &inbox->lock, &deadline);

    bool has_work = !TAILQ_EMPTY(&inbox->jobs);

    inbox->woken = false;
    pthread_mutex_unlock(&inbox->lock);
    return has_work;
}

void fb_inbox_wake(fb_inbox *inbox)
{
    pthread_mutex_lock(&inbox->lock);
    inbox->woken = true;
    pthread_cond_signal(&inbox->changed);
    pthread_mutex_unlock(&inbox->lock);
}

fb_stats fb_inbox_stats(fb_inbox *inbox)
{
    pthread_mutex_lock(&inbox->lock);

    fb_stats stats = inbox->stats;

    stats.requests = inbox->last_id;
    stats.waiting += inbox->arriving;
    pthread_mutex_unlock(&inbox->lock);
    return stats;
}

void fb_inbox_take(fb_inbox *inbox, fb_job_queue *arrivals, fb_job_queue *cancellations)
{
    pthread_mutex_lock(&inbox->lock);
    STAILQ_CONCAT(arrivals, &inbox->arrivals);
    STAILQ_CONCAT(cancellations, &inbox->cancellations);
    inbox->stats.waiting += inbox->arriving;
    inbox->arriving = 0;
    pthread_mutex_unlock(&inbox->lock);
}

void fb_inbox_retire(fb_inbox *inbox, fb_job *job)
{
    pthread_mutex_lock(&inbox->lock);
    TAILQ_REMOVE(&inbox->jobs, job, link);
    pthread_mutex_unlock(&inbox->lock);
}

void fb_inbox_publish(fb_inbox *inbox, const fb_stats *stats)
{
    pthread_mutex_lock(&inbox->lock);
    inbox->stats = *stats;
    pthread_mutex_unlock(&inbox->lock);
}

void fb_inbox_fail(fb_inbox *inbox, fb_status status, const fb_error *error)
{
    pthread_mutex_lock(&inbox->lock);
    inbox->status = status;
    inbox->error = *error;
    pthread_mutex_unlock(&inbox->lock);
}
