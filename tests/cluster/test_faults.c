/* A rank that fails or hangs ends the run, by name, and nothing of that step comes out. */
#include <semaphore.h>

#include "base/error.h"
#include "cluster/ranks.h"

enum { RANKS = 3, VICTIM = 1 };

static fb_backend healthy;
static sem_t release;

static fb_status lose_device(fb_backend *backend, fb_error *err)
{
    (void)backend;
    return fb_fail(err, FB_DEVICE, "the device is gone");
}

static void hang(void)
{
    sem_wait(&release);
    sem_post(&release);
}

static void hang_in_layer(fb_backend *backend, const fb_attend_op *op)
{
    hang();
    healthy.attend(backend, op);
}

static fb_status hang_at_end(fb_backend *backend, fb_error *err)
{
    hang();
    return healthy.finish(backend, err);
}

/* The host goes on, but the device never tells its peers. */
static void stay_away(fb_backend *backend, const fb_meet_op *op)
{
    (void)backend, (void)op;
}

/* Returns the victim's back end, with a request under way on every rank. */
static fb_backend *start(void)
{
    fb_options options = options_for(RANKS);

    options.rank_timeout_seconds = 1;
    reopen(&options);
    sem_init(&release, 0, 0);
    for (int32_t i = 0; i < RANKS; i++) {
        fb_request request = request_for(random_tokens(3), 3, 100);

        submit(&request, NULL);
    }
    step_once();
    healthy = *fb_rig_backend(rank_engine(VICTIM));
    return fb_rig_backend(rank_engine(VICTIM));
}

static void assert_ends_with(const char *words)
{
    fb_request request = request_for(random_tokens(3), 3, 1);
    const fb_output *outputs;
    size_t count;

    for (int repeat = 0; repeat < 2; repeat++) {
        assert_fails(fb_step(engine, &outputs, &count, &err), FB_DEVICE, words);
        assert_int_equal(count, 0);
    }
    assert_fails(fb_submit(engine, &request, NULL, &err), FB_DEVICE, words);
    sem_post(&release);
}

static void a_failed_rank_is_named(void **state)
{
    (void)state;
    start()->finish = lose_device;
    assert_ends_with("rank 1: the device is gone");
}

static void a_rank_that_hangs_in_a_layer_is_named(void **state)
{
    (void)state;
    start()->attend = hang_in_layer;
    assert_ends_with("rank 1 has not answered for 1 s");
}

static void a_rank_that_hangs_after_the_last_meeting_is_named(void **state)
{
    (void)state;
    start()->finish = hang_at_end;
    assert_ends_with("rank 1 has not answered for 1 s");
}

static void a_kernel_that_waits_for_a_peer_times_out(void **state)
{
    static fb_exchange_ops silent;
    fb_backend *victim = start();

    (void)state;
    silent = *victim->exchange;
    silent.arrive = silent.await = stay_away;
    victim->exchange = &silent;
    step_once(); /* It only queues the step that will fail. */
    assert_ends_with("the GPU of rank 1 has not answered for 1 s");
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        subject_test(a_failed_rank_is_named, SHALLOW, CPU),
        subject_test(a_rank_that_hangs_in_a_layer_is_named, SHALLOW, CPU),
        subject_test(a_rank_that_hangs_after_the_last_meeting_is_named, SHALLOW, CPU),
        subject_test(a_kernel_that_waits_for_a_peer_times_out, SHALLOW, CUDA),
    };

    return run_subject_tests(tests, argc, argv);
}
