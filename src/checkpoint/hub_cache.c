#include "checkpoint/hub_cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/write.h"
#include "checkpoint/checksum.h"

#define TREE_FORMAT 1
#define SHA256_DIGITS 64
#define FILE_LIMIT_BYTES ((json_int_t)1 << 44) /* So that sums of sizes cannot overflow. */
#define LOCK_POLL_US 100000

typedef struct {
    fb_path link, blob, partial, lock;
} file_paths;

fb_status fb_hub_cache_init(fb_hub_cache *cache, const char *model, fb_error *err)
{
    const char *slash = strchr(model, '/');
    fb_path name;

    FB_TRY(fb_hub_client_init(&cache->client, model, err));
    FB_TRY(fb_path_format(&name, err, "models--%.*s%s%s", (int)strcspn(model, "/"), model,
                          slash ? "--" : "", slash ? slash + 1 : ""));
    FB_TRY(fb_path_format(&cache->root, err, "%s/%s", cache->client.cache.text, name.text));
    return fb_path_format(&cache->locks, err, "%s/.locks/%s", cache->client.cache.text, name.text);
}

fb_status fb_hub_cache_snapshot(const fb_hub_cache *cache, fb_path *out, fb_error *err)
{
    return fb_path_format(out, err, "%s/snapshots/%s", cache->root.text, cache->commit);
}

static fb_status ref_path(const fb_hub_cache *cache, const char *revision, fb_path *out,
                          fb_error *err)
{
    return fb_path_format(out, err, "%s/refs/%s", cache->root.text, revision);
}

bool fb_hub_cache_read_ref(fb_hub_cache *cache, const char *revision)
{
    fb_buffer text = {0};
    fb_path path;
    bool found = ref_path(cache, revision, &path, NULL) == FB_OK &&
                 fb_file_read(path.text, FB_COMMIT_DIGITS + 2, &text, NULL) == FB_OK;

    if (found) {
        fb_buffer_truncate(&text, strcspn(text.data, "\r\n"));
        found = fb_is_hex(text.data, FB_COMMIT_DIGITS);
    }
    if (found)
        memcpy(cache->commit, text.data, sizeof cache->commit);
    fb_buffer_free(&text);
    return found;
}

fb_status fb_hub_cache_write_ref(const fb_hub_cache *cache, const char *revision, fb_error *err)
{
    fb_path path;

    FB_TRY(ref_path(cache, revision, &path, err));
    return fb_file_replace(path.text, cache->commit, FB_COMMIT_DIGITS, err);
}

static fb_status tree_path(const fb_hub_cache *cache, fb_path *out, fb_error *err)
{
    return fb_path_format(out, err, "%s/trees/%s.json", cache->root.text, cache->commit);
}

json_t *fb_hub_cache_read_tree(const fb_hub_cache *cache)
{
    json_t *saved = NULL, *tree = NULL;
    fb_path path;

    if (tree_path(cache, &path, NULL) == FB_OK &&
        fb_file_read_json(path.text, &saved, NULL) == FB_OK &&
        json_integer_value(json_object_get(saved, "format_version")) == TREE_FORMAT)
        tree = json_incref(json_object_get(saved, "files"));
    json_decref(saved);
    return tree;
}

fb_status fb_hub_cache_write_tree(const fb_hub_cache *cache, json_t *tree, fb_error *err)
{
    fb_status status;
    json_t *saved;
    fb_path path;
    char *text;

    FB_TRY(tree_path(cache, &path, err));
    saved = json_pack("{s:i, s:O}", "format_version", TREE_FORMAT, "files", tree);
    text = json_dumps(saved, JSON_INDENT(1));
    status = text ? fb_file_replace(path.text, text, strlen(text), err)
                  : fb_fail(err, FB_NO_MEMORY, "%s: no memory to write it", path.text);
    free(text);
    json_decref(saved);
    return status;
}

static fb_status locate(const fb_hub_cache *cache, const fb_hub_file *file, file_paths *out,
                        fb_error *err)
{
    fb_path snapshot;

    FB_TRY(fb_hub_cache_snapshot(cache, &snapshot, err));
    FB_TRY(fb_path_format(&out->link, err, "%s/%s", snapshot.text, file->name));
    FB_TRY(fb_path_format(&out->blob, err, "%s/blobs/%s", cache->root.text, file->hash));
    FB_TRY(fb_path_format(&out->partial, err, "%s.incomplete", out->blob.text));
    return fb_path_format(&out->lock, err, "%s/%s.lock", cache->locks.text, file->hash);
}

static bool is_whole(const fb_hub_file *file, const fb_path *path)
{
    struct stat info;

    return stat(path->text, &info) == 0 && (uint64_t)info.st_size == file->size_bytes;
}

static uint64_t resumable_bytes(const fb_hub_file *file, const file_paths *paths)
{
    struct stat info;

    if (stat(paths->partial.text, &info) != 0 || (uint64_t)info.st_size > file->size_bytes)
        return 0;
    return (uint64_t)info.st_size;
}

