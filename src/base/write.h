/* Writing files. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

#include "finback.h"

/* Goes on after short writes. On failure, errno says why. */
bool fb_write_all(int fd, const void *bytes, size_t length);

/* Creates or replaces a file, and the folders above it. Readers see the old content or the new. */
fb_status fb_file_replace(const char *path, const void *bytes, size_t length, fb_error *err);
