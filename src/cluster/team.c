#include "cluster/team.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/system.h"

#define SPIN_SECONDS 2e-3
#define SETTLE_SECONDS 2.0

/* A time-out is counted in ticks, so that a process that was suspended loses only one. Those who
 * know best whom they wait for time out first: kernels and wires, which may hold their own thread
 * up; then threads that meet; and last the thread that runs the team. */
enum { TICKS_A_TIMEOUT = 8, MEETING_TICKS = 10, WATCHDOG_TICKS = 12 };

typedef struct {
    fb_team *team;
    pthread_t thread;
    uint64_t tasks_done;
    atomic_uint_fast64_t arrivals;
} member;

struct fb_team {
    fb_team_spec spec;
    pthread_mutex_t lock;
    pthread_cond_t started, met, ended;
    int32_t threads;
    atomic_int sleepers; /* On `met`. */

    fb_team_task *task; /* NULL ends the threads. */
    void *context;
    bool timed;
    uint64_t tasks;

    _Atomic fb_status status;
    fb_error error;
    member members[FB_MAX_RANKS];
};

/* Returns whether the time ran out. The clock is monotonic, so that setting it fails no rank. */
static bool wait_for(fb_team *team, pthread_cond_t *condition, double seconds)
{
    double deadline = fb_system_seconds() + seconds;

    if (isinf(seconds))
        return pthread_cond_wait(condition, &team->lock) != 0;

    struct timespec until = {(time_t)deadline, (long)(fmod(deadline, 1) * 1e9)};

    return pthread_cond_timedwait(condition, &team->lock, &until) != 0;
}

static void fail(fb_team *team, fb_status status, const fb_error *error)
{
    pthread_mutex_lock(&team->lock);
    if (team->status == FB_OK) {
        team->error = *error;
        team->status = status;
    }
    pthread_cond_broadcast(&team->met);
    pthread_cond_broadcast(&team->ended);
    pthread_mutex_unlock(&team->lock);
}

fb_status fb_rank_late(int32_t rank, double seconds, fb_error *err)
{
    return fb_fail(err, FB_DEVICE, "rank %d has not answered for %g s (--rank-timeout)", rank,
                   seconds);
}

void fb_team_time_out(fb_team *team, int32_t late_rank)
{
    fb_error error;

    fail(team, fb_rank_late(late_rank, team->spec.timeout_seconds, &error), &error);
}

fb_status fb_team_status(fb_team *team, fb_error *err)
{
    fb_status status = team->status;

    return status == FB_OK ? FB_OK : fb_fail(err, status, "%s", team->error.message);
}

double fb_team_patience(const fb_team *team)
{
    return team->timed ? team->spec.timeout_seconds : INFINITY;
}

/* Meetings. */

/* A rank that has not come as far as this one, or -1. */
static int32_t behind(const fb_team *team, int32_t rank)
{
    uint64_t arrivals = team->members[rank - team->spec.first].arrivals;

    for (int32_t i = 0; i < team->spec.count; i++)
        if (team->members[i].arrivals < arrivals)
            return team->spec.first + i;
    return -1;
}

bool fb_team_arrive(fb_team *team, int32_t rank)
{
    if (team->status != FB_OK)
        return false;
    team->members[rank - team->spec.first].arrivals++;
    if (team->sleepers > 0 && behind(team, rank) < 0) {
        pthread_mutex_lock(&team->lock);
        pthread_cond_broadcast(&team->met);
        pthread_mutex_unlock(&team->lock);
    }
    return true;
}

bool fb_team_await(fb_team *team, int32_t rank)
{
    double start = fb_system_seconds(), tick = fb_team_patience(team) / TICKS_A_TIMEOUT;
    int32_t late = behind(team, rank);

    while (late >= 0 && team->spec.spins && fb_system_seconds() < start + SPIN_SECONDS)
        late = behind(team, rank);
    if (late >= 0) {
        pthread_mutex_lock(&team->lock);
        team->sleepers++;
        for (int ticks = 0;
             (late = behind(team, rank)) >= 0 && team->status == FB_OK && ticks < MEETING_TICKS;)
            ticks += wait_for(team, &team->met, tick);
        team->sleepers--;
        pthread_mutex_unlock(&team->lock);
    }
    if (late >= 0)
        fb_team_time_out(team, late);
    return team->status == FB_OK;
}

/* Tasks. */

