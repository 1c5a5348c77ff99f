/* One model's part of huggingface_hub's cache:
 *
 *   models--<owner>--<name>/blobs/<hash>               a file's content, checked
 *                           blobs/<hash>.incomplete    a download under way
 *                           snapshots/<commit>/<file>  a link to its blob
 *                           refs/<branch>              a commit
 *                           trees/<commit>.json        the commit's list of files
 *   .locks/models--<owner>--<name>/<hash>.lock         held by whoever writes that blob
 */
#pragma once

#include "checkpoint/hub_client.h"

typedef struct {
    fb_hub_client client;
    char commit[FB_COMMIT_DIGITS + 1];
    fb_path root, locks;
} fb_hub_cache;

typedef struct {
    const char *name, *hash; /* Borrowed. */
    uint64_t size_bytes;
    _Atomic uint64_t have_bytes;
    bool in_place; /* The snapshot has it, at its full size. */
} fb_hub_file;

/* Leaves `commit` for the caller to fill. Borrows `model`. */
fb_status fb_hub_cache_init(fb_hub_cache *cache, const char *model, fb_error *err);

fb_status fb_hub_cache_snapshot(const fb_hub_cache *cache, fb_path *out, fb_error *err);

/* Sets `commit` from refs/, if the revision is there. */
bool fb_hub_cache_read_ref(fb_hub_cache *cache, const char *revision);
fb_status fb_hub_cache_write_ref(const fb_hub_cache *cache, const char *revision, fb_error *err);

/* The commit's list of files, which the caller owns, or NULL. */
json_t *fb_hub_cache_read_tree(const fb_hub_cache *cache);
fb_status fb_hub_cache_write_tree(const fb_hub_cache *cache, json_t *tree, fb_error *err);

/* Checks a file's entry in the list, and sees how much of the file is on disk. */
fb_status fb_hub_cache_find(const fb_hub_cache *cache, const json_t *tree, const char *name,
                            fb_hub_file *out, fb_error *err);

/* Puts the file in the snapshot: resumes its download, checks it, and only then names it. */
fb_status fb_hub_cache_fetch(const fb_hub_cache *cache, fb_hub_file *file, const atomic_bool *stop,
                             fb_error *err);
