#include <pthread.h>
#include <semaphore.h>
#include <signal.h>
#include <unistd.h>

#include "base/gang.h"
#include "base/numbers.h"
#include "check.h"

enum { MOST_THREADS = 7, MOST_TASKS = 100 };

/* Not atomic, so that ThreadSanitizer checks what the gang orders. */
typedef struct {
    int64_t loop, results[MOST_TASKS], runs[MOST_THREADS];
} tally;

static void add_loop(void *context, int64_t index, int32_t thread)
{
    tally *all = context;

    all->results[index] += all->loop;
    all->runs[thread]++;
}

/* Each loop has a context of its own, which a thread that is late for the last must not confuse. */
static void run_loops(fb_gang *gang, int64_t loops)
{
    tally tallies[2];

    for (int64_t loop = 1; loop <= loops; loop++) {
        tally *all = &tallies[loop % 2];
        int64_t count = loop * 37 % (MOST_TASKS + 1), runs = 0;

        *all = (tally){.loop = loop};
        fb_gang_run(gang, add_loop, all, count, loop % 5 != 0);
        for (int64_t i = 0; i < MOST_TASKS; i++)
            assert_int_equal(all->results[i], i < count ? loop : 0);
        for (int32_t i = 0; i < MOST_THREADS; i++)
            runs += all->runs[i];
        assert_int_equal(runs, count);
    }
}

static void every_task_runs_once(void **state)
{
    const int32_t sizes[] = {1, 2, 3, MOST_THREADS};
    fb_gang *gang;

    (void)state;
    for (size_t i = 0; i < FB_COUNT(sizes); i++) {
        assert_int_equal(fb_gang_open(sizes[i], &gang, NULL), FB_OK);
        run_loops(gang, 20000);
        fb_gang_close(gang);
    }
}

typedef struct {
    pthread_barrier_t all_here;
    pthread_t threads[MOST_THREADS];
} meeting;

static void meet(void *context, int64_t index, int32_t thread)
{
    meeting *place = context;

    (void)index;
    place->threads[thread] = pthread_self();
    pthread_barrier_wait(&place->all_here);
    if (thread > 0)
        usleep(2000); /* The caller falls asleep too. */
}

static void gather_threads(fb_gang *gang, meeting *place)
{
    pthread_barrier_init(&place->all_here, NULL, MOST_THREADS);
    fb_gang_run(gang, meet, place, MOST_THREADS, true);
    pthread_barrier_destroy(&place->all_here);
}

static void sleepers_are_woken(void **state)
{
    fb_gang *gang;

    (void)state;
    assert_int_equal(fb_gang_open(MOST_THREADS, &gang, NULL), FB_OK);
    for (int i = 0; i < 10; i++) {
        meeting place = {0};

        usleep(2000);
        gather_threads(gang, &place);
        assert_true(pthread_equal(place.threads[0], pthread_self()));
        for (int32_t thread = 1; thread < MOST_THREADS; thread++)
            assert_true(place.threads[thread] != 0);
    }
    fb_gang_close(gang);
}

static sem_t stopped, released;

static void stop_here(int signal)
{
    (void)signal;
    sem_post(&stopped);
    sem_wait(&released);
}

/* As when another program has its core. */
static void a_stopped_thread_holds_nothing_up(void **state)
{
    meeting place;
    fb_gang *gang;

    (void)state;
    sem_init(&stopped, 0, 0);
    sem_init(&released, 0, 0);
    sigaction(SIGUSR1, &(struct sigaction){.sa_handler = stop_here}, NULL);
    assert_int_equal(fb_gang_open(MOST_THREADS, &gang, NULL), FB_OK);
    gather_threads(gang, &place);
    pthread_kill(place.threads[1], SIGUSR1);
    sem_wait(&stopped);
    run_loops(gang, 1000);
    sem_post(&released);
    fb_gang_close(gang);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_task_runs_once),
        cmocka_unit_test(sleepers_are_woken),
        cmocka_unit_test(a_stopped_thread_holds_nothing_up),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
