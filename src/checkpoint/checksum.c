#include "checkpoint/checksum.h"

#include <errno.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"

fb_status fb_checksum_file(const char *path, fb_checksum kind, const atomic_bool *stop,
                           fb_digest_hex *out, fb_error *err)
{
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    FILE *file = fopen(path, "rbe");
    fb_status status = FB_OK;
    fb_digest digest = {{0}};
    char chunk[1 << 16];
    unsigned digest_bytes;
    struct stat info;
    size_t got;

    if (!file || fstat(fileno(file), &info) != 0) {
        status = fb_fail(err, FB_IO, "%s: %s", path, strerror(errno));
        goto done;
    }
    if (!hash || !EVP_DigestInit(hash, kind == FB_CHECKSUM_GIT ? EVP_sha1() : EVP_sha256())) {
        status = fb_fail(err, FB_NO_MEMORY, "%s: OpenSSL cannot start a hash", path);
        goto done;
    }
    if (kind == FB_CHECKSUM_GIT)
        EVP_DigestUpdate(hash, chunk, sprintf(chunk, "blob %lld", (long long)info.st_size) + 1);
    while (!*stop && (got = fread(chunk, 1, sizeof chunk, file)) > 0)
        EVP_DigestUpdate(hash, chunk, got);
    if (!feof(file)) {
        status = fb_fail(err, FB_IO, "%s: %s", path, *stop ? "cancelled" : strerror(errno));
        goto done;
    }
    EVP_DigestFinal(hash, digest.bytes, &digest_bytes);
    *out = fb_digest_to_hex(&digest);
    out->text[2 * digest_bytes] = '\0';
done:
    if (file)
        fclose(file);
    EVP_MD_CTX_free(hash);
    return status;
}

bool fb_is_hex(const char *text, size_t digits)
{
    return text && strspn(text, "0123456789abcdef") == digits && !text[digits];
}
