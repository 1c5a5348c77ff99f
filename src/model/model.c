#include "model/model.h"

#include <assert.h>
#include <stdlib.h>

#include "backend/workspace.h"
#include "base/error.h"
#include "base/numbers.h"
#include "base/path.h"
#include "model/counter.h"
#include "model/family.h"
#include "model/sampling.h"

static const struct {
    const char *model_type;
    const fb_family *family;
} families[] = {
    {"deepseek_v41", &fb_v41_family},
    {"llama", &fb_dense_family},
    {"qwen2", &fb_dense_family},
    {"qwen3", &fb_dense_family},
};

static const fb_family *family_of(fb_config *config)
{
    const char *types[FB_COUNT(families) + 1] = {0};

    for (size_t i = 0; i < FB_COUNT(families); i++)
        types[i] = families[i].model_type;
    return families[fb_config_choice(config, "model_type", types, -1)].family;
}

static bool shares_prompts(const fb_model_limits *limits)
{
    return limits->rank && limits->rank->group.count > 1;
}

/* A model that knows its configuration, and has no weights yet. */
static fb_status configure(const char *dir, const fb_model_limits *limits, fb_backend *backend,
                           fb_model **out, fb_error *err)
{
    const fb_family *family;
    fb_config *config;
    fb_model *model;
    fb_status status;
    fb_path path;

    *out = NULL;
    FB_TRY(fb_path_format(&path, err, "%s/config.json", dir));
    FB_TRY(fb_config_open(path.text, &config, err));
    family = family_of(config);
    model = calloc(1, family->size_bytes);
    if (!model) {
        status = fb_fail(err, FB_NO_MEMORY, "%s: no memory for the model", dir);
        goto done;
    }
    model->family = family;
    model->backend = backend;
    model->limits = *limits;
    if (shares_prompts(limits))
        fb_relay_widen(&model->limits);
    family->configure(model, config);
    status = fb_config_status(config, err);
    if (status != FB_OK)
        goto done;

    *out = model;
    model = NULL;
done:
    fb_config_close(config);
    fb_model_close(model);
    return status;
}

static fb_status load(fb_model *model, fb_loader *loader)
{
    const fb_model_limits *limits = &model->limits;
    fb_backend *backend = model->backend;
    int32_t logit_rows = FB_MAX(limits->logit_rows, limits->spans * model->info.draft_length);
    fb_status queued;

    loader->staging_bytes = fb_step_staged_bytes(limits) + fb_sampling_staged_bytes(model);
    loader->workspace_bytes = FB_BASE_WORKSPACE;
    loader->rank = limits->rank;
    model->family->load(model, loader);
    if (loader->status == FB_OK && shares_prompts(limits)) {
        model->relay = fb_relay_create(model, &loader->staging_bytes);
        if (!model->relay)
            loader->status = fb_fail(loader->err, FB_NO_MEMORY, "no memory to share prompts");
    }
    if (loader->status == FB_OK) {
        model->logits = fb_load_tensor(loader, FB_F32, logit_rows, model->info.vocab_size);
        model->results = backend->alloc(backend, limits->logit_rows * sizeof *model->results);
        backend->reserve(backend, loader->staging_bytes, loader->workspace_bytes);
    }
    /* Also after a failure: copies from the checkpoint may still be queued. */
    queued = backend->finish(backend, loader->status == FB_OK ? loader->err : NULL);
    return loader->status == FB_OK ? queued : loader->status;
}

fb_status fb_model_describe(const char *dir, bool drafts, fb_model_info *info, fb_error *err)
{
    fb_counter counter = fb_counter_make(false);
    fb_model *model;

    FB_TRY(configure(dir, &(fb_model_limits){.drafts = drafts}, &counter.backend, &model, err));
    *info = model->info;
    fb_model_close(model);
    return FB_OK;
}

fb_status fb_model_measure(const char *dir, const fb_model_limits *limits, bool on_host,
                           fb_model_footprint *out, fb_error *err)
{
    fb_counter counter = fb_counter_make(on_host);
    fb_loader loader = {.backend = &counter.backend, .measuring = true, .err = err};
    fb_model *model;
    fb_status status;

    FB_TRY(configure(dir, limits, &counter.backend, &model, err));
    status = load(model, &loader);
    *out = (fb_model_footprint){counter.weight_bytes, counter.activation_bytes, loader.host_bytes,
                                counter.experts, counter.expert_bytes};
    fb_model_close(model);
    return status;
}

fb_status fb_model_floor(const char *dir, const fb_workload *work, fb_floor *out, fb_error *err)
{
    fb_counter counter = fb_counter_make(false);
    fb_model *model;

    assert(work->logit_rows <= work->rows && work->rows <= work->context);
    FB_TRY(configure(dir, &(fb_model_limits){0}, &counter.backend, &model, err));
    *out = model->family->floor(model, work);
    fb_model_close(model);
    return FB_OK;
}

