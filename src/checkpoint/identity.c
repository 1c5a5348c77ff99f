#include "checkpoint/identity.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/numbers.h"
#include "base/path.h"
#include "base/write.h"
#include "checkpoint/checksum.h"
#include "checkpoint/index.h"
#include "checkpoint/jobs.h"

#define HEX_DIGITS (sizeof(fb_digest_hex) - 1)
#define BLOB_LINK "../blobs/"

/* A file's times are coarse, so a file this new could change again without their showing it. */
#define SETTLED_SECONDS 2

static const char *const OPTIONAL_FILES[] = {"config.json", "tokenizer.json", FB_INDEX_NAME};

typedef struct {
    const char *folder;
    fb_index index;
    fb_digest_hex *hashes; /* Of the optional files, empty where absent, then of the shards. */
} survey;

static const char *file_name(const survey *files, size_t i)
{
    return i < FB_COUNT(OPTIONAL_FILES) ? OPTIONAL_FILES[i]
                                        : files->index.shards[i - FB_COUNT(OPTIONAL_FILES)];
}

static bool take_hash(const char *text, fb_digest_hex *out)
{
    if (!fb_is_hex(text, HEX_DIGITS))
        return false;
    memcpy(out->text, text, sizeof out->text);
    return true;
}

static bool hash_from_link(const char *path, fb_digest_hex *out)
{
    fb_path target = {{0}};
    const char *blob;

    if (readlink(path, target.text, sizeof target.text - 1) < 0)
        return false;
    blob = strstr(target.text, BLOB_LINK);
    return blob && take_hash(blob + strlen(BLOB_LINK), out);
}

/* The note's name covers the change time too, which `cp -p` and `touch` cannot set back. */
static bool locate_note(const char *path, const struct stat *info, fb_path *out)
{
    const int64_t stamp[] = {info->st_size, info->st_mtim.tv_sec, info->st_mtim.tv_nsec,
                             info->st_ctim.tv_sec, info->st_ctim.tv_nsec};
    fb_path real, cache;
    fb_sha256 hash;
    fb_digest key;

    if (time(NULL) - info->st_ctime <= SETTLED_SECONDS || !realpath(path, real.text) ||
        fb_path_user_cache(&cache, NULL) != FB_OK)
        return false;
    fb_sha256_start(&hash);
    fb_sha256_add(&hash, stamp, sizeof stamp);
    fb_sha256_add(&hash, real.text, strlen(real.text));
    key = fb_sha256_finish(&hash);
    return fb_path_format(out, NULL, "%s/finback/sha256/%s", cache.text,
                          fb_digest_to_hex(&key).text) == FB_OK;
}

static bool hash_from_note(const char *note, fb_digest_hex *out)
{
    fb_buffer text = {0};
    bool found = fb_file_read(note, HEX_DIGITS, &text, NULL) == FB_OK && take_hash(text.data, out);

    fb_buffer_free(&text);
    return found;
}

static fb_status hash_file(void *context, size_t i, const atomic_bool *stop, fb_error *err)
{
    const survey *files = context;
    fb_digest_hex *out = &files->hashes[i];
    fb_path path, note;
    struct stat info;
    bool noted;

    FB_TRY(fb_path_format(&path, err, "%s/%s", files->folder, file_name(files, i)));
    if (stat(path.text, &info) != 0)
        return errno == ENOENT && i < FB_COUNT(OPTIONAL_FILES)
                   ? FB_OK
                   : fb_fail(err, FB_IO, "%s: %s", path.text, strerror(errno));
    if (hash_from_link(path.text, out))
        return FB_OK;
    noted = locate_note(path.text, &info, &note);
    if (noted && hash_from_note(note.text, out))
        return FB_OK;
    FB_TRY(fb_checksum_file(path.text, FB_CHECKSUM_SHA256, stop, out, err));
    if (noted)
        fb_file_replace(note.text, out->text, HEX_DIGITS, NULL); /* Failure only costs time. */
    return FB_OK;
}

static fb_status identify(survey *files, fb_digest *out, fb_error *err)
{
    fb_jobs jobs = {.context = files, .run = hash_file};
    fb_sha256 hash;

    FB_TRY(fb_index_read(files->folder, &files->index, err));
    jobs.count = FB_COUNT(OPTIONAL_FILES) + files->index.shard_count;
    files->hashes = calloc(jobs.count, sizeof *files->hashes);
    if (!files->hashes)
        return fb_fail(err, FB_NO_MEMORY, "%s: no memory to hash it", files->folder);
    FB_TRY(fb_jobs_run(&jobs, err));

    fb_sha256_start(&hash);
    for (size_t i = 0; i < jobs.count; i++) {
        fb_sha256_add(&hash, file_name(files, i), strlen(file_name(files, i)) + 1);
        fb_sha256_add(&hash, files->hashes[i].text, HEX_DIGITS);
    }
    *out = fb_sha256_finish(&hash);
    return FB_OK;
}

fb_status fb_checkpoint_identity(const char *folder, fb_digest *out, fb_error *err)
{
    survey files = {.folder = folder};
    fb_status status = identify(&files, out, err);

    fb_index_free(&files.index);
    free(files.hashes);
    return status;
}
