/* The stated limits that no command reaches, or only after a long wait, in a process with little
 * memory and time. The linker sends the library's clock through this file. */
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <sys/file.h>
#include <sys/resource.h>
#include <unistd.h>

#include "base/file.h"
#include "base/numbers.h"
#include "base/system.h"
#include "fuzz/fuzz.h"
#include "protocol/protocol.h"
#include "scratch.h"
#include "store/store.h"

#define PICTURE "tests/fuzz/seeds/image/alpha.png"

/* The whole program ends sooner than either deadline would by the true clock. */
enum { MIB = 1 << 20, MEMORY_BYTES = 640 * MIB, CPU_SECONDS = 5, WALL_SECONDS = 25 };

static atomic_int skipped_ms, other_threads_ahead_ms;

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */
__typeof__(fb_system_seconds) __real_fb_system_seconds;

double __wrap_fb_system_seconds(void)
{
    return __real_fb_system_seconds() +
           1e-3 * (skipped_ms + (gettid() == getpid() ? 0 : other_threads_ahead_ms));
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static fb_engine *open_engine(fb_options options)
{
    fb_engine *engine;

    options.model = "tests/data/tiny";
    options.device = FB_DEVICE_CPU;
    options.threads = 1;
    options.max_model_len = 1024;
    options.cache_bytes = 32 << 20;
    options.no_host_cache = true;
    assert_ok(fb_engine_open(&options, &engine, &err));
    return engine;
}

static void stop_strings(void **state)
{
    static const char bytes[65] = "stop";
    fb_engine *engine = open_engine((fb_options){0});
    fb_request request = fb_request_defaults();
    fb_text stops[257];

    (void)state;
    for (size_t i = 0; i < FB_COUNT(stops); i++)
        stops[i] = (fb_text){bytes, 64};
    request.prompt = &(int32_t){5};
    request.prompt_count = 1;
    request.stops = stops;
    request.stop_count = 256;
    assert_ok(fb_submit(engine, &request, NULL, &err));
    stops[0].length++;
    assert_fails(fb_submit(engine, &request, NULL, &err), FB_INVALID, "over the limit of 16384");
    request.stop_count++;
    assert_fails(fb_submit(engine, &request, NULL, &err), FB_INVALID, "stop: more than 256");
    fb_engine_close(engine);
}

/* The writer waits for a lock, while more is put than the process could hold. */
static void the_stores_queue(void **state)
{
    static char value[MIB];
    fb_store *store;
    int ledger, queued = 0;

    assert_ok(fb_store_open(&(fb_store_options){.location = *state}, &store, &err));
    ledger = open(scratch_path(*state, "finback-store").text, O_RDONLY);
    assert_int_equal(flock(ledger, LOCK_EX), 0);
    for (int i = 0; i < 2048; i++)
        queued += fb_store_put(store, &(fb_digest){0}, value, sizeof value);
    assert_int_equal(queued, 255); /* Their headers count too. */
    close(ledger);
    fb_store_flush(store);
    assert_int_equal(fb_store_get_stats(store).dropped, 2048 - 255);
    assert_true(fb_store_put(store, &(fb_digest){0}, value, sizeof value));
    fb_store_close(store);
}

/* The path says how many milliseconds the download seems to take. */
static void send_picture(const char *request, fb_buffer *reply)
{
    skipped_ms += (int)strtol(request + strlen("GET /"), NULL, 10);
    fb_buffer_puts(reply, "\r\n");
    require_ok(fb_file_read(PICTURE, MIB, reply, &err));
}

static fb_fault show_two(fb_service *service, const char *first, int first_ms, const char *second)
{
    struct pollfd readable = {.fd = fb_service_descriptor(service), .events = POLLIN};
    fb_exchange *exchange = fb_exchange_create(service, fb_api_at("/v1/chat/completions"), NULL);
    fb_buffer body = {0};

    fb_buffer_printf(&body,
                     "{\"max_tokens\": 1, \"messages\": [{\"role\": \"user\", \"content\": ["
                     "{\"type\": \"image_url\", \"image_url\": \"%s/%d\"},"
                     "{\"type\": \"image_url\", \"image_url\": \"%s/0\"}]}]}",
                     first, first_ms, second);
    fb_exchange_start_text(exchange, fb_text_in(&body));
    for (fb_news news = {0}; !news.done;)
        if (!fb_service_next(service, &news))
            poll(&readable, 1, -1);

    const fb_fault *fault = fb_exchange_outcome(exchange).fault;
    fb_fault outcome = fault ? *fault : (fb_fault){.http_status = 200};

    fb_exchange_free(exchange);
    fb_buffer_free(&body);
    return outcome;
}

static void a_requests_downloads_share_30_seconds(void **state)
{
    const loopback_port deaf = open_port();
    const char *const slow = open_site(200, send_picture), *const name = "tiny";
    const char *const hosts[] = {slow + strlen("http://"), deaf.url + strlen("http://")};
    const fb_service_options options = {
        .model_names = &name, .model_name_count = 1, .media = {NULL, hosts, FB_COUNT(hosts)}};
    fb_engine *engine = open_engine((fb_options){0});
    fb_service *service;

    (void)state;
    assert_ok(fb_service_open(engine, &options, &service, &err));

    fb_fault late = show_two(service, slow, 29900, deaf.url);

    assert_int_equal(late.http_status, 400);
    assert_non_null(strstr(late.error.message, "[1].image_url: cannot fetch the image: Timeout"));
    assert_int_equal(show_two(service, slow, 20000, slow).http_status, 200);
    fb_service_close(service);
    fb_engine_close(engine);
    close(deaf.listener);
}

/* This thread orders the image, and another asks for it. */
static void vision_workers_have_60_seconds(void **state)
{
    const loopback_port deaf = open_port();
    fb_engine *engine = open_engine(
        (fb_options){.role = FB_WORKER_DECODE, .kv_store = *state, .vision_workers = deaf.url});
    fb_request request = fb_request_defaults();
    const fb_output *outputs = NULL;
    fb_buffer file = {0};
    fb_tokens prompt = {0};
    fb_image image, placed;
    const fb_message message = {.images = &image, .image_count = 1};

    other_threads_ahead_ms = 59900;
    assert_ok(fb_file_read(PICTURE, MIB, &file, &err));
    assert_ok(fb_image_open(engine, fb_text_in(&file), &image, &err));
    assert_ok(fb_render_with_images(fb_engine_codec(engine),
                                    &(fb_conversation){.messages = &message, .message_count = 1},
                                    &prompt, NULL, &placed, &err));
    request.prompt = prompt.ids;
    request.prompt_count = prompt.count;
    request.images = &placed;
    request.image_count = 1;
    assert_ok(fb_submit(engine, &request, NULL, &err));
    for (size_t count = 0; count == 0;)
        assert_ok(fb_step(engine, &outputs, &count, &err));
    assert_int_equal(outputs->status, FB_UNAVAILABLE);
    assert_non_null(strstr(outputs->message, "number 1 of 1: Timeout"));
    other_threads_ahead_ms = 0;
    fb_image_close(&image);
    fb_engine_close(engine);
    fb_buffer_free(&file);
    free(prompt.ids);
    close(deaf.listener);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(stop_strings),
        scratch_test(the_stores_queue),
        cmocka_unit_test(a_requests_downloads_share_30_seconds),
        scratch_test(vision_workers_have_60_seconds),
    };

    if (!SANITIZED) { /* A sanitizer needs more of both. */
        setrlimit(RLIMIT_DATA, &(struct rlimit){MEMORY_BYTES, MEMORY_BYTES});
        setrlimit(RLIMIT_CPU, &(struct rlimit){CPU_SECONDS, CPU_SECONDS});
    }
    alarm(WALL_SECONDS);
    return cmocka_run_group_tests(tests, NULL, NULL);
}
