/* SHA-256, for keys and for checking downloads. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

typedef struct {
    uint8_t bytes[32];
} fb_digest;

typedef struct {
    char text[65];
} fb_digest_hex;

/* A hash in progress. It owns nothing, so it may be copied to hash several continuations. */
typedef struct {
    uint64_t state[14];
} fb_sha256;

void fb_sha256_start(fb_sha256 *hash);
void fb_sha256_add(fb_sha256 *hash, const void *bytes, size_t length);
fb_digest fb_sha256_finish(fb_sha256 *hash);

fb_digest fb_sha256_of(const void *bytes, size_t length);

fb_digest_hex fb_digest_to_hex(const fb_digest *digest);

/* Accepts exactly 64 lower-case hexadecimal digits. */
bool fb_digest_from_hex(const char *text, fb_digest *out);
