/* File names and folders. */
#pragma once

#include <limits.h>
#include <stdbool.h>
#include <sys/types.h>

#include "finback.h"

typedef struct {
    char text[PATH_MAX];
} fb_path;

/* Fails, and does not truncate, when the result is too long. */
fb_status fb_path_format(fb_path *out, fb_error *err, const char *format, ...)
    __attribute__((format(printf, 3, 4)));

/* Whether `name`, appended to a folder, stays below it: it has no control character or backslash,
 * and none of its parts is empty, "." or "..". */
bool fb_path_stays_inside(const char *name);

/* Creates the folders that lead to `path`: every part of it that a slash follows. */
fb_status fb_path_make_parents(const char *path, mode_t mode, fb_error *err);

/* The path in an environment variable, with a leading "~/" expanded. If the variable is unset or
 * empty, `name` in the folder `base`. */
fb_status fb_path_from_env(fb_path *out, const char *variable, const char *base, const char *name,
                           fb_error *err);

/* $XDG_CACHE_HOME, or ~/.cache. */
fb_status fb_path_user_cache(fb_path *out, fb_error *err);