fb_status fb_hub_cache_find(const fb_hub_cache *cache, const json_t *tree, const char *name,
                            fb_hub_file *out, fb_error *err)
{
    const json_t *entry = json_object_get(tree, name), *size = json_object_get(entry, "size");
    const json_t *large = json_object_get(entry, "lfs_sha256");
    const char *hash = json_string_value(large ? large : json_object_get(entry, "blob_id"));
    file_paths paths;

    if (!entry)
        return fb_fail(err, FB_INVALID, "the hub has no %s", name);
    if (!json_is_integer(size) || json_integer_value(size) < 0 ||
        json_integer_value(size) > FILE_LIMIT_BYTES ||
        !fb_is_hex(hash, large ? SHA256_DIGITS : FB_COMMIT_DIGITS))
        return fb_fail(err, FB_IO, "%s: the hub gives no valid size and checksum", name);
    *out = (fb_hub_file){.name = name, .hash = hash, .size_bytes = json_integer_value(size)};
    FB_TRY(locate(cache, out, &paths, err));
    out->in_place = is_whole(out, &paths.link);
    out->have_bytes = out->in_place || is_whole(out, &paths.blob) ? out->size_bytes
                                                                  : resumable_bytes(out, &paths);
    return FB_OK;
}

/* Fetches what follows the first `kept_bytes` of the partial file, and checks the whole. */
static fb_status complete(const fb_hub_client *client, const fb_hub_transfer *transfer,
                          const fb_hub_file *file, const char *partial, uint64_t kept_bytes,
                          fb_error *err)
{
    fb_checksum kind = strlen(file->hash) == SHA256_DIGITS ? FB_CHECKSUM_SHA256 : FB_CHECKSUM_GIT;
    fb_digest_hex found;

    if (ftruncate(transfer->fd, (off_t)kept_bytes) != 0)
        return fb_fail(err, FB_IO, "%s: %s", partial, strerror(errno));
    *transfer->have_bytes = kept_bytes;
    if (kept_bytes < file->size_bytes)
        FB_TRY(fb_hub_client_fetch(client, transfer, err));
    FB_TRY(fb_checksum_file(partial, kind, transfer->stop, &found, err));
    if (strcmp(found.text, file->hash) == 0)
        return FB_OK;
    if (kept_bytes) /* The damage may be in what was kept. */
        return complete(client, transfer, file, partial, 0, err);
    unlink(partial);
    *transfer->have_bytes = 0;
    return fb_fail(err, FB_IO, "the download's checksum is %s, expected %s", found.text,
                   file->hash);
}

static fb_status download_blob(const fb_hub_cache *cache, fb_hub_file *file,
                               const file_paths *paths, const atomic_bool *stop, fb_error *err)
{
    fb_hub_transfer transfer = {.commit = cache->commit,
                                .name = file->name,
                                .size_bytes = file->size_bytes,
                                .have_bytes = &file->have_bytes,
                                .stop = stop};
    const char *partial = paths->partial.text;
    fb_status status;

    FB_TRY(fb_path_make_parents(partial, 0777, err));
    transfer.fd = open(partial, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (transfer.fd < 0)
        return fb_fail(err, FB_IO, "%s: %s", partial, strerror(errno));
    status = complete(&cache->client, &transfer, file, partial, resumable_bytes(file, paths), err);
    if (status == FB_OK && (fsync(transfer.fd) != 0 || rename(partial, paths->blob.text) != 0))
        status = fb_fail(err, FB_IO, "%s: %s", partial, strerror(errno));
    close(transfer.fd);
    return status;
}

/* The link is relative, so that the cache can be moved or mounted elsewhere. */
static fb_status link_blob(const fb_hub_file *file, const char *link, fb_error *err)
{
    fb_buffer target = {0};
    fb_status status = FB_OK;

    FB_TRY(fb_path_make_parents(link, 0777, err));
    for (const char *at = strchr(file->name, '/'); at; at = strchr(at + 1, '/'))
        fb_buffer_puts(&target, "../");
    fb_buffer_printf(&target, "../../blobs/%s", file->hash);
    unlink(link);
    if (target.failed || symlink(target.data, link) != 0)
        status = fb_fail(err, FB_IO, "%s: cannot link it: %s", link, strerror(errno));
    fb_buffer_free(&target);
    return status;
}

static fb_status fetch_locked(const fb_hub_cache *cache, fb_hub_file *file, const file_paths *paths,
                              int lock, const atomic_bool *stop, fb_error *err)
{
    /* Where the file system has no locks, the checksum still keeps damage out. */
    while (flock(lock, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
        if (*stop)
            return fb_fail(err, FB_IO, "cancelled");
        file->have_bytes = resumable_bytes(file, paths); /* The other process's progress. */
        usleep(LOCK_POLL_US);
    }
    if (!is_whole(file, &paths->link) && !is_whole(file, &paths->blob))
        FB_TRY(download_blob(cache, file, paths, stop, err));
    if (!is_whole(file, &paths->link))
        FB_TRY(link_blob(file, paths->link.text, err));
    file->have_bytes = file->size_bytes;
    file->in_place = true;
    return FB_OK;
}

fb_status fb_hub_cache_fetch(const fb_hub_cache *cache, fb_hub_file *file, const atomic_bool *stop,
                             fb_error *err)
{
    file_paths paths;
    fb_status status;
    int lock;

    if (file->in_place)
        return FB_OK;
    FB_TRY(locate(cache, file, &paths, err));
    FB_TRY(fb_path_make_parents(paths.lock.text, 0777, err));
    lock = open(paths.lock.text, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
    if (lock < 0)
        return fb_fail(err, FB_IO, "%s: %s", paths.lock.text, strerror(errno));
    status = fetch_locked(cache, file, &paths, lock, stop, err);
    close(lock);
    if (status != FB_OK)
        fb_error_prefix(err, "%s", file->name);
    return status;
}
