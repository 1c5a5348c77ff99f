/* Prometheus's text format, under vLLM's names where it has one. */
#include <inttypes.h>

#include "base/numbers.h"
#include "server/state.h"

typedef struct {
    fb_buffer *out;
    fb_buffer labels; /* Those of every sample. */
} page;

static void describe(const page *to, const char *name, const char *type, const char *help)
{
    fb_buffer_printf(to->out, "# HELP %s %s\n# TYPE %s %s\n", name, help, name, type);
}

static void write_values(const page *to, const fb_server *server, const fb_stats *stats)
{
    uint64_t drafted = 0, accepted = 0;

    for (int i = 0; i < FB_MAX_DRAFTS; i++) {
        drafted += stats->drafted[i];
        accepted += stats->accepted[i];
    }

    const struct {
        const char *name, *help;
        double value;
    } values[] = {
        {"vllm:num_requests_running", "Samples that run.", stats->running},
        {"vllm:num_requests_waiting", "Samples that wait for room.", stats->waiting},
        {"vllm:kv_cache_usage_perc", "The share of the cache that running samples hold.",
         stats->cache_usage},
        {"vllm:prompt_tokens_total", "Prompt tokens, cached or not.", stats->prompt_tokens},
        {"vllm:generation_tokens_total", "Generated tokens.", stats->generated_tokens},
        {"vllm:num_preemptions_total", "Samples that gave their room up.", stats->preemptions},
        {"vllm:prefix_cache_queries_total", "Tokens looked up in the cache.", stats->prompt_tokens},
        {"vllm:prefix_cache_hits_total", "Tokens found in any tier.", stats->cached_tokens},
        {"vllm:external_prefix_cache_hits_total", "Tokens read from the KV store.",
         stats->store_tokens},
        {"vllm:spec_decode_num_drafts_total", "Runs of drafted tokens.", stats->drafts},
        {"vllm:spec_decode_num_draft_tokens_total", "Drafted tokens.", drafted},
        {"vllm:spec_decode_num_accepted_tokens_total", "Accepted drafted tokens.", accepted},
        {"finback:host_cache_hits_total", "Tokens read from host memory.", stats->host_tokens},
        {"finback:images_encoded_total", "Runs of the vision encoder.", stats->encoded_images},
        {"finback:handovers_failed_total",
         "Prefilled prompts that the KV store did not take whole.", stats->failed_handovers},
        {"finback:steps_total", "Steps of the engine.", stats->steps},
        {"finback:expert_moves_total", "Experts copied to another rank.", stats->expert_moves},
        {"finback:requests_open", "Requests that hold a place in the queue.", server->call_count},
        {"finback:requests_refused_total", "Requests that found no room.", server->refused},
        {"finback:requests_abandoned_total", "Requests whose client left or stalled.",
         server->abandoned},
    };

    for (size_t i = 0; i < FB_COUNT(values); i++) {
        bool counter = fb_text_ends_with(fb_text_of(values[i].name), "_total");

        describe(to, values[i].name, counter ? "counter" : "gauge", values[i].help);
        fb_buffer_printf(to->out, "%s{%s} %.15g\n", values[i].name, to->labels.data,
                         values[i].value);
    }
}

static void write_positions(const page *to, const fb_stats *stats, int32_t max_drafts)
{
    static const char name[] = "vllm:spec_decode_num_accepted_tokens_per_pos_total";

    describe(to, name, "counter", "Accepted drafted tokens by their place in the run.");
    for (int i = 0; i < max_drafts; i++)
        fb_buffer_printf(to->out, "%s{%s,position=\"%d\"} %" PRIu64 "\n", name, to->labels.data, i,
                         stats->accepted[i]);
}

static void write_endings(const page *to, const uint64_t *finished)
{
    static const char name[] = "vllm:request_success_total";
    const struct {
        const char *reason;
        uint64_t count;
    } endings[] = {
        {"stop", finished[FB_FINISH_STOP] + finished[FB_FINISH_STOP_STRING] +
                     finished[FB_FINISH_TOOL_CALLS]},
        {"length", finished[FB_FINISH_LENGTH]},
        {"abort", finished[FB_FINISH_CANCELLED]},
        {"error", finished[FB_FINISH_ERROR]},
    };

    describe(to, name, "counter", "Finished samples.");
    for (size_t i = 0; i < FB_COUNT(endings); i++)
        fb_buffer_printf(to->out, "%s{%s,finished_reason=\"%s\"} %" PRIu64 "\n", name,
                         to->labels.data, endings[i].reason, endings[i].count);
}

static void write_histogram(const page *to, const char *name, const char *help,
                            const fb_histogram *histogram)
{
    const char *labels = to->labels.data;
    uint64_t count = 0;

    describe(to, name, "histogram", help);
    for (int i = 0; i < FB_HISTOGRAM_BOUNDS; i++) {
        count += histogram->counts[i];
        fb_buffer_printf(to->out, "%s_bucket{%s,le=\"%.15g\"} %" PRIu64 "\n", name, labels,
                         fb_histogram_bound(histogram, i), count);
    }
    count += histogram->counts[FB_HISTOGRAM_BOUNDS];
    fb_buffer_printf(to->out, "%s_bucket{%s,le=\"+Inf\"} %" PRIu64 "\n", name, labels, count);
    fb_buffer_printf(to->out, "%s_sum{%s} %.15g\n", name, labels, histogram->sum);
    fb_buffer_printf(to->out, "%s_count{%s} %" PRIu64 "\n", name, labels, count);
}

void fb_write_metrics(fb_server *server, fb_buffer *out)
{
    fb_stats stats = fb_engine_stats(server->engine);
    fb_measures measures = fb_service_measures(server->service);
    page to = {.out = out};

    fb_buffer_puts(&to.labels, "engine=\"0\",model_name=\"");
    for (const char *at = server->options.service.model_names[0]; *at; at++)
        fb_buffer_printf(&to.labels, *at == '\n' || *at == '"' || *at == '\\' ? "\\%c" : "%c",
                         *at == '\n' ? 'n' : *at);
    fb_buffer_puts(&to.labels, "\"");
    out->failed |= to.labels.failed;

    write_values(&to, server, &stats);
    write_positions(&to, &stats, fb_engine_info(server->engine)->max_drafts);
    write_endings(&to, measures.finished);
    write_histogram(&to, "vllm:time_to_first_token_seconds", "From arrival to the first token.",
                    &measures.first_token_seconds);
    write_histogram(&to, "vllm:inter_token_latency_seconds", "Between a sample's outputs.",
                    &measures.between_outputs_seconds);
    write_histogram(&to, "vllm:request_time_per_output_token_seconds",
                    "A sample's mean time for a token after the first.", &measures.token_seconds);
    write_histogram(&to, "vllm:e2e_request_latency_seconds", "From arrival to the last token.",
                    &measures.total_seconds);
    write_histogram(&to, "vllm:request_prompt_tokens", "The lengths of prompts.",
                    &measures.prompt_tokens);
    write_histogram(&to, "vllm:request_generation_tokens", "The lengths of answers.",
                    &measures.generated_tokens);
    fb_buffer_free(&to.labels);
}
