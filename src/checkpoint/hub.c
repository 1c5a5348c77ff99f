#include "checkpoint/hub.h"

#include <ctype.h>
#include <curl/curl.h>
#include <inttypes.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/numbers.h"
#include "checkpoint/checksum.h"
#include "checkpoint/hub_cache.h"
#include "checkpoint/index.h"
#include "checkpoint/jobs.h"

#define NAME_LIMIT_BYTES 200
#define SMALL_LIMIT_BYTES (256 << 20)

/* Only these and the shards that the index names are fetched, whatever else a hub lists. */
static const struct {
    const char *name;
    bool needed_offline;
} SMALL_FILES[] = {
    {"config.json", true}, /* First: every model must have it. */
    {FB_INDEX_NAME, true},
    {"tokenizer.json", false},
    {"tokenizer_config.json", false},
    {"generation_config.json", false},
    {"chat_template.jinja", false},
};

struct fb_hub_model {
    fb_path folder;
    uint64_t weight_bytes;

    /* The rest serves only a model from the hub. */
    char name[NAME_LIMIT_BYTES + 1], revision[NAME_LIMIT_BYTES + 1];
    fb_hub_cache cache;
    json_t *tree;
    fb_index index;
    fb_hub_file *shards;
    size_t shard_count;
    bool ref_moved; /* The old commit keeps the branch until the new one is whole. */
};

typedef struct {
    fb_hub_model *model;
    fb_hub_progress progress;
    void *context;
} download;

/* "name" or "owner/name". Neither part can be mistaken for a relative path. */
static bool is_hub_name(const char *name)
{
    if (strlen(name) > NAME_LIMIT_BYTES || strchr(name, '/') != strrchr(name, '/') ||
        strstr(name, "--") || !fb_path_stays_inside(name) || *name == '.')
        return false;
    for (; *name; name++)
        if (!isalnum((unsigned char)*name) && !strchr("-._/", *name))
            return false;
    return true;
}

static bool file_size(const fb_hub_model *model, const char *name, uint64_t *out_bytes)
{
    struct stat info;
    fb_path path;

    if (fb_path_format(&path, NULL, "%s/%s", model->folder.text, name) != FB_OK ||
        stat(path.text, &info) != 0)
        return false;
    *out_bytes = (uint64_t)info.st_size;
    return true;
}

/* Sizes the weights from the folder, and tells whether it has every file that a model needs. */
static bool measure_folder(fb_hub_model *model)
{
    fb_index index;
    uint64_t size;
    bool whole = fb_index_read(model->folder.text, &index, NULL) == FB_OK &&
                 file_size(model, "config.json", &size) &&
                 file_size(model, "tokenizer.json", &size);

    for (size_t i = 0; i < index.shard_count; i++)
        if (file_size(model, index.shards[i], &size))
            model->weight_bytes += size;
        else
            whole = false;
    fb_index_free(&index);
    return whole;
}

static fb_status fetch_small_files(fb_hub_model *model, fb_error *err)
{
    static const atomic_bool never = false;

    for (size_t i = 0; i < FB_COUNT(SMALL_FILES); i++) {
        const char *name = SMALL_FILES[i].name;
        fb_hub_file file;

        if (i > 0 && !json_object_get(model->tree, name))
            continue;
        if (model->cache.client.offline && !SMALL_FILES[i].needed_offline)
            continue;
        FB_TRY(fb_hub_cache_find(&model->cache, model->tree, name, &file, err));
        if (file.size_bytes > SMALL_LIMIT_BYTES)
            return fb_fail(err, FB_INVALID, "%s: %" PRIu64 " bytes, over the limit of %d", name,
                           file.size_bytes, SMALL_LIMIT_BYTES);
        FB_TRY(fb_hub_cache_fetch(&model->cache, &file, &never, err));
    }
    return FB_OK;
}

static fb_status find_shards(fb_hub_model *model, fb_error *err)
{
    FB_TRY(fb_index_read(model->folder.text, &model->index, err));
    model->shards = calloc(model->index.shard_count, sizeof *model->shards);
    if (!model->shards)
        return fb_fail(err, FB_NO_MEMORY, "no memory to list the shards");
    model->shard_count = model->index.shard_count;
    model->weight_bytes = 0;
    for (size_t i = 0; i < model->shard_count; i++) {
        FB_TRY(fb_hub_cache_find(&model->cache, model->tree, model->index.shards[i],
                                 &model->shards[i], err));
        model->weight_bytes += model->shards[i].size_bytes;
    }
    return FB_OK;
}

static fb_status open_commit(fb_hub_model *model, fb_error *err)
{
    bool listed;

    FB_TRY(fb_hub_cache_snapshot(&model->cache, &model->folder, err));
    model->tree = fb_hub_cache_read_tree(&model->cache);
    listed = model->tree != NULL;
    if (!listed && measure_folder(model)) /* Older clients keep no list. */
        return FB_OK;
    if (!listed)
        FB_TRY(fb_hub_client_list(&model->cache.client, model->cache.commit, &model->tree, err));
    FB_TRY(fetch_small_files(model, err));
    FB_TRY(find_shards(model, err));
    /* Saved last, because a gated model's list lacks its checksums until access is granted. */
    return listed ? FB_OK : fb_hub_cache_write_tree(&model->cache, model->tree, err);
}

