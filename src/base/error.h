/* Making and passing on errors. */
#pragma once

#include "finback.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Writes the message, if err is not NULL. */
void fb_error_set(fb_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Puts "<context>: " before the message that a callee left. */
void fb_error_prefix(fb_error *err, const char *format, ...) __attribute__((format(printf, 2, 3)));

#ifdef __cplusplus
}
#endif

/* Sets the message and yields the status. A macro, so that analysers see the value. */
#define fb_fail(err, status, ...) (fb_error_set((err), __VA_ARGS__), (status))

/* Returns from the caller if the call fails. For functions that hold nothing to release. */
#define FB_TRY(call)                                                                               \
    do {                                                                                           \
        fb_status try_status = (call);                                                             \
        if (try_status != FB_OK)                                                                   \
            return try_status;                                                                     \
    } while (0)
