#include "settings.h"

#include "cluster/placement.h"

static const char *string_at(fb_field settings, const char *key)
{
    fb_field field = fb_member(settings, key);

    return field.value ? fb_field_text(field).data : NULL;
}

/* Zero, which is the engine's default, if it is unset. */
static int64_t count_at(fb_field settings, const char *key, int64_t most)
{
    return fb_field_integer(fb_member(settings, key), 1, most, 0);
}

static void read_model(fb_field settings, fb_options *out)
{
    static const char *const formats[] = {"dummy", "auto", "safetensors", NULL};
    static const char *const devices[] = {"auto", "cpu", "cuda", NULL};
    static const char *const modes[] = {"raw_logprobs", "processed_logprobs", NULL};
    fb_field drafts = fb_member(settings, "num_speculative_tokens");

    out->model = string_at(settings, "model");
    out->revision = string_at(settings, "revision");
    out->dummy_weights = fb_field_word(fb_member(settings, "load_format"), formats, 1) == 0;
    out->device = (fb_device)fb_field_word(fb_member(settings, "device"), devices, FB_DEVICE_AUTO);
    out->threads = count_at(settings, "threads", 1024);
    out->processed_logprobs = fb_field_word(fb_member(settings, "logprobs_mode"), modes, 0);
    out->num_speculative_tokens = fb_field_integer(drafts, 0, FB_MAX_DRAFTS, 0);
    out->no_speculation = drafts.value && out->num_speculative_tokens == 0;
}

static void read_memory(fb_field settings, fb_options *out)
{
    fb_field host_cache = fb_member(settings, "host_cache_size");

    out->max_model_len = count_at(settings, "max_model_len", INT32_MAX);
    out->max_num_seqs = count_at(settings, "max_num_seqs", INT32_MAX);
    out->max_num_batched_tokens = count_at(settings, "max_num_batched_tokens", INT32_MAX);
    out->gpu_memory_utilization =
        fb_field_real(fb_member(settings, "gpu_memory_utilization"), 0.01, 1, 0);
    out->cache_bytes = count_at(settings, "kv_cache_memory_bytes", INT64_MAX);
    out->gpu_expert_bytes = count_at(settings, "gpu_expert_memory", INT64_MAX);
    out->host_memory_bytes = count_at(settings, "host_memory", INT64_MAX);
    out->no_prefix_caching = !fb_field_bool(fb_member(settings, "enable_prefix_caching"), true);
    out->host_cache_bytes = fb_field_integer(host_cache, 0, INT64_MAX, 0);
    out->no_host_cache = host_cache.value && out->host_cache_bytes == 0;
    out->kv_store = string_at(settings, "kv_store");
    out->kv_store_bytes = count_at(settings, "kv_store_size", INT64_MAX);
}

static void read_ranks(fb_field settings, fb_options *out)
{
    fb_field spares = fb_member(settings, "spare_experts");

    out->data_parallel_size = count_at(settings, "data_parallel_size", FB_MAX_RANKS);
    out->context_parallel_size = count_at(settings, "context_parallel_size", FB_MAX_RANKS);
    out->spare_experts = fb_field_integer(spares, 0, FB_MAX_SPARES, 0);
    out->spare_experts -= spares.value && out->spare_experts == 0;
    out->rank_timeout_seconds = fb_field_real(fb_member(settings, "rank_timeout"), 0.1, 1e6, 0);
}

static void read_media(fb_field settings, fb_media_places *out)
{
    const fb_text *names =
        fb_field_texts(fb_member(settings, "allowed_media_domains"), &out->host_count);
    const char **hosts = fb_reader_alloc(settings.reader, out->host_count, sizeof *hosts);

    for (size_t i = 0; hosts && i < out->host_count; i++)
        hosts[i] = names[i].data;
    out->hosts = hosts;
    out->folder = string_at(settings, "allowed_local_media_path");
}

void fb_read_settings(fb_field settings, fb_options *engine, fb_service_options *service)
{
    static const char *const names[] = {"finback"};

    read_model(settings, engine);
    read_memory(settings, engine);
    read_ranks(settings, engine);
    *service = (fb_service_options){.model_names = names, .model_name_count = 1};
    read_media(settings, &service->media);
}