fb_status fb_model_open(const char *dir, bool dummy, const fb_tokenizer *tokenizer,
                        const fb_model_limits *limits, fb_backend *backend, fb_model **out,
                        fb_error *err)
{
    fb_loader loader = {.backend = backend, .tokenizer = tokenizer, .err = err};
    fb_model *model;
    fb_status status;

    *out = NULL;
    FB_TRY(configure(dir, limits, backend, &model, err));
    model->step.histories = calloc(limits->rows, sizeof *model->step.histories);
    model->step.levels = calloc(limits->rows, sizeof *model->step.levels);
    if (!model->step.histories || !model->step.levels) {
        status = fb_fail(err, FB_NO_MEMORY, "%s: no memory for %d rows", dir, limits->rows);
        goto done;
    }
    status = dummy ? FB_OK : fb_checkpoint_open(dir, &model->checkpoint, err);
    if (status != FB_OK)
        goto done;
    if (!dummy && limits->tables_on_disk)
        status = fb_readers_open(FB_TABLE_READERS, 0, &model->readers, err);
    if (status != FB_OK)
        goto done;
    loader.checkpoint = model->checkpoint;
    loader.readers = model->readers;
    status = load(model, &loader);
    if (status != FB_OK)
        goto done;

    *out = model;
    model = NULL;
done:
    fb_model_close(model);
    return status;
}

void fb_model_close(fb_model *model)
{
    if (!model)
        return;
    fb_readers_close(model->readers);
    if (model->family->release)
        model->family->release(model);
    fb_dispatcher_free(model->dispatcher);
    fb_relay_free(model->relay);
    fb_checkpoint_close(model->checkpoint);
    free(model->step.histories);
    free(model->step.levels);
    free(model);
}

const fb_model_info *fb_model_get_info(const fb_model *model)
{
    return &model->info;
}

void fb_model_attach(fb_model *model, void *pages, void *window_pages)
{
    model->pages = pages;
    model->window_pages = window_pages;
}

void fb_model_scramble(fb_model *model, int32_t pages, int32_t window_pages)
{
    model->family->scramble(model, pages, window_pages);
}

double fb_model_experts_hit(fb_model *model)
{
    return model->family->experts_hit ? model->family->experts_hit(model) : 0;
}

void fb_model_bias_routers(fb_model *model, const float *biases)
{
    model->family->bias_routers(model, biases);
}

void fb_model_forward(fb_model *model, const fb_span *spans, int32_t count)
{
    if (model->relay)
        spans = fb_relay_begin(model->relay, spans, &count);
    fb_step_plan(model, spans, count);
    if (model->step.rows.count > 0 || model->dispatcher)
        model->family->forward(model);
    if (model->relay)
        fb_relay_end(model->relay);
    if (model->dispatcher)
        fb_expert_share_tend(fb_dispatcher_experts(model->dispatcher));
}

fb_status fb_model_encode(fb_model *model, const fb_canvas *canvas, void *embeddings, fb_error *err)
{
    assert(model->limits.role == FB_WORKER_VISION);
    return model->family->encode(model, canvas, embeddings, err);
}

uint64_t fb_model_encoded_images(const fb_model *model)
{
    return model->encoded_images;
}

fb_drafts fb_model_draft(fb_model *model, const fb_draft_request *requests, int32_t count,
                         const fb_sampling *sampling)
{
    assert(model->info.draft_length > 0 && count > 0 && count <= model->limits.spans);
    assert(sampling->adjustment_count <= model->limits.adjustments);
    return model->family->draft(model, requests, count, sampling);
}

void fb_model_sit_out_draft(fb_model *model)
{
    if (model->dispatcher && model->info.draft_length > 0)
        model->family->sit_out_draft(model);
}

uint64_t fb_model_expert_moves(const fb_model *model)
{
    return model->dispatcher ? fb_dispatcher_experts(model->dispatcher)->moves : 0;
}

/* A step in which another rank failed has made nothing that may be kept. */
fb_status fb_model_finish(fb_model *model, fb_error *err)
{
    FB_TRY(model->backend->finish(model->backend, err));
    if (model->readers)
        FB_TRY(fb_readers_status(model->readers, err));
    return model->limits.rank ? fb_team_status(model->limits.rank->team, err) : FB_OK;
}

void fb_multiply(fb_backend *backend, const fb_product *products, int32_t count)
{
    fb_product present[FB_MAX_PRODUCTS];
    int32_t kept = 0;

    assert(count <= FB_MAX_PRODUCTS);
    for (int32_t i = 0; i < count; i++)
        if (products[i].matrix && products[i].rows > 0)
            present[kept++] = products[i];
    if (kept > 0)
        backend->products(backend, present, kept);
}

int32_t fb_config_width(fb_config *config, const char *key)
{
    int32_t width = fb_config_int(config, key, 32, 1 << 17);

    fb_config_expect(config, key, width % 32 == 0, "a multiple of 32");
    return width;
}