static fb_status open_revision(fb_hub_model *model, bool refresh, fb_error *err)
{
    fb_hub_cache *cache = &model->cache;
    char cached[sizeof cache->commit];
    bool known;

    if (fb_is_hex(model->revision, FB_COMMIT_DIGITS)) {
        memcpy(cache->commit, model->revision, sizeof cache->commit);
        return open_commit(model, err);
    }
    known = fb_hub_cache_read_ref(cache, model->revision);
    memcpy(cached, cache->commit, sizeof cached);
    if (!known || (refresh && !cache->client.offline))
        FB_TRY(fb_hub_client_resolve(&cache->client, model->revision, cache->commit, err));
    FB_TRY(open_commit(model, err));
    model->ref_moved = known && strcmp(cached, cache->commit) != 0;
    return known ? FB_OK : fb_hub_cache_write_ref(cache, model->revision, err);
}

static void start_curl(void)
{
    curl_global_init(CURL_GLOBAL_DEFAULT);
}

static fb_status open_name(fb_hub_model *model, const char *name, const fb_hub_options *options,
                           fb_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    const char *revision = options && options->revision ? options->revision : "main";
    fb_status status;

    if (strlen(revision) > NAME_LIMIT_BYTES || !fb_path_stays_inside(revision))
        return fb_fail(err, FB_INVALID, "revision \"%s\": expected a branch, tag or commit",
                       revision);
    memcpy(model->name, name, strlen(name) + 1);
    memcpy(model->revision, revision, strlen(revision) + 1);
    FB_TRY(fb_hub_cache_init(&model->cache, model->name, err));
    pthread_once(&once, start_curl);
    status = open_revision(model, options && options->refresh, err);
    if (status != FB_OK)
        fb_error_prefix(err, "%s is no folder here; as a hub model at revision %s", name, revision);
    return status;
}

static fb_status open_model(fb_hub_model *model, const char *name, const fb_hub_options *options,
                            fb_error *err)
{
    struct stat info;

    if (stat(name, &info) != 0)
        return is_hub_name(name)
                   ? open_name(model, name, options, err)
                   : fb_fail(err, FB_INVALID,
                             "\"%s\": no such folder, and not a Hugging Face name like owner/model",
                             name);
    if (!S_ISDIR(info.st_mode))
        return fb_fail(err, FB_INVALID, "%s: a file; expected the folder that holds config.json",
                       name);
    FB_TRY(fb_path_format(&model->folder, err, "%s", name));
    measure_folder(model); /* Whoever loads it says what is wrong with it. */
    return FB_OK;
}

fb_status fb_hub_open(const char *model, const fb_hub_options *options, fb_hub_model **out,
                      fb_error *err)
{
    fb_status status;

    *out = calloc(1, sizeof **out);
    if (!*out)
        return fb_fail(err, FB_NO_MEMORY, "%s: no memory to open it", model);
    status = open_model(*out, model, options, err);
    if (status != FB_OK) {
        fb_hub_close(*out);
        *out = NULL;
    }
    return status;
}

void fb_hub_close(fb_hub_model *model)
{
    if (!model)
        return;
    json_decref(model->tree);
    fb_index_free(&model->index);
    free(model->shards);
    free(model);
}

const char *fb_hub_folder(const fb_hub_model *model)
{
    return model->folder.text;
}

uint64_t fb_hub_weight_bytes(const fb_hub_model *model)
{
    return model->weight_bytes;
}

uint64_t fb_hub_missing_bytes(const fb_hub_model *model)
{
    uint64_t missing = 0;

    for (size_t i = 0; i < model->shard_count; i++)
        missing += model->shards[i].size_bytes - model->shards[i].have_bytes;
    return missing;
}

static fb_status fetch_shard(void *context, size_t index, const atomic_bool *stop, fb_error *err)
{
    fb_hub_model *model = ((download *)context)->model;

    return fb_hub_cache_fetch(&model->cache, &model->shards[index], stop, err);
}

static bool report(void *context)
{
    const download *job = context;
    uint64_t total = job->model->weight_bytes;

    return job->progress(job->context, total - fb_hub_missing_bytes(job->model), total);
}

fb_status fb_hub_download(fb_hub_model *model, fb_hub_progress progress, void *context,
                          fb_error *err)
{
    download job = {.model = model, .progress = progress, .context = context};
    fb_jobs jobs = {.count = model->shard_count,
                    .context = &job,
                    .run = fetch_shard,
                    .watch = progress && fb_hub_missing_bytes(model) ? report : NULL};
    fb_status status = fb_jobs_run(&jobs, err);

    if (status != FB_OK)
        fb_error_prefix(err, "%s", model->name);
    else if (model->ref_moved)
        status = fb_hub_cache_write_ref(&model->cache, model->revision, err);
    return status;
}
