/* The store's queues and threads. Readers share each read in slices. One writer takes the puts in
 * order, and looks for the medium while it is away, so that no read waits on a dead server. */
#include "store/store.h"

#include <assert.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <time.h>
#include <xxhash.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/system.h"
#include "store/medium.h"

#define FORMAT_VERSION 1
#define READERS 4
#define SLICE_ITEMS 16 /* In one call to the medium: a server gets them in one round trip. */
#define SLICE_BYTES (4 << 20)
#define RECONNECT_PERIOD_NS 250000000

static_assert(sizeof(fb_entry_header) == 64, "the header has no padding");

struct fb_store_read {
    fb_store *store;
    fb_store_item *items;
    size_t count, begun;
    atomic_size_t unfinished;
    TAILQ_ENTRY(fb_store_read) link; /* Queued while begun < count. */
};

typedef struct put {
    STAILQ_ENTRY(put) link;
    fb_entry *entry; /* Follows this struct, in the same allocation. */
} put;

typedef struct {
    fb_store *store;
    void *handle;
    pthread_t thread;
    bool started;
} worker;

struct fb_store {
    const fb_medium *medium;
    fb_store_options options;
    worker workers[1 + READERS]; /* The writer first. */

    pthread_mutex_t lock; /* Guards the rest, and is never held during I/O or a copy. */
    pthread_cond_t for_readers, for_writer, for_callers;
    TAILQ_HEAD(, fb_store_read) reads;
    STAILQ_HEAD(, put) puts;
    size_t queued_bytes;
    uint64_t queued_count, settled_count;
    fb_store_stats stats;
    bool closing;
};

static fb_entry_header seal(const fb_digest *key, const void *value, size_t size_bytes)
{
    fb_entry_header header = {.magic = {'F', 'B', 'K', 'V'},
                              .version = FORMAT_VERSION,
                              .size_bytes = size_bytes,
                              .key = *key};

    XXH128_canonicalFromHash((XXH128_canonical_t *)header.checksum,
                             XXH3_128bits(value, size_bytes));
    return header;
}

static size_t put_size(size_t value_bytes)
{
    return sizeof(put) + sizeof(fb_entry) + value_bytes;
}

/* The threads hold the lock, except around I/O. */

static void note_outcome(fb_store *store, fb_status status, const fb_error *error)
{
    if (status == FB_OK)
        return;
    store->stats.faults++;
    store->stats.last_fault = *error;
    if (status == FB_IO) {
        store->stats.away = true;
        pthread_cond_signal(&store->for_writer);
    }
}

/* Takes items from the first read, which then goes last, so that a long one holds up no other. */
static size_t take_slice(fb_store *store, fb_store_read *read)
{
    size_t count = 0, bytes = 0;

    for (; read->begun < read->count && count < SLICE_ITEMS && bytes < SLICE_BYTES; count++) {
        const fb_store_item *item = &read->items[read->begun++];

        bytes += item->buffer ? item->size_bytes : 0;
    }
    TAILQ_REMOVE(&store->reads, read, link);
    if (read->begun < read->count)
        TAILQ_INSERT_TAIL(&store->reads, read, link);
    return count;
}

static fb_status read_slice(const worker *self, fb_store_item *items, size_t count,
                            uint64_t *damaged, fb_error *err)
{
    const fb_medium *medium = self->store->medium;
    fb_entry_header headers[SLICE_ITEMS];
    fb_status status = medium->get(self->handle, items, headers, count, err);

    for (size_t i = 0; i < count; i++) {
        fb_entry_header expected;

        if (!items[i].found || !items[i].buffer)
            continue;
        expected = seal(&items[i].key, items[i].buffer, items[i].size_bytes);
        if (memcmp(&expected, &headers[i], sizeof expected) != 0) {
            items[i].found = false;
            medium->remove(self->handle, &items[i].key);
            ++*damaged;
        }
    }
    return status;
}

static void serve_read(const worker *self, fb_store_read *read)
{
    fb_store *store = self->store;
    fb_store_item *items = read->items + read->begun;
    size_t count = take_slice(store, read);

    if (!store->stats.away) {
        uint64_t damaged = 0;
        fb_status status;
        fb_error error;

        pthread_mutex_unlock(&store->lock);
        status = read_slice(self, items, count, &damaged, &error);
        pthread_mutex_lock(&store->lock);
        note_outcome(store, status, &error);
        store->stats.damaged += damaged;
    }
    for (size_t i = 0; i < count; i++)
        if (items[i].buffer) {
            ++*(items[i].found ? &store->stats.hits : &store->stats.misses);
            store->stats.read_bytes += items[i].found ? items[i].size_bytes : 0;
        }
    if (atomic_fetch_sub(&read->unfinished, count) == count)
        pthread_cond_broadcast(&store->for_callers);
}

