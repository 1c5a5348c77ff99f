/* The hub's HTTP interface, for one model. */
#pragma once

#include <jansson.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#include "base/path.h"

#define FB_COMMIT_DIGITS 40

/* Read-only once set up, so threads may share it. */
typedef struct {
    const char *model; /* Borrowed. */
    char endpoint[1024], token[4096];
    bool offline;
    fb_path cache;
} fb_hub_client;

/* Reads the environment, and makes no request. */
fb_status fb_hub_client_init(fb_hub_client *client, const char *model, fb_error *err);

/* The commit that a branch or tag points at. */
fb_status fb_hub_client_resolve(const fb_hub_client *client, const char *revision,
                                char commit[FB_COMMIT_DIGITS + 1], fb_error *err);

/* A commit's files, as huggingface_hub keeps them: {path: {size, blob_id, lfs_sha256, ...}}.
 * Names and values are as the hub sent them, unchecked. The caller owns *out. */
fb_status fb_hub_client_list(const fb_hub_client *client, const char *commit, json_t **out,
                             fb_error *err);

typedef struct {
    const char *commit, *name;
    uint64_t size_bytes;
    int fd;                       /* Open for appending. */
    _Atomic uint64_t *have_bytes; /* The length of that file, kept up to date. */
    const atomic_bool *stop;
} fb_hub_transfer;

/* Fetches the rest of a file, and tries again where the failure may pass. */
fb_status fb_hub_client_fetch(const fb_hub_client *client, const fb_hub_transfer *transfer,
                              fb_error *err);
