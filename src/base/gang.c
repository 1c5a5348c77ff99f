#include "base/gang.h"

#include <assert.h>
#include <linux/futex.h>
#include <sched.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/system.h"
#include "base/workers.h"

#define CACHE_LINE_BYTES 64
#define SPIN_SECONDS 1e-3 /* Longer than most of what a step does between two loops. */
#define ONE_END ((int64_t)1 << 32)

/* A number that threads wait on. */
typedef struct {
    _Alignas(CACHE_LINE_BYTES) atomic_uint value;
    atomic_int sleepers;
} beacon;

/* The tasks that are left of one thread's share: next + end * ONE_END. */
typedef struct {
    _Alignas(CACHE_LINE_BYTES) _Atomic int64_t range;
} share;

struct fb_gang {
    fb_task helping;
    fb_workers *helpers;
    int32_t threads;
    atomic_bool closing;

    /* A late thread may stray into the next loop, so it reads these only once it holds a task. */
    fb_gang_task *task;
    void *context;

    beacon calls, unfinished;
    share shares[];
};

/* Yielding costs little on an idle core. On a shared one, it lets the other program have its turn
 * now, instead of in the middle of a task. */
static unsigned await_change(beacon *watched, unsigned seen)
{
    double until = fb_system_seconds() + SPIN_SECONDS;

    while (watched->value == seen && fb_system_seconds() < until)
        sched_yield();
    while (watched->value == seen) {
        watched->sleepers++;
        syscall(SYS_futex, &watched->value, FUTEX_WAIT_PRIVATE, seen, NULL);
        watched->sleepers--;
    }
    return watched->value;
}

static void wake(beacon *changed)
{
    if (changed->sleepers)
        syscall(SYS_futex, &changed->value, FUTEX_WAKE_PRIVATE, INT32_MAX);
}

static bool has_tasks(int64_t range)
{
    return (int32_t)range < range >> 32;
}

/* A share's first task or its last, or -1. Looking first spares a finished share's cache line. */
static int64_t claim(share *from, bool first)
{
    int64_t range = from->range;

    if (has_tasks(range))
        range = atomic_fetch_add(&from->range, first ? 1 : -ONE_END);
    if (!has_tasks(range))
        return -1;
    return first ? (int32_t)range : (range >> 32) - 1;
}

/* Neighbouring tasks read neighbouring memory, which a thread fetches ahead. So it runs its own
 * share in order, and only then helps with the others', from their far ends. */
static void work(fb_gang *gang, int32_t thread)
{
    unsigned done = 0;

    for (int32_t i = 0; i < gang->threads; i++) {
        share *from = &gang->shares[(thread + i) % gang->threads];

        for (int64_t index; (index = claim(from, i == 0)) >= 0; done++)
            gang->task(gang->context, index, thread);
    }
    if (done && atomic_fetch_sub(&gang->unfinished.value, done) == done)
        wake(&gang->unfinished);
}

static void help(fb_task *task, int worker)
{
    fb_gang *gang = (fb_gang *)task;

    for (unsigned call = 0; call = await_change(&gang->calls, call), !gang->closing;)
        work(gang, worker + 1);
}

static void call_helpers(fb_gang *gang)
{
    gang->calls.value++;
    wake(&gang->calls);
}

fb_status fb_gang_open(int32_t threads, fb_gang **out, fb_error *err)
{
    size_t bytes = sizeof(fb_gang) + threads * sizeof(share);
    fb_gang *gang = aligned_alloc(CACHE_LINE_BYTES, bytes);

    *out = NULL;
    if (!gang)
        return fb_fail(err, FB_NO_MEMORY, "no memory for %d threads", threads);
    memset(gang, 0, bytes);
    gang->threads = threads;
    gang->helping.run = help;

    fb_status status = fb_workers_open(threads - 1, &gang->helpers, err);

    if (status != FB_OK) {
        free(gang);
        return status;
    }
    fb_workers_repeat(gang->helpers, &gang->helping, threads - 1);
    *out = gang;
    return FB_OK;
}

void fb_gang_close(fb_gang *gang)
{
    if (!gang)
        return;
    gang->closing = true;
    call_helpers(gang);
    fb_workers_close(gang->helpers);
    free(gang);
}

void fb_gang_run(fb_gang *gang, fb_gang_task *task, void *context, int64_t count, bool rouse)
{
    int32_t sharers = rouse && count > 1 ? gang->threads : 1;

    assert(count < INT32_MAX - gang->threads); /* Each may overshoot a share's end. */
    gang->task = task;
    gang->context = context;
    gang->unfinished.value = (unsigned)count;
    for (int32_t i = 0; i < sharers; i++) {
        int64_t first = FB_CEIL_DIV(count * i, sharers);
        int64_t end = FB_CEIL_DIV(count * (i + 1), sharers);

        atomic_store_explicit(&gang->shares[i].range, first + end * ONE_END, memory_order_release);
    }
    if (sharers > 1)
        call_helpers(gang);
    work(gang, 0);
    for (unsigned left = gang->unfinished.value; left > 0;)
        left = await_change(&gang->unfinished, left);
}

bool fb_gang_is_followed(const fb_gang *gang, int64_t index, int32_t thread)
{
    int64_t range = gang->shares[thread].range;

    return has_tasks(range) && (int32_t)range == index + 1;
}
