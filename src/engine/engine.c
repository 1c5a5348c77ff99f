/* Opening and closing an engine, and the calls that any thread may make. */
#include "engine/engine.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/gpu_count.h"
#include "base/error.h"
#include "base/file.h"
#include "base/numbers.h"
#include "base/path.h"
#include "base/system.h"
#include "checkpoint/identity.h"
#include "engine/setup.h"

#define SMALL_MODEL "HuggingFaceTB/SmolLM2-135M-Instruct"
#define CONFIG_LIMIT_BYTES (16 << 20)

/* Changes whenever the layout or the naming of the store's entries does. */
#define CACHE_VERSION 1

void fb_engine_log(const fb_engine *engine, const char *format, ...)
{
    char line[sizeof(fb_error) + 128];
    va_list args;

    va_start(args, format);
    vsnprintf(line, sizeof line, format, args);
    va_end(args);
    if (engine->log)
        engine->log(engine->log_context, line);
}

static fb_status hash_weights(const fb_engine *engine, fb_digest *out, fb_error *err)
{
    const char *folder = fb_hub_folder(engine->hub);
    fb_buffer config = {0};
    fb_path path;

    if (!engine->dummy_weights)
        return fb_checkpoint_identity(folder, out, err);
    FB_TRY(fb_path_format(&path, err, "%s/config.json", folder));

    fb_status status = fb_file_read(path.text, CONFIG_LIMIT_BYTES, &config, err);

    *out = fb_sha256_of(config.data, config.length);
    fb_buffer_free(&config);
    return status;
}

/* A digest of the weights, the numerics id and the settings. */
static fb_status identify(const fb_engine *engine, const uint64_t *settings, size_t count,
                          fb_digest *out, fb_error *err)
{
    const char *numerics = engine->info.numerics;
    fb_sha256 hash;

    FB_TRY(hash_weights(engine, out, err));
    fb_sha256_start(&hash);
    fb_sha256_add(&hash, out, sizeof *out);
    fb_sha256_add(&hash, numerics, strlen(numerics) + 1);
    fb_sha256_add(&hash, settings, count * sizeof *settings);
    *out = fb_sha256_finish(&hash);
    return FB_OK;
}

fb_status fb_engine_identity(const fb_engine *engine, char out[65], fb_error *err)
{
    uint64_t processed = engine->batch.sampling.processed_logprobs;
    fb_digest digest;

    FB_TRY(identify(engine, &processed, 1, &digest, err));

    fb_digest_hex hex = fb_digest_to_hex(&digest);

    memcpy(out, hex.text, sizeof hex.text);
    return FB_OK;
}

/* Only pages that outlive the engine need names that say what made them. */
static fb_status choose_root(fb_engine *engine, fb_error *err)
{
    const fb_model_info *info = fb_model_get_info(engine->model);
    const uint64_t settings[] = {CACHE_VERSION, info->page_bytes, info->window_page_bytes};

    return engine->cache.store && !engine->borrows
               ? identify(engine, settings, FB_COUNT(settings), &engine->root, err)
               : FB_OK;
}

/* Images' entries do not depend on the cache's layout, which a vision worker does not have. */
static fb_status take_role(fb_engine *engine, fb_error *err)
{
    const uint64_t version = CACHE_VERSION;
    fb_image_entries *entries = &engine->role.entries;

    if (engine->cache.store && engine->info.role != FB_WORKER_VISION)
        memcpy(engine->info.store_id, fb_digest_to_hex(&engine->root).text,
               sizeof engine->info.store_id - 1);
    if (engine->info.role == FB_WORKER_WHOLE)
        return FB_OK;
    *entries =
        (fb_image_entries){.store = engine->cache.store, .model = fb_model_get_info(engine->model)};
    FB_TRY(identify(engine, &version, 1, &entries->root, err));
    return fb_role_start(&engine->role, engine->info.role, engine->model, err);
}

static fb_status plan(fb_engine *engine, const fb_options *options, fb_error *err)
{
    const fb_layout *layout = &engine->layout;

    FB_TRY(fb_role_prepare(&engine->role, options, err));
    FB_TRY(fb_open_device(options, &engine->backend, err));
    FB_TRY(fb_locate_model(options, false, &engine->hub, err));
    FB_TRY(fb_layout_make(options, engine->hub, engine->backend, &engine->layout, err));
    if (!layout->plan.fits)
        return fb_fail(err, FB_NO_MEMORY,
                       "%s does not fit: %s. A small model to try is " SMALL_MODEL,
                       options->model ? options->model : FB_DEFAULT_MODEL, layout->plan.reason);
    if (!options->max_model_len && layout->plan.max_model_len < layout->info.max_positions)
        fb_engine_log(engine,
                      "The context is %d tokens, not the model's %d: the cache holds no more",
                      layout->plan.max_model_len, layout->info.max_positions);
    if (layout->plan.expert_bytes > 0)
        fb_engine_log(engine,
                      "Of %.1f GB of experts, the device keeps %.1f GB and streams the rest",
                      layout->plan.expert_bytes / 1e9, layout->plan.device_expert_bytes / 1e9);
    engine->info = (fb_info){.numerics = engine->backend->numerics,
                             .vocab_size = layout->info.vocab_size,
                             .max_drafts = layout->max_drafts,
                             .plan = layout->plan,
                             .role = options->role};
    return FB_OK;
}

