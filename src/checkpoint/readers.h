/* Threads that read from a checkpoint while a step runs, so that many reads are in flight.
 *
 * Readings are taken in order, a part at a time. The first failure sticks, and the parts after it
 * are left out. Nothing is allocated once the threads run.
 */
#pragma once

#include "base/workers.h"

typedef struct fb_readers fb_readers;

/* The caller sets `read`, `context` and `parts`, and keeps the reading in place until it is done.
 * One that was never started, and is zeroed, counts as done. */
typedef struct {
    fb_task task;
    fb_readers *readers;
    int32_t taken, left;

    fb_status (*read)(void *context, int32_t part, void *scratch, fb_error *err);
    void *context;
    int32_t parts;
} fb_reading;

/* Each thread has scratch memory, aligned to a disk block. The caller owns *out, which is NULL on
 * failure. */
fb_status fb_readers_open(int32_t threads, size_t scratch_bytes, fb_readers **out, fb_error *err);
void fb_readers_close(fb_readers *readers); /* Ends the parts under way. Accepts NULL. */

void fb_readers_start(fb_readers *readers, fb_reading *reading);

/* Whether all its parts have ended, well or not. */
bool fb_readers_done(fb_readers *readers, const fb_reading *reading, bool wait);

fb_status fb_readers_status(fb_readers *readers, fb_error *err);
