/* Nothing writes a block that a copy has still to read. The CPU's copies are made at once, so here
 * they are put off until they are waited for, which is the latest that a GPU may make them. */
#include "base/hash.h"
#include "engine/engine.h"
#include "engine/harness.h"

enum { MOST_COPIES = 4096, PATIENCE = 50 };

static struct late_copy {
    void *to;
    const void *from;
    size_t bytes;
    fb_digest content;
    bool relayed; /* Its source is still to be written by an earlier copy. */
    int32_t polls;
} copies[MOST_COPIES];
static uint64_t issued, made;

static uint64_t put_off(fb_backend *backend, void *to, const void *from, size_t bytes)
{
    bool relayed = false;

    (void)backend;
    assert_true(issued < MOST_COPIES);
    for (uint64_t i = made; i < issued; i++)
        relayed |= copies[i].to == from;
    copies[issued] = (struct late_copy){to, from, bytes, fb_sha256_of(from, bytes), relayed, 0};
    return ++issued;
}

static bool catch_up(fb_backend *backend, uint64_t ticket, bool wait)
{
    (void)backend;
    if (ticket > made && !wait && ++copies[ticket - 1].polls < PATIENCE)
        return false;
    for (; made < ticket; made++) {
        const struct late_copy *copy = &copies[made];
        fb_digest now = fb_sha256_of(copy->from, copy->bytes);

        if (!copy->relayed)
            assert_memory_equal(&now, &copy->content, sizeof now);
        memcpy(copy->to, copy->from, copy->bytes);
    }
    return true;
}

static void late_copies_change_nothing(void **state)
{
    workload work = make_workload(24);
    fb_options options = plain_options();

    (void)state;
    options.no_speculation = options.no_prefix_caching = false;
    options.max_model_len = 512;
    options.max_num_seqs = 2;
    options.no_host_cache = false;
    options.host_cache_bytes = 64 << 20;
    squeeze_cache(&options, 6);
    reopen(&options);
    engine->backend->transfer = put_off;
    engine->backend->transferred = catch_up;
    set_rig((fb_rig){.fixed = true, .fixed_drafts = FB_MAX_DRAFTS, .overlap = true});
    assert_workload_repeats(&work);
    assert_workload_repeats(&work);
    assert_true(engine->cache.tiers.host_pages > 0);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {on_tiny(late_copies_change_nothing)};

    return run_subject_tests(tests, argc, argv);
}