fb_status fb_engine_prepare(fb_engine *engine, const fb_options *options, fb_error *err)
{
    FB_TRY(plan(engine, options, err));
    FB_TRY(fb_codec_read(fb_hub_folder(engine->hub), options->dummy_weights, &engine->codec, err));
    FB_TRY(fb_cache_open_store(&engine->cache, options, err));
    return options->dummy_weights
               ? FB_OK
               : fb_hub_download(engine->hub, options->progress, options->context, err);
}

fb_status fb_engine_prepare_beside(fb_engine *engine, const fb_engine *first,
                                   const fb_options *options, int32_t index, fb_error *err)
{
    engine->borrows = true;
    engine->hub = first->hub;
    engine->codec = first->codec;
    engine->info = first->info;
    engine->layout = first->layout;
    FB_TRY(fb_role_prepare(&engine->role, options, err));
    FB_TRY(fb_open_rank_device(options, index, &engine->backend, err));
    return fb_cache_open_store(&engine->cache, options, err);
}

static fb_status load(fb_engine *engine, const fb_options *options, fb_error *err)
{
    const char *folder = fb_hub_folder(engine->hub);
    double start = fb_system_seconds();

    FB_TRY(fb_model_open(folder, options->dummy_weights, engine->codec->tokenizer,
                         &engine->layout.limits, engine->backend, &engine->model, err));
    if (!options->dummy_weights && !engine->backend->is_host && !engine->borrows) {
        const fb_plan *made = &engine->layout.plan;
        uint64_t experts = made->host_expert_bytes == made->expert_bytes ? made->expert_bytes : 0;
        double gb = (made->weight_bytes + experts) / 1e9, seconds = fb_system_seconds() - start;

        fb_engine_log(engine, "Loaded %.1f GB of weights in %.2f s (%.1f GB/s).", gb, seconds,
                      gb / seconds);
    }
    FB_TRY(fb_cache_attach(&engine->cache, engine->backend, engine->model, &engine->layout, err));
    FB_TRY(choose_root(engine, err));
    return take_role(engine, err);
}

static int32_t replay_from(const void *model, int32_t cached, int32_t exact_from)
{
    return fb_model_replay_from(model, cached, exact_from);
}

static fb_status assemble(fb_engine *engine, const fb_options *options, fb_error *err)
{
    const fb_model_limits *limits = &engine->layout.limits;
    const fb_prefix_cache cache = {.tiers = &engine->cache.tiers,
                                   .enabled = !options->no_prefix_caching,
                                   .has_windows = engine->layout.info.window_page_bytes > 0,
                                   .replay_from = replay_from,
                                   .model = engine->model};

    engine->job_context = (fb_job_context){.codec = engine->codec,
                                           .model = fb_model_get_info(engine->model),
                                           .vocab_size = engine->info.vocab_size,
                                           .max_model_len = limits->positions,
                                           .root = cache.enabled ? &engine->root : NULL};
    engine->drafting = (fb_drafting){.model = engine->model,
                                     .scheduler = &engine->scheduler,
                                     .batch = &engine->batch,
                                     .rig = &engine->rig,
                                     .max_drafts = engine->info.max_drafts};
    engine->pixel_cache =
        fb_pixel_cache_create(&engine->job_context.model->images, engine->layout.pixel_cache_bytes);
    if (!engine->pixel_cache || !fb_scheduler_init(&engine->scheduler, &cache, limits) ||
        !fb_batch_init(&engine->batch, limits, options->processed_logprobs) ||
        !fb_drafting_init(&engine->drafting) || !fb_outputs_init(&engine->outputs, limits->spans))
        return fb_fail(err, FB_NO_MEMORY, "no memory for steps of %d sequences", limits->spans);
    engine->scheduler.max_image_tokens = engine->layout.info.step_image_tokens;
    engine->scheduler.awaits_images = engine->role.supplier != NULL;
    engine->scheduler.longest_unshared = engine->layout.ranks.group_size > 1 ? limits->rows : 0;
    return fb_masks_init(&engine->masks, engine->codec, engine->info.vocab_size, limits->logit_rows,
                         engine->backend->gang, err);
}

