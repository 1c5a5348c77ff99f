#include "engine/rig.h"

#include "base/numbers.h"
#include "engine/engine.h"

void fb_rig_set(fb_engine *engine, const fb_rig *rig)
{
    int32_t rows = engine->layout.limits.rows;

    engine->rig = *rig;
    engine->scheduler.skip_prompts = rig->skip_prompts;
    engine->scheduler.limits.rows = rig->rows > 0 ? FB_MIN(rig->rows, rows) : rows;
}

fb_backend *fb_rig_backend(fb_engine *engine)
{
    return engine->backend;
}

fb_model *fb_rig_model(fb_engine *engine)
{
    return engine->model;
}

const char *fb_rig_folder(const fb_engine *engine)
{
    return fb_hub_folder(engine->hub);
}

int32_t fb_rig_rows(const fb_engine *engine)
{
    return engine->scheduler.rows;
}

void fb_rig_scramble(fb_engine *engine, int64_t pages, int32_t samples)
{
    const int32_t *blocks = engine->layout.device_blocks;
    int32_t windows =
        (FB_OWNED_WINDOWS(1) + 1) * samples + engine->layout.limits.rows / FB_PAGE_TOKENS;

    if (engine->scheduler.cache.enabled)
        fb_model_scramble(engine->model, blocks[FB_PAGES], blocks[FB_WINDOWS]);
    else
        fb_model_scramble(engine->model, (int32_t)FB_MIN(pages, blocks[FB_PAGES]),
                          FB_MIN(windows, blocks[FB_WINDOWS]));
}

void fb_rig_evict(fb_engine *engine, bool host)
{
    fb_tiers_evict(&engine->cache.tiers, host);
    if (engine->cache.store)
        fb_store_flush(engine->cache.store);
}

void fb_rig_forget(fb_engine *engine)
{
    engine->drafting.speculator = (fb_speculator){0};
}