static void *run_reader(void *argument)
{
    const worker *self = argument;
    fb_store *store = self->store;

    pthread_mutex_lock(&store->lock);
    while (!store->closing)
        if (TAILQ_EMPTY(&store->reads))
            pthread_cond_wait(&store->for_readers, &store->lock);
        else
            serve_read(self, TAILQ_FIRST(&store->reads));
    pthread_mutex_unlock(&store->lock);
    return NULL;
}

static void serve_puts(const worker *self)
{
    fb_store *store = self->store;
    put *taken[SLICE_ITEMS];
    const fb_entry *entries[SLICE_ITEMS];
    size_t sizes[SLICE_ITEMS], count = 0;
    bool written[SLICE_ITEMS] = {0}, away = store->stats.away;
    fb_status status = FB_OK;
    fb_error error;

    for (size_t bytes = 0;
         !STAILQ_EMPTY(&store->puts) && count < SLICE_ITEMS && bytes < SLICE_BYTES; count++) {
        taken[count] = STAILQ_FIRST(&store->puts);
        STAILQ_REMOVE_HEAD(&store->puts, link);
        entries[count] = taken[count]->entry;
        sizes[count] = entries[count]->header.size_bytes;
        bytes += sizes[count];
    }
    pthread_mutex_unlock(&store->lock);
    for (size_t i = 0; i < count; i++)
        taken[i]->entry->header = seal(&entries[i]->header.key, entries[i]->value, sizes[i]);
    if (!away)
        status = store->medium->put(self->handle, entries, count, written, &error);
    for (size_t i = 0; i < count; i++)
        free(taken[i]);
    pthread_mutex_lock(&store->lock);

    note_outcome(store, status, &error);
    for (size_t i = 0; i < count; i++) {
        ++*(written[i] ? &store->stats.written : &store->stats.dropped);
        store->stats.written_bytes += written[i] ? sizes[i] : 0;
        store->queued_bytes -= put_size(sizes[i]);
    }
    store->settled_count += count;
    pthread_cond_broadcast(&store->for_callers);
}

static void reconnect_after_pause(const worker *self)
{
    fb_store *store = self->store;
    struct timespec until = fb_system_deadline(RECONNECT_PERIOD_NS);
    fb_status status;

    if (pthread_cond_timedwait(&store->for_writer, &store->lock, &until) == 0)
        return;
    pthread_mutex_unlock(&store->lock);
    status = store->medium->connect(self->handle, NULL);
    pthread_mutex_lock(&store->lock);
    store->stats.away = status != FB_OK;
}

static void *run_writer(void *argument)
{
    const worker *self = argument;
    fb_store *store = self->store;

    pthread_mutex_lock(&store->lock);
    while (!store->closing || !STAILQ_EMPTY(&store->puts))
        if (!STAILQ_EMPTY(&store->puts))
            serve_puts(self);
        else if (store->stats.away)
            reconnect_after_pause(self);
        else
            pthread_cond_wait(&store->for_writer, &store->lock);
    pthread_mutex_unlock(&store->lock);
    return NULL;
}

/* The threads take no signals: a closed socket or a file size limit must be an error, not fatal. */
static fb_status start_worker(worker *self, void *(*run)(void *), fb_error *err)
{
    sigset_t all, before;

    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    self->started = pthread_create(&self->thread, NULL, run, self) == 0;
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return self->started ? FB_OK : fb_fail(err, FB_NO_MEMORY, "cannot start the store's threads");
}

static fb_status start(fb_store *store, fb_error *err)
{
    for (size_t i = 0; i < FB_COUNT(store->workers); i++) {
        store->workers[i].store = store;
        FB_TRY(store->medium->open(&store->options, &store->workers[i].handle, err));
    }
    FB_TRY(store->medium->connect(store->workers[0].handle, err));
    for (size_t i = 0; i < FB_COUNT(store->workers); i++)
        FB_TRY(start_worker(&store->workers[i], i == 0 ? run_writer : run_reader, err));
    return FB_OK;
}

