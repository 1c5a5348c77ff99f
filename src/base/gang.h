/* Threads that share out a loop with their caller, as often as every few microseconds.
 *
 * The caller waits for the tasks, never for the threads: one that is asleep, or whose core another
 * program has, only loses its share to the others. One thread at a time uses a gang.
 */
#pragma once

#include "finback.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct fb_gang fb_gang;

/* `threads` counts the caller. The caller owns *out, which is NULL on failure. */
fb_status fb_gang_open(int32_t threads, fb_gang **out, fb_error *err);
void fb_gang_close(fb_gang *gang); /* Accepts NULL. */

/* `thread` is 0 for the caller. No two tasks that run at once have the same. */
typedef void fb_gang_task(void *context, int64_t index, int32_t thread);

/* Runs tasks [0, count) in any order, and allocates nothing. Without `rouse` it calls for no help,
 * which suits work of a few microseconds. */
void fb_gang_run(fb_gang *gang, fb_gang_task *task, void *context, int64_t count, bool rouse);

/* For a task: whether its thread will probably run the one after it next. */
bool fb_gang_is_followed(const fb_gang *gang, int64_t index, int32_t thread);

#ifdef __cplusplus
}
#endif
