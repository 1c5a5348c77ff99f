/* Which files of a folder hold its weights. */
#pragma once

#include <jansson.h>

#include "finback.h"

#define FB_INDEX_NAME "model.safetensors.index.json"
#define FB_SINGLE_SHARD_NAME "model.safetensors"

typedef struct {
    json_t *weight_map;  /* From tensor to shard. NULL if the folder has no index. */
    const char **shards; /* Sorted. Each stays inside the folder, but need not exist. */
    size_t shard_count;
} fb_index;

/* A folder with no index has the single shard. Call fb_index_free even after a failure. */
fb_status fb_index_read(const char *folder, fb_index *out, fb_error *err);
void fb_index_free(fb_index *index);
