/* The back end that runs nothing, for what the model asks at sizes that no test could run. */
#include <stdlib.h>

#include "model/rig.h"

static uint8_t *staging;
static size_t staging_bytes, staged_bytes;

static void reserve(fb_backend *backend, size_t bytes, size_t workspace_bytes)
{
    (void)backend, (void)workspace_bytes;
    staging = rig_alloc(bytes, 1);
    staging_bytes = bytes;
}

static void *stage(fb_backend *backend, size_t bytes)
{
    (void)backend;
    staged_bytes += fb_staged_bytes(bytes);
    assert_true(staged_bytes <= staging_bytes);
    return staging + staged_bytes - fb_staged_bytes(bytes);
}

static void *upload(fb_backend *backend, void *staged, size_t bytes)
{
    (void)backend, (void)bytes;
    return staged;
}

static fb_status finish(fb_backend *backend, fb_error *err)
{
    (void)backend, (void)err;
    staged_bytes = 0;
    return FB_OK;
}

static void products(fb_backend *backend, const fb_product *list, int32_t count)
{
    (void)backend, (void)list, (void)count;
}

#define IGNORE(name)                                                                               \
    static void ignore_##name(fb_backend *backend, const fb_##name##_op *op)                       \
    {                                                                                              \
        (void)backend, (void)op;                                                                   \
    }
#define INSTALL(name) backend->name = ignore_##name;
#define EACH_OPERATION(DO)                                                                         \
    DO(embed)                                                                                      \
    DO(norm)                                                                                       \
    DO(mix)                                                                                        \
    DO(unpack) DO(engram) DO(latents) DO(compress) DO(index_keys) DO(select) DO(attend) DO(moe)

EACH_OPERATION(IGNORE)

void idle_operations(fb_backend *backend)
{
    backend->products = products;
    EACH_OPERATION(INSTALL)
}

fb_backend *idle_backend(void)
{
    static fb_counter counter;
    static fb_gang *gang;
    fb_backend *backend = &counter.backend;

    if (!gang && fb_gang_open(1, &gang, NULL) != FB_OK)
        abort();
    counter = fb_counter_make(false);
    backend->gang = gang;
    backend->reserve = reserve;
    backend->stage = stage;
    backend->upload = upload;
    backend->finish = finish;
    idle_operations(backend);
    return backend;
}
