/* The two hashes by which a hub names a file's content. */
#pragma once

#include <stdatomic.h>

#include "base/hash.h"
#include "finback.h"

typedef enum {
    FB_CHECKSUM_SHA256, /* Of the content; large files have it. */
    FB_CHECKSUM_GIT,    /* SHA-1 of "blob <size>\0" and the content. */
} fb_checksum;

/* Gives up once *stop is set. */
fb_status fb_checksum_file(const char *path, fb_checksum kind, const atomic_bool *stop,
                           fb_digest_hex *out, fb_error *err);

/* Whether the text is this many lower-case hexadecimal digits. */
bool fb_is_hex(const char *text, size_t digits);
