/* Other threads submit, cancel and read statistics while one steps. */
#include <pthread.h>

#include "engine/harness.h"

enum { CLIENTS = 3, REQUESTS = 40, SAMPLES = 2 };

typedef struct {
    pthread_t thread;
    fb_request request;
    int32_t finished[REQUESTS], refused;
} client;

static void *send_requests(void *context)
{
    client *self = context;
    fb_request request = self->request;

    for (int32_t i = 0; i < REQUESTS; i++) {
        uint64_t id = 0;

        request.user = &self->finished[i];
        request.constraint.answer = i % 4 == 0 ? FB_ANSWER_JSON_OBJECT : FB_ANSWER_FREE;
        self->refused += fb_submit(engine, &request, &id, NULL) != FB_OK;
        if (i % 3 == 0)
            fb_cancel(engine, id - fb_engine_stats(engine).running % 3);
        fb_wake(engine);
        nanosleep(&(struct timespec){.tv_nsec = 2000000}, NULL);
    }
    return NULL;
}

static void every_sample_finishes_once(void **state)
{
    fb_options options = plain_options();
    client clients[CLIENTS] = {0};

    (void)state;
    options.no_speculation = options.no_prefix_caching = false;
    options.threads = 2;
    reopen(&options);
    set_rig((fb_rig){.overlap = true});
    for (client *each = clients; each < clients + CLIENTS; each++) {
        each->request = request_for(random_tokens(2), 2, 3);
        each->request.n = SAMPLES;
        assert_int_equal(pthread_create(&each->thread, NULL, send_requests, each), 0);
    }
    for (int32_t ended = 0; ended < CLIENTS * REQUESTS;) {
        const fb_output *outputs;
        size_t count = 0;

        if (fb_wait(engine, -1))
            assert_ok(fb_step(engine, &outputs, &count, &err));
        for (size_t i = 0; i < count; i++) {
            *(int32_t *)outputs[i].user += outputs[i].finish != FB_FINISH_NONE;
            ended += outputs[i].last;
        }
    }
    for (client *each = clients; each < clients + CLIENTS; each++) {
        assert_int_equal(pthread_join(each->thread, NULL), 0);
        assert_int_equal(each->refused, 0);
        for (int32_t i = 0; i < REQUESTS; i++)
            assert_int_equal(each->finished[i], SAMPLES);
    }
    drain();
}

static void a_wake_ends_the_next_wait(void **state)
{
    fb_options options = plain_options();

    (void)state;
    reopen(&options);
    assert_false(fb_wait(engine, 1));
    fb_wake(engine);
    assert_false(fb_wait(engine, -1));
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        on_tiny(every_sample_finishes_once),
        on_tiny(a_wake_ends_the_next_wait),
    };

    return run_subject_tests(tests, argc, argv);
}
