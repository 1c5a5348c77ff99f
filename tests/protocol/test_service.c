/* What no request can bring about: the engine fails under the service. The linker sends the
 * service's calls of fb_step and fb_submit through this file. */
#include <poll.h>
#include <stdatomic.h>
#include <string.h>

#include "base/error.h"
#include "check.h"
#include "protocol/protocol.h"

#define ENDLESS "\"ignore_eos\": true, \"max_tokens\": 4000"

static atomic_bool device_lost;
static int submissions_left;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */
__typeof__(fb_step) __real_fb_step;
__typeof__(fb_submit) __real_fb_submit;

fb_status __wrap_fb_step(fb_engine *engine, const fb_output **outputs, size_t *count, fb_error *err)
{
    if (device_lost)
        return fb_fail(err, FB_DEVICE, "the GPU is lost");
    return __real_fb_step(engine, outputs, count, err);
}

fb_status __wrap_fb_submit(fb_engine *engine, const fb_request *request, uint64_t *id,
                           fb_error *err)
{
    if (submissions_left-- == 0)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the prompt");
    return __real_fb_submit(engine, request, id, err);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static fb_engine *engine;
static fb_service *service;

static int open_service(void **state)
{
    static const char *const name = "tiny";
    const fb_options options = {
        .model = "tests/data/tiny", .device = FB_DEVICE_CPU, .threads = 1, .max_model_len = 4096};
    const fb_service_options served = {.model_names = &name, .model_name_count = 1};

    (void)state;
    device_lost = false;
    submissions_left = -1;
    return fb_engine_open(&options, &engine, NULL) ||
           fb_service_open(engine, &served, &service, NULL);
}

static int close_service(void **state)
{
    (void)state;
    fb_service_close(service);
    fb_engine_close(engine);
    return 0;
}

static fb_exchange *start(const char *body)
{
    fb_exchange *exchange = fb_exchange_create(service, fb_api_at("/v1/completions"), NULL);

    fb_exchange_start_text(exchange, fb_text_of(body));
    return exchange;
}

/* Follows the only exchange to its end, and returns its HTTP status. */
static int follow(fb_exchange *exchange, fb_buffer *events)
{
    struct pollfd readable = {.fd = fb_service_descriptor(service), .events = POLLIN};
    fb_news news = {0};

    while (!news.done) {
        if (!fb_service_next(service, &news))
            poll(&readable, 1, -1);
        fb_buffer_add(events, news.events.data, news.events.length);
        fb_buffer_free(&news.events);
    }

    const fb_fault *fault = fb_exchange_outcome(exchange).fault;
    int status = fault ? fault->http_status : 200;

    fb_exchange_free(exchange);
    return status;
}

static void a_lost_device_ends_every_exchange(void **state)
{
    fb_exchange *running = start("{\"prompt\": \"Hi\", \"stream\": true, " ENDLESS "}");
    fb_buffer events = {0};
    fb_error err;

    (void)state;
    device_lost = true;
    assert_int_equal(follow(running, &events), 500);
    assert_non_null(strstr(events.data, "{\"error\":{\"message\":\"the GPU is lost\""));
    assert_int_equal(fb_service_status(service, &err), FB_DEVICE);
    assert_string_equal(err.message, "the GPU is lost");
    assert_int_equal(follow(start("{\"prompt\": \"Later\"}"), &events), 500);
    fb_buffer_free(&events);
}

static void a_refused_prompt_cancels_those_before_it(void **state)
{
    fb_buffer events = {0};

    (void)state;
    submissions_left = 2;
    assert_int_equal(
        follow(start("{\"prompt\": [\"a\", \"b\", \"c\"], \"stream\": true, " ENDLESS "}"),
               &events),
        503);
    assert_int_equal(events.length, 0);
    assert_int_equal(fb_service_measures(service).finished[FB_FINISH_CANCELLED], 2);
    assert_int_equal(follow(start("{\"prompt\": \"Later\"}"), &events), 200);
    fb_buffer_free(&events);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_setup_teardown(a_lost_device_ends_every_exchange, open_service,
                                        close_service),
        cmocka_unit_test_setup_teardown(a_refused_prompt_cancels_those_before_it, open_service,
                                        close_service),
    };

    return cmocka_run_group_tests(tests, NULL, NULL);
}
