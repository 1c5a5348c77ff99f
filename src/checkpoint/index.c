#include "checkpoint/index.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "base/error.h"
#include "base/file.h"
#include "base/path.h"

static int by_text(const void *left, const void *right)
{
    return strcmp(*(const char *const *)left, *(const char *const *)right);
}

static fb_status read_weight_map(const char *path, fb_index *index, fb_error *err)
{
    json_t *root;

    FB_TRY(fb_file_read_json(path, &root, err));
    index->weight_map = json_incref(json_object_get(root, "weight_map"));
    json_decref(root);
    if (json_object_size(index->weight_map) == 0)
        return fb_fail(err, FB_INVALID, "%s: weight_map must map tensors to files", path);
    return FB_OK;
}

static fb_status list_shards(const char *path, fb_index *index, fb_error *err)
{
    const char *tensor;
    size_t count = 0;
    json_t *value;

    json_object_foreach (index->weight_map, tensor, value) {
        const char *shard = json_string_value(value);

        if (!shard || strlen(shard) != json_string_length(value) || !fb_path_stays_inside(shard))
            return fb_fail(err, FB_INVALID, "%s: weight_map: %s must name a file inside the folder",
                           path, tensor);
        if (count == 0 || strcmp(shard, index->shards[count - 1]) != 0)
            index->shards[count++] = shard;
    }
    qsort(index->shards, count, sizeof *index->shards, by_text);
    for (size_t i = 0; i < count; i++)
        if (i == 0 || strcmp(index->shards[i], index->shards[i - 1]) != 0)
            index->shards[index->shard_count++] = index->shards[i];
    return FB_OK;
}

fb_status fb_index_read(const char *folder, fb_index *out, fb_error *err)
{
    struct stat info;
    fb_path path;

    *out = (fb_index){0};
    FB_TRY(fb_path_format(&path, err, "%s/" FB_INDEX_NAME, folder));
    if (lstat(path.text, &info) == 0 || errno != ENOENT)
        FB_TRY(read_weight_map(path.text, out, err));
    out->shards = calloc(json_object_size(out->weight_map) + 1, sizeof *out->shards);
    if (!out->shards)
        return fb_fail(err, FB_NO_MEMORY, "%s: no memory to read it", path.text);
    if (out->weight_map)
        return list_shards(path.text, out, err);
    out->shards[out->shard_count++] = FB_SINGLE_SHARD_NAME;
    return FB_OK;
}

void fb_index_free(fb_index *index)
{
    json_decref(index->weight_map);
    free(index->shards);
    *index = (fb_index){0};
}