/* A rank that is still at its task, or -1. */
static int32_t at_work(const fb_team *team)
{
    for (int32_t i = 0; i < team->threads; i++)
        if (team->members[i].tasks_done < team->tasks)
            return team->spec.first + i;
    return -1;
}

static void *work(void *argument)
{
    member *self = argument;
    fb_team *team = self->team;
    int32_t rank = team->spec.first + (int32_t)(self - team->members);
    fb_error error;

    pthread_mutex_lock(&team->lock);
    for (;;) {
        while (self->tasks_done == team->tasks)
            pthread_cond_wait(&team->started, &team->lock);
        if (!team->task)
            break;
        pthread_mutex_unlock(&team->lock);

        fb_status status = team->task(team->context, rank, &error);

        if (status != FB_OK) {
            fb_error_prefix(&error, "rank %d", rank);
            fail(team, status, &error);
        }
        pthread_mutex_lock(&team->lock);
        self->tasks_done++;
        if (at_work(team) < 0)
            pthread_cond_broadcast(&team->ended);
    }
    pthread_mutex_unlock(&team->lock);
    return NULL;
}

static void start(fb_team *team, fb_team_task *task, void *context, bool timed)
{
    pthread_mutex_lock(&team->lock);
    team->task = task;
    team->context = context;
    team->timed = timed;
    team->tasks++;
    pthread_cond_broadcast(&team->started);
    pthread_mutex_unlock(&team->lock);
}

static uint64_t progress_of(const fb_team *team)
{
    uint64_t progress = 0;

    for (int32_t i = 0; i < team->spec.count; i++)
        progress += team->members[i].arrivals + team->members[i].tasks_done;
    return progress;
}

fb_status fb_team_run(fb_team *team, fb_team_task *task, void *context, bool timed, fb_error *err)
{
    bool had_failed = team->status != FB_OK; /* A task may still clean up. */
    uint64_t progress = 0;
    int32_t late;

    start(team, task, context, timed);
    pthread_mutex_lock(&team->lock);
    for (int ticks = 0; (late = at_work(team)) >= 0 && (had_failed || team->status == FB_OK) &&
                        ticks < WATCHDOG_TICKS;) {
        ticks += wait_for(team, &team->ended, fb_team_patience(team) / TICKS_A_TIMEOUT);
        if (progress_of(team) != progress)
            ticks = 0;
        progress = progress_of(team);
    }
    pthread_mutex_unlock(&team->lock);
    if (late >= 0)
        fb_team_time_out(team, late);
    return fb_team_status(team, err);
}

fb_status fb_team_open(const fb_team_spec *spec, fb_team **out, fb_error *err)
{
    fb_team *team = calloc(1, sizeof *team);
    pthread_condattr_t monotonic;

    *out = NULL;
    if (!team)
        return fb_fail(err, FB_NO_MEMORY, "no memory for %d ranks", spec->count);
    team->spec = *spec;
    pthread_mutex_init(&team->lock, NULL);
    pthread_condattr_init(&monotonic);
    pthread_condattr_setclock(&monotonic, CLOCK_MONOTONIC);
    pthread_cond_init(&team->started, &monotonic);
    pthread_cond_init(&team->met, &monotonic);
    pthread_cond_init(&team->ended, &monotonic);
    pthread_condattr_destroy(&monotonic);
    for (member *next = team->members; team->threads < spec->count; team->threads++, next++) {
        next->team = team;
        if (pthread_create(&next->thread, NULL, work, next) != 0) {
            fb_team_close(team);
            return fb_fail(err, FB_NO_MEMORY, "cannot start threads for %d ranks", spec->count);
        }
    }
    *out = team;
    return FB_OK;
}

bool fb_team_settle(fb_team *team)
{
    pthread_mutex_lock(&team->lock);
    while (at_work(team) >= 0 &&
           !wait_for(team, &team->ended, team->timed ? SETTLE_SECONDS : INFINITY))
        continue;

    bool settled = at_work(team) < 0;

    pthread_mutex_unlock(&team->lock);
    return settled;
}

void fb_team_close(fb_team *team)
{
    if (!team)
        return;
    start(team, NULL, NULL, false);
    for (int32_t i = 0; i < team->threads; i++)
        pthread_join(team->members[i].thread, NULL);
    pthread_cond_destroy(&team->started);
    pthread_cond_destroy(&team->met);
    pthread_cond_destroy(&team->ended);
    pthread_mutex_destroy(&team->lock);
    free(team);
}