fb_status fb_store_open(const fb_store_options *options, fb_store **out, fb_error *err)
{
    fb_store *store = malloc(sizeof *store);
    fb_status status;

    *out = NULL;
    if (!store)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the store");
    *store = (fb_store){
        .medium = strstr(options->location, "://") ? &fb_medium_redis : &fb_medium_folder,
        .options = *options,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .for_readers = PTHREAD_COND_INITIALIZER,
        .for_writer = PTHREAD_COND_INITIALIZER,
        .for_callers = PTHREAD_COND_INITIALIZER,
        .reads = TAILQ_HEAD_INITIALIZER(store->reads),
        .puts = STAILQ_HEAD_INITIALIZER(store->puts),
    };
    if (!options->capacity_bytes)
        store->options.capacity_bytes = FB_STORE_DEFAULT_CAPACITY_BYTES;
    if (!options->queue_bytes)
        store->options.queue_bytes = FB_STORE_DEFAULT_QUEUE_BYTES;
    status = start(store, err);
    if (status == FB_OK)
        *out = store;
    else
        fb_store_close(store);
    return status;
}

void fb_store_close(fb_store *store)
{
    if (!store)
        return;
    pthread_mutex_lock(&store->lock);
    assert(TAILQ_EMPTY(&store->reads));
    store->closing = true;
    pthread_cond_broadcast(&store->for_readers);
    pthread_cond_signal(&store->for_writer);
    pthread_mutex_unlock(&store->lock);
    for (size_t i = 0; i < FB_COUNT(store->workers); i++) {
        if (store->workers[i].started)
            pthread_join(store->workers[i].thread, NULL);
        store->medium->close(store->workers[i].handle);
    }
    free(store);
}

fb_store_read *fb_store_get(fb_store *store, fb_store_item *items, size_t count)
{
    fb_store_read *read = count ? malloc(sizeof *read) : NULL;

    for (size_t i = 0; i < count; i++)
        items[i].found = false;
    if (!read)
        return NULL;
    *read = (fb_store_read){.store = store, .items = items, .count = count, .unfinished = count};
    pthread_mutex_lock(&store->lock);
    TAILQ_INSERT_TAIL(&store->reads, read, link);
    pthread_cond_broadcast(&store->for_readers);
    pthread_mutex_unlock(&store->lock);
    return read;
}

bool fb_store_read_done(const fb_store_read *read)
{
    return !read || read->unfinished == 0;
}

void fb_store_read_cancel(fb_store_read *read)
{
    if (!read)
        return;
    pthread_mutex_lock(&read->store->lock);
    if (read->begun < read->count) {
        TAILQ_REMOVE(&read->store->reads, read, link);
        read->unfinished -= read->count - read->begun;
        read->begun = read->count;
        pthread_cond_broadcast(&read->store->for_callers);
    }
    pthread_mutex_unlock(&read->store->lock);
}

void fb_store_read_free(fb_store_read *read)
{
    if (!read)
        return;
    pthread_mutex_lock(&read->store->lock);
    while (read->unfinished)
        pthread_cond_wait(&read->store->for_callers, &read->store->lock);
    pthread_mutex_unlock(&read->store->lock);
    free(read);
}

bool fb_store_put(fb_store *store, const fb_digest *key, const void *value, size_t size_bytes)
{
    size_t size = put_size(size_bytes);
    put *copy = NULL;
    bool admitted;

    pthread_mutex_lock(&store->lock);
    admitted = !store->stats.away && size <= store->options.queue_bytes - store->queued_bytes;
    store->queued_bytes += admitted ? size : 0;
    pthread_mutex_unlock(&store->lock);

    if (admitted)
        copy = malloc(size);
    if (copy) {
        copy->entry = (fb_entry *)(copy + 1);
        copy->entry->header = (fb_entry_header){.key = *key, .size_bytes = size_bytes};
        memcpy(copy->entry->value, value, size_bytes);
    }

    pthread_mutex_lock(&store->lock);
    if (copy) {
        STAILQ_INSERT_TAIL(&store->puts, copy, link);
        store->queued_count++;
        pthread_cond_signal(&store->for_writer);
    } else {
        store->queued_bytes -= admitted ? size : 0;
        store->stats.dropped++;
        admitted = false;
    }
    pthread_mutex_unlock(&store->lock);
    return admitted;
}

void fb_store_flush(fb_store *store)
{
    pthread_mutex_lock(&store->lock);
    for (uint64_t queued = store->queued_count; store->settled_count < queued;)
        pthread_cond_wait(&store->for_callers, &store->lock);
    pthread_mutex_unlock(&store->lock);
}

fb_store_stats fb_store_get_stats(fb_store *store)
{
    fb_store_stats stats;

    pthread_mutex_lock(&store->lock);
    stats = store->stats;
    pthread_mutex_unlock(&store->lock);
    return stats;
}
