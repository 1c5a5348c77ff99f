/* Turns a folder's path or a Hugging Face name into a folder that holds the model.
 *
 * Names go into the cache that huggingface_hub keeps, and follow its environment variables. There
 * are two stages, so that a model which would not fit can be refused before its weights download.
 * A model that is in the cache needs no network.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "finback.h"

typedef struct fb_hub_model fb_hub_model;

/* Called on the caller's thread about ten times a second. Returning false cancels the download. */
typedef bool (*fb_hub_progress)(void *context, uint64_t done_bytes, uint64_t total_bytes);

typedef struct {
    const char *revision; /* A branch, tag or commit; NULL means main. A folder ignores it. */
    bool refresh;         /* Ask the hub where the branch points now, even if it is cached. */
} fb_hub_options;

/* The first stage: fetches the config, tokenizer, templates and index. `options` may be NULL.
 * The caller owns *out, which is NULL on failure. */
fb_status fb_hub_open(const char *model, const fb_hub_options *options, fb_hub_model **out,
                      fb_error *err);
void fb_hub_close(fb_hub_model *model); /* Accepts NULL. */

const char *fb_hub_folder(const fb_hub_model *model);

/* The size of the shards. For a folder, of those that it holds. */
uint64_t fb_hub_weight_bytes(const fb_hub_model *model);

/* How much of that the second stage still has to fetch. */
uint64_t fb_hub_missing_bytes(const fb_hub_model *model);

/* The second stage: fetches the shards that are not there yet. Call it even if no bytes are
 * missing. What a failed call fetched is kept for the next. `progress` may be NULL. */
fb_status fb_hub_download(fb_hub_model *model, fb_hub_progress progress, void *context,
                          fb_error *err);
