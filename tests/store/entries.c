#include "entries.h"

#include <pthread.h>
#include <sched.h>

#define CALLERS 4
#define CALLER_ENTRIES 50

fb_store *open_store(const char *location, uint64_t capacity_bytes)
{
    fb_store_options options = {.location = location, .capacity_bytes = capacity_bytes};
    fb_store *store;

    assert_ok(fb_store_open(&options, &store, &err));
    return store;
}

fb_digest key_of(int number)
{
    return fb_sha256_of(&number, sizeof number);
}

static uint8_t *value_of(int number, size_t size_bytes)
{
    uint64_t *words = malloc(size_bytes + sizeof *words), state = number;

    for (size_t i = 0; i <= size_bytes / sizeof *words; i++)
        words[i] = state = state * 6364136223846793005u + 1442695040888963407u;
    return (uint8_t *)words;
}

bool put_entry(fb_store *store, int number, size_t size_bytes)
{
    uint8_t *value = value_of(number, size_bytes);
    fb_digest key = key_of(number);
    bool queued = fb_store_put(store, &key, value, size_bytes);

    free(value);
    return queued;
}

void put_range(fb_store *store, int first, int count, size_t size_bytes)
{
    for (int i = 0; i < count; i++)
        assert_true(put_entry(store, first + i, size_bytes));
    fb_store_flush(store);
}

static int look_up(fb_store *store, int first, int count, size_t size_bytes, bool read)
{
    fb_store_item *items = calloc(count, sizeof *items);
    int hits = 0;

    for (int i = 0; i < count; i++)
        items[i] =
            (fb_store_item){key_of(first + i), size_bytes, read ? malloc(size_bytes) : NULL, true};
    fb_store_read_free(fb_store_get(store, items, count));
    for (int i = 0; i < count; i++) {
        if (read && items[i].found) {
            uint8_t *value = value_of(first + i, size_bytes);

            assert_int_equal(memcmp(items[i].buffer, value, size_bytes), 0);
            free(value);
        }
        hits += items[i].found;
        free(items[i].buffer);
    }
    free(items);
    return hits;
}

int count_hits(fb_store *store, int first, int count, size_t size_bytes)
{
    return look_up(store, first, count, size_bytes, true);
}

int count_present(fb_store *store, int first, int count, size_t size_bytes)
{
    return look_up(store, first, count, size_bytes, false);
}

/* As the engine does it. */
static void check_by_polling(const char *location)
{
    fb_store_item item = {.key = key_of(0), .size_bytes = PAGE_BYTES};
    fb_store *store = open_store(location, 0);
    fb_store_read *read = fb_store_get(store, &item, 1);

    while (!fb_store_read_done(read))
        sched_yield();
    assert_true(item.found);
    fb_store_read_free(read);
    fb_store_close(store);
}

void check_round_trip(const char *location)
{
    fb_store *store = open_store(location, 0);
    fb_store_stats stats;

    assert_int_equal(count_hits(store, 0, 3, PAGE_BYTES), 0);
    put_range(store, 0, 40, PAGE_BYTES);
    assert_int_equal(fb_store_get_stats(store).written_bytes, 40 * PAGE_BYTES);
    for (int i = 100; i < 103; i++)
        assert_true(put_entry(store, i, SNAPSHOT_BYTES));
    fb_store_close(store); /* Writes what is queued. */

    store = open_store(location, 0);
    assert_int_equal(count_hits(store, 0, 50, PAGE_BYTES), 40);
    assert_int_equal(count_hits(store, 100, 3, SNAPSHOT_BYTES), 3);
    assert_int_equal(count_present(store, 30, 20, PAGE_BYTES), 10);
    stats = fb_store_get_stats(store);
    assert_int_equal(stats.hits, 43);
    assert_int_equal(stats.misses, 10);
    assert_int_equal(stats.faults + stats.damaged, 0);

    assert_int_equal(count_hits(store, 0, 1, PAGE_BYTES - 1), 0);
    assert_int_equal(count_present(store, 0, 1, PAGE_BYTES + 1), 0);
    assert_true(fb_store_read_done(fb_store_get(store, NULL, 0)));
    fb_store_close(store);
    check_by_polling(location);
}

static void *put_and_get(void *store)
{
    for (int i = 0; i < CALLER_ENTRIES; i++) {
        put_entry(store, i, PAGE_BYTES);
        count_hits(store, i / 2, 4, PAGE_BYTES);
    }
    return NULL;
}

void check_concurrent_callers(const char *location)
{
    fb_store *store = open_store(location, 0);
    pthread_t callers[CALLERS];

    for (int i = 0; i < CALLERS; i++)
        assert_int_equal(pthread_create(&callers[i], NULL, put_and_get, store), 0);
    for (int i = 0; i < CALLERS; i++)
        pthread_join(callers[i], NULL);
    fb_store_flush(store);
    assert_int_equal(count_hits(store, 0, CALLER_ENTRIES, PAGE_BYTES), CALLER_ENTRIES);
    assert_int_equal(fb_store_get_stats(store).damaged, 0);
    fb_store_close(store);
}