fb_status fb_engine_load(fb_engine *engine, const fb_options *options, fb_error *err)
{
    FB_TRY(load(engine, options, err));
    return assemble(engine, options, err);
}

fb_status fb_engine_create(const fb_options *options, fb_engine **out, fb_error *err)
{
    fb_engine *engine = *out = calloc(1, sizeof *engine);

    if (!engine)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the engine");
    engine->dummy_weights = options->dummy_weights;
    engine->log = options->log;
    engine->log_context = options->context;
    fb_inbox_init(&engine->inbox);
    STAILQ_INIT(&engine->news);
    STAILQ_INIT(&engine->stopped);
    STAILQ_INIT(&engine->retired);
    return FB_OK;
}

fb_status fb_engine_open(const fb_options *options, fb_engine **out, fb_error *err)
{
    fb_options chosen = *options;
    fb_engine *engine;
    fb_status status;

    *out = NULL;
    if (options->planned_gpu_bytes)
        return fb_fail(err, FB_INVALID, "planned_gpu_bytes: only a plan can assume a GPU");
    FB_TRY(fb_default_ranks(&chosen, fb_gpu_count, err));
    if (chosen.data_parallel_size > 1)
        return fb_front_open(&chosen, out, err);
    FB_TRY(fb_engine_create(options, &engine, err));
    status = fb_engine_prepare(engine, options, err);
    if (status == FB_OK)
        status = fb_engine_load(engine, options, err);
    if (status == FB_OK)
        *out = engine;
    else
        fb_engine_free(engine);
    return status;
}

void fb_engine_close(fb_engine *engine)
{
    if (engine && engine->front)
        fb_front_close(engine->front);
    else
        fb_engine_free(engine);
}

void fb_engine_free(fb_engine *engine)
{
    if (!engine)
        return;
    if (engine->in_progress)
        fb_model_finish(engine->model, NULL);
    for (fb_sample *sample = STAILQ_FIRST(&engine->stopped); sample;
         sample = STAILQ_NEXT(sample, news_link))
        fb_scheduler_remove(&engine->scheduler, &sample->sequence); /* For its snapshot. */
    fb_job_queue_free(&engine->retired);
    fb_inbox_destroy(&engine->inbox);
    fb_masks_destroy(&engine->masks);
    fb_pixel_cache_free(engine->pixel_cache);
    fb_outputs_destroy(&engine->outputs);
    fb_drafting_destroy(&engine->drafting);
    fb_batch_destroy(&engine->batch);
    fb_scheduler_destroy(&engine->scheduler);
    fb_role_close(&engine->role);
    fb_cache_close(&engine->cache);
    fb_model_close(engine->model);
    if (engine->backend)
        engine->backend->close(engine->backend);
    if (!engine->borrows) {
        fb_codec_close(engine->codec);
        fb_hub_close(engine->hub);
    }
    free(engine);
}

const fb_info *fb_engine_info(const fb_engine *engine)
{
    return &engine->info;
}

const fb_codec *fb_engine_codec(const fb_engine *engine)
{
    return engine->codec;
}

fb_status fb_engine_make_job(fb_engine *engine, const fb_request *request, fb_job **out,
                             fb_error *err)
{
    FB_TRY(fb_job_create(&engine->job_context, request, out, err));

    fb_status status = fb_masks_constrain(&engine->masks, request, *out, err);

    if (status != FB_OK)
        fb_job_free(*out);
    return status;
}

fb_status fb_submit(fb_engine *engine, const fb_request *request, uint64_t *id, fb_error *err)
{
    fb_job *job;

    if (engine->info.role == FB_WORKER_VISION)
        return fb_fail(err, FB_INVALID, "this is a vision worker, which generates no text");
    FB_TRY(fb_engine_make_job(engine, request, &job, err));

    fb_status status = engine->front ? fb_front_add(engine->front, request, job, id, err)
                                     : fb_inbox_add(&engine->inbox, job, id, err);

    if (status != FB_OK)
        fb_job_free(job);
    return status;
}

void fb_cancel(fb_engine *engine, uint64_t id)
{
    if (engine->front)
        fb_front_cancel(engine->front, id);
    else
        fb_inbox_cancel(&engine->inbox, id);
}

void fb_wake(fb_engine *engine)
{
    fb_bell_wake(engine->front ? fb_front_bell(engine->front) : &engine->inbox.bell);
}

fb_stats fb_engine_stats(fb_engine *engine)
{
    if (engine->front)
        return fb_front_stats(engine->front);

    fb_stats stats = fb_inbox_stats(&engine->inbox);

    stats.encoded_images = fb_model_encoded_images(engine->model);
    return stats;
}
