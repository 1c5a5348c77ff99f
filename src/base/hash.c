/* OpenSSL's direct interface neither allocates nor fails, unlike EVP, and runs the same code. */
#define OPENSSL_API_COMPAT 10101

#include "base/hash.h"

#include <assert.h>
#include <openssl/sha.h>
#include <string.h>

static_assert(sizeof(fb_sha256) >= sizeof(SHA256_CTX), "the state must hold OpenSSL's");

static const char DIGITS[] = "0123456789abcdef";

void fb_sha256_start(fb_sha256 *hash)
{
    SHA256_Init((SHA256_CTX *)hash);
}

void fb_sha256_add(fb_sha256 *hash, const void *bytes, size_t length)
{
    SHA256_Update((SHA256_CTX *)hash, bytes, length);
}

fb_digest fb_sha256_finish(fb_sha256 *hash)
{
    fb_digest digest;

    SHA256_Final(digest.bytes, (SHA256_CTX *)hash);
    return digest;
}

fb_digest fb_sha256_of(const void *bytes, size_t length)
{
    fb_sha256 hash;

    fb_sha256_start(&hash);
    fb_sha256_add(&hash, bytes, length);
    return fb_sha256_finish(&hash);
}

fb_digest_hex fb_digest_to_hex(const fb_digest *digest)
{
    fb_digest_hex hex = {{0}};

    for (size_t i = 0; i < sizeof digest->bytes; i++) {
        hex.text[2 * i] = DIGITS[digest->bytes[i] >> 4];
        hex.text[2 * i + 1] = DIGITS[digest->bytes[i] & 15];
    }
    return hex;
}

bool fb_digest_from_hex(const char *text, fb_digest *out)
{
    size_t digits = 2 * sizeof out->bytes;

    if (strspn(text, DIGITS) != digits || text[digits])
        return false;
    for (size_t i = 0; i < sizeof out->bytes; i++)
        out->bytes[i] = (uint8_t)((strchr(DIGITS, text[2 * i]) - DIGITS) << 4 |
                                  (strchr(DIGITS, text[2 * i + 1]) - DIGITS));
    return true;
}
