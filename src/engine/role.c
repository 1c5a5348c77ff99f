#include "engine/role.h"

#include <stdlib.h>

#include "base/error.h"
#include "engine/engine.h"

static bool lacks_encoder(fb_worker_role role)
{
    return role == FB_WORKER_PREFILL || role == FB_WORKER_DECODE;
}

fb_status fb_role_prepare(fb_role_parts *parts, const fb_options *options, fb_error *err)
{
    if (options->role != FB_WORKER_WHOLE && !options->kv_store)
        return fb_fail(err, FB_INVALID, "role: needs kv_store, through which workers hand over");
    if (lacks_encoder(options->role))
        return fb_vision_workers_open(options->vision_workers, options->vision_api_key,
                                      &parts->vision_workers, err);
    if (options->vision_workers)
        return fb_fail(err, FB_INVALID, "vision_workers: needs the role prefill or decode");
    return FB_OK;
}

fb_status fb_role_start(fb_role_parts *parts, fb_worker_role role, fb_model *model, fb_error *err)
{
    bool takes_images = parts->entries.model->images.max_tokens > 0;

    if (role != FB_WORKER_VISION)
        return takes_images
                   ? fb_supplier_open(&parts->entries, parts->vision_workers, &parts->supplier, err)
                   : FB_OK;
    parts->encoder = (fb_encoder){PTHREAD_MUTEX_INITIALIZER, model};
    return takes_images ? FB_OK
                        : fb_fail(err, FB_INVALID, "role: this model has no vision encoder");
}

void fb_role_close(fb_role_parts *parts)
{
    fb_supplier_close(parts->supplier);
    fb_vision_workers_close(parts->vision_workers);
}

static fb_status supply_image(fb_role_parts *parts, fb_placed_image *image, fb_order **order,
                              fb_error *err)
{
    if (!*order)
        *order = fb_supplier_order(parts->supplier, &image->canvas);
    return *order ? fb_order_poll(*order, &image->embeddings, err)
                  : fb_fail(err, FB_NO_MEMORY, "no memory to ask for it");
}

fb_status fb_role_supply(fb_role_parts *parts, fb_sample *sample, fb_error *err)
{
    const fb_sequence *sequence = &sample->sequence;
    fb_job *job = sample->job;

    for (int32_t i = 0; i < sequence->image_count; i++) {
        fb_status status = fb_sequence_awaits_image(sequence, i)
                               ? supply_image(parts, &job->images[i], &job->orders[i], err)
                               : FB_OK;

        if (status != FB_OK) {
            fb_error_prefix(err, "image %d cannot be read now, so try again", i + 1);
            return status;
        }
    }
    return FB_OK;
}

fb_status fb_encode_image(fb_engine *engine, fb_text request, fb_error *err)
{
    if (engine->info.role != FB_WORKER_VISION)
        return fb_fail(err, FB_INVALID, "only a vision worker encodes images for others");
    return fb_encoder_serve(&engine->role.encoder, &engine->role.entries, request, err);
}
