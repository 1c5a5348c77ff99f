/* Runs the hub's stages for tests/python/test_hub.py, and prints what they give as JSON.
 *
 *   hub_driver open|load|pull|refresh|cancel MODEL [REVISION]
 */
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "checkpoint/checkpoint.h"
#include "checkpoint/hub.h"
#include "checkpoint/identity.h"
#include "checkpoint/index.h"

static bool note_progress(void *result, uint64_t done_bytes, uint64_t total_bytes)
{
    json_object_set_new(result, "progress",
                        json_pack("[I, I]", (json_int_t)done_bytes, (json_int_t)total_bytes));
    return true;
}

static bool cancel_once_begun(void *result, uint64_t done_bytes, uint64_t total_bytes)
{
    return note_progress(result, done_bytes, total_bytes) && done_bytes == 0;
}

static fb_status drive(const char *action, fb_hub_model *model, json_t *result, fb_error *err)
{
    fb_hub_progress progress = strcmp(action, "cancel") == 0 ? cancel_once_begun : note_progress;
    const char *folder = fb_hub_folder(model);
    fb_checkpoint *checkpoint;
    fb_digest identity;

    json_object_set_new(result, "folder", json_string(folder));
    json_object_set_new(result, "weight_bytes", json_integer(fb_hub_weight_bytes(model)));
    json_object_set_new(result, "missing_bytes", json_integer(fb_hub_missing_bytes(model)));
    if (strcmp(action, "open") == 0)
        return FB_OK;
    FB_TRY(fb_hub_download(model, progress, result, err));
    FB_TRY(fb_checkpoint_open(folder, &checkpoint, err));
    json_object_set_new(result, "tensors", json_integer(fb_checkpoint_count(checkpoint)));
    fb_checkpoint_close(checkpoint);
    if (strcmp(action, "load") == 0)
        return FB_OK;
    FB_TRY(fb_checkpoint_identity(folder, &identity, err));
    json_object_set_new(result, "identity", json_string(fb_digest_to_hex(&identity).text));
    return FB_OK;
}

int main(int argc, char **argv)
{
    fb_hub_options options;
    fb_hub_model *model;
    json_t *result;
    fb_error err;

    if (argc < 3)
        return 2;
    options = (fb_hub_options){.revision = argv[3], .refresh = strcmp(argv[1], "refresh") == 0};
    result = json_object();
    if (fb_hub_open(argv[2], &options, &model, &err) != FB_OK ||
        drive(argv[1], model, result, &err) != FB_OK)
        json_object_set_new(result, "error", json_string(err.message));
    json_dumpf(result, stdout, 0);
    json_decref(result);
    fb_hub_close(model);
    return 0;
}
