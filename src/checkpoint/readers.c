#include "checkpoint/readers.h"

#include <assert.h>
#include <pthread.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/numbers.h"
#include "checkpoint/checkpoint.h"

struct fb_readers {
    fb_workers *workers;
    uint8_t *scratch;
    size_t scratch_bytes;

    pthread_mutex_t mutex; /* For the rest, and for the readings' counts. */
    pthread_cond_t ended;
    bool closing;
    fb_status status;
    fb_error error;
};

static void read_part(fb_task *task, int worker)
{
    fb_reading *reading = (fb_reading *)task;
    fb_readers *readers = reading->readers;
    void *scratch = readers->scratch + worker * readers->scratch_bytes;
    fb_error error;

    pthread_mutex_lock(&readers->mutex);

    int32_t part = reading->taken++;

    if (readers->status == FB_OK && !readers->closing) {
        pthread_mutex_unlock(&readers->mutex);

        fb_status status = reading->read(reading->context, part, scratch, &error);

        pthread_mutex_lock(&readers->mutex);
        if (status != FB_OK && readers->status == FB_OK) {
            readers->status = status;
            readers->error = error;
        }
    }
    if (--reading->left == 0)
        pthread_cond_broadcast(&readers->ended);
    pthread_mutex_unlock(&readers->mutex);
}

fb_status fb_readers_open(int32_t threads, size_t scratch_bytes, fb_readers **out, fb_error *err)
{
    size_t each = FB_ROUND_UP(FB_MAX(scratch_bytes, 1), FB_DISK_BLOCK_BYTES);
    uint8_t *scratch = aligned_alloc(FB_DISK_BLOCK_BYTES, threads * each);
    fb_readers *readers = scratch ? malloc(sizeof *readers) : NULL;

    *out = NULL;
    if (!readers) {
        free(scratch);
        return fb_fail(err, FB_NO_MEMORY, "no memory for the threads that read the checkpoint");
    }
    *readers = (fb_readers){.scratch = scratch,
                            .scratch_bytes = each,
                            .mutex = PTHREAD_MUTEX_INITIALIZER,
                            .ended = PTHREAD_COND_INITIALIZER};

    fb_status status = fb_workers_open(threads, &readers->workers, err);

    if (status == FB_OK)
        *out = readers;
    else
        fb_readers_close(readers);
    return status;
}

void fb_readers_close(fb_readers *readers)
{
    if (!readers)
        return;
    pthread_mutex_lock(&readers->mutex);
    readers->closing = true;
    pthread_mutex_unlock(&readers->mutex);
    fb_workers_close(readers->workers);
    free(readers->scratch);
    free(readers);
}

void fb_readers_start(fb_readers *readers, fb_reading *reading)
{
    assert(reading->parts > 0 && reading->left == 0);
    reading->task.run = read_part;
    reading->readers = readers;
    reading->taken = 0;
    reading->left = reading->parts;
    fb_workers_repeat(readers->workers, &reading->task, reading->parts);
}

bool fb_readers_done(fb_readers *readers, const fb_reading *reading, bool wait)
{
    pthread_mutex_lock(&readers->mutex);
    while (wait && reading->left > 0)
        pthread_cond_wait(&readers->ended, &readers->mutex);

    bool done = reading->left == 0;

    pthread_mutex_unlock(&readers->mutex);
    return done;
}

fb_status fb_readers_status(fb_readers *readers, fb_error *err)
{
    pthread_mutex_lock(&readers->mutex);

    fb_status status = readers->status;

    pthread_mutex_unlock(&readers->mutex);
    return status == FB_OK ? FB_OK : fb_fail(err, status, "%s", readers->error.message);
}
