#include "engine/layout.h"

#include <stdio.h>

#include "base/error.h"
#include "base/numbers.h"
#include "base/system.h"
#include "engine/scheduler.h"
#include "engine/split.h"

#define GIB ((uint64_t)1 << 30)
#define GB(bytes) ((double)(bytes) / 1e9)

#define DEFAULT_UTILIZATION 0.95
#define GPU_MARGIN_BYTES GIB        /* For kernels, and the rounding of each allocation. */
#define GPU_CONTEXT_BYTES (GIB / 2) /* What CUDA takes for itself. */
#define CPU_CACHE_BYTES (4 * GIB)
#define HOST_CACHE_BYTES (4 * GIB)
#define HOST_MARGIN_BYTES (2 * GIB)               /* For the rest of the process, */
#define PIXEL_CACHE_BYTES (HOST_MARGIN_BYTES / 2) /* and its decoded images. */

enum {
    GPU_SEQUENCES = 256,
    GPU_ROWS = 8192,
    /* Where a GPU streams its experts, every chunk of a prompt costs about the same. */
    STREAMING_SEQUENCES = 32,
    MOST_STREAMING_ROWS = 16384,
    LEAST_STREAMING_ROWS = 1024,
    /* Then these parts of the memory that is left go to activations and the cache, not experts. */
    ACTIVATIONS_PART = 3,
    CACHE_PART = 16,
    CPU_SEQUENCES = 16,
    CPU_ROWS = 512,
    MOST_SEQUENCES = 1 << 16,
    MOST_ROWS = 1 << 20,
    MOST_BLOCKS = 1 << 26,
    MOST_TABLE_PAGES = 1 << 28,
    /* The fewest logit rows, so that scoring a prompt is not slow. A row takes half a megabyte,
     * which streamed experts have a better use for. */
    SCORING_ROWS = 256,
    GPU_SCORING_ROWS = 1536,
    ADJUSTMENTS_A_SEQUENCE = 8192, /* On average. Samples past the sum take turns. */
    STORE_BLOCKS = 4, /* The fewest host blocks of a kind: the store's entries pass through them. */
};

static fb_status check_count(const char *name, int32_t value, int32_t most, fb_error *err)
{
    return value >= 0 && value <= most
               ? FB_OK
               : fb_fail(err, FB_INVALID, "%s: found %d, expected 1 to %d", name, value, most);
}

static fb_status check_options(const fb_options *options, const fb_model_info *info, fb_error *err)
{
    FB_TRY(check_count("max_model_len", options->max_model_len, info->max_positions, err));
    FB_TRY(check_count("max_num_seqs", options->max_num_seqs, MOST_SEQUENCES, err));
    FB_TRY(check_count("max_num_batched_tokens", options->max_num_batched_tokens, MOST_ROWS, err));
    FB_TRY(
        check_count("num_speculative_tokens", options->num_speculative_tokens, FB_MAX_DRAFTS, err));
    if (!(options->gpu_memory_utilization >= 0 && options->gpu_memory_utilization <= 1))
        return fb_fail(err, FB_INVALID, "gpu_memory_utilization: found %g, expected 0 to 1",
                       options->gpu_memory_utilization);
    if ((unsigned)options->role > FB_WORKER_DECODE)
        return fb_fail(err, FB_INVALID, "role: found %d, expected an fb_worker_role",
                       options->role);
    if (options->kv_store && options->no_prefix_caching)
        return fb_fail(err, FB_INVALID, "kv_store: needs prefix caching, which is turned off");
    return FB_OK;
}

static uint64_t left_of(uint64_t bytes, uint64_t taken)
{
    return bytes > taken ? bytes - taken : 0;
}

static int32_t blocks_in(uint64_t bytes, size_t block_bytes)
{
    return block_bytes ? (int32_t)FB_MIN(bytes / block_bytes, MOST_BLOCKS) : 0;
}

static uint64_t bytes_of(const fb_model_info *info, const int32_t blocks[FB_BLOCK_KINDS])
{
    return (uint64_t)blocks[FB_PAGES] * info->page_bytes +
           (uint64_t)blocks[FB_WINDOWS] * info->window_page_bytes;
}

static uint64_t offered_bytes(const fb_options *options, fb_backend *backend)
{
    double share =
        options->gpu_memory_utilization ? options->gpu_memory_utilization : DEFAULT_UTILIZATION;
    size_t free_bytes, total_bytes;

    if (backend)
        backend->memory(backend, &free_bytes, &total_bytes);
    else
        free_bytes = left_of(total_bytes = options->planned_gpu_bytes, GPU_CONTEXT_BYTES);
    if (backend && backend->is_host)
        return options->host_memory_bytes ? FB_MIN(free_bytes, options->host_memory_bytes)
                                          : free_bytes;
    return left_of(free_bytes, FB_MAX((uint64_t)((1 - share) * total_bytes), GPU_MARGIN_BYTES));
}

/* A planned GPU's machine need not be this one. */
static uint64_t host_bytes(const fb_options *options)
{
    uint64_t available = fb_system_resources().memory_available_bytes;
    uint64_t most = options->host_memory_bytes;

    return most && (options->planned_gpu_bytes || most < available) ? most : available;
}

static fb_status measure_rank(fb_layout *layout, const char *folder, int32_t index, fb_error *err)
{
    fb_plan *plan = &layout->plan;
    fb_rank rank = fb_ranks_seat(&layout->ranks, index);
    fb_model_limits limits = layout->limits;
    fb_model_footprint footprint;

    limits.rank = plan->ranks > 1 ? &rank : NULL;
    FB_TRY(fb_model_measure(folder, &limits, !plan->on_gpu, &footprint, err));
    plan->rank_weight_bytes[index] = footprint.weight_bytes;
    plan->weight_bytes = FB_MAX(plan->weight_bytes, footprint.weight_bytes);
    plan->activation_bytes =
        footprint.activation_bytes + bytes_of(&layout->info, layout->guest_blocks);
    plan->table_bytes = footprint.host_bytes;
    if (footprint.experts >= layout->footprint.experts)
        layout->footprint = footprint;
    return FB_OK;
}

/* Derives the step's limits from the plan's three, and measures the model under them. */
static fb_status measure(fb_layout *layout, const char *folder, fb_error *err)
{
    fb_plan *plan = &layout->plan;
    int32_t spans = plan->max_num_seqs, rows = plan->max_num_batched_tokens;
    int64_t table_pages = (int64_t)spans * FB_CEIL_DIV(plan->max_model_len, FB_PAGE_TOKENS);
    bool all_on_gpu = plan->on_gpu && !layout->limits.expert_room.limited;
    int32_t logit_rows =
        FB_MAX(spans * (1 + layout->max_drafts), all_on_gpu ? GPU_SCORING_ROWS : SCORING_ROWS);

    if (table_pages > MOST_TABLE_PAGES)
        return fb_fail(err, FB_INVALID, "max_num_seqs: %d is too many for a context of %d", spans,
                       plan->max_model_len);
    layout->limits = (fb_model_limits){
        .rows = rows,
        .spans = spans,
        .logit_rows = FB_MIN(logit_rows, rows),
        .positions = plan->max_model_len,
        .table_pages = (int32_t)table_pages,
        .adjustments = layout->info.vocab_size + spans * ADJUSTMENTS_A_SEQUENCE,
        .drafts = layout->info.draft_length > 0,
        .role = layout->role,
        .expert_room = layout->limits.expert_room,
    };
    plan->weight_bytes = 0;
    if (layout->ranks.group_size > 1) {
        FB_TRY(fb_ranks_check_sharing(&layout->info, &layout->limits, err));
        layout->guest_blocks[FB_PAGES] = FB_CEIL_DIV(plan->max_model_len, FB_PAGE_TOKENS);
        layout->guest_blocks[FB_WINDOWS] = fb_guest_windows(&layout->limits);
    }
    for (int32_t index = 0; index < plan->ranks; index++)
        FB_TRY(measure_rank(layout, folder, index, err));
    return FB_OK;
}

/* What the scheduler needs to run the longest sequence. */
static void take_least_blocks(fb_layout *layout)
{
    layout->device_blocks[FB_PAGES] = FB_CEIL_DIV(layout->plan.max_model_len, FB_PAGE_TOKENS);
    layout->device_blocks[FB_WINDOWS] =
        layout->info.window_page_bytes ? FB_MIN_WINDOWS(layout->plan.max_num_seqs) : 0;
}

/* A GPU's cache takes all that experts leave. The CPU's memory is shared with other programs. */
static uint64_t cache_budget(const fb_options *options, fb_layout *layout)
{
    const fb_plan *plan = &layout->plan;
    uint64_t left = left_of(plan->device_bytes, plan->weight_bytes + plan->activation_bytes);

    if (options->cache_bytes || (plan->on_gpu && !layout->limits.expert_room.limited))
        return options->cache_bytes ? options->cache_bytes : left;
    take_least_blocks(layout);

    uint64_t least = bytes_of(&layout->info, layout->device_blocks);
    uint64_t usual = plan->on_gpu ? left / CACHE_PART : CPU_CACHE_BYTES;
    uint64_t budget =
        FB_MIN(FB_MAX(least, usual),
               options->max_model_len && least > left / 2 ? FB_MIN(least, left) : left / 2);

    return plan->on_gpu && options->gpu_expert_bytes
               ? FB_MAX(budget, left_of(left, options->gpu_expert_bytes))
               : budget;
}

/* Lowers the limits that were left to us until the cache holds them. */
static void fit_limits(const fb_options *options, fb_layout *layout, uint64_t budget)
{
    const fb_model_info *info = &layout->info;
    fb_plan *plan = &layout->plan;
    int32_t places = blocks_in(budget / 2, FB_OWNED_WINDOWS(1) * info->window_page_bytes);

    if (!options->max_num_seqs && places > 0)
        plan->max_num_seqs = FB_MIN(plan->max_num_seqs, places);

    uint64_t windows = (uint64_t)FB_MIN_WINDOWS(plan->max_num_seqs) * info->window_page_bytes;
    int64_t tokens =
        (int64_t)blocks_in(left_of(budget, windows), info->page_bytes) * FB_PAGE_TOKENS;

    if (!options->max_model_len && tokens > 0)
        plan->max_model_len = (int32_t)FB_MIN(plan->max_model_len, tokens);
}

/* Beyond the least, window pages serve a whole chunk and the drafts, and then keep snapshots. */
static void share_cache(const fb_options *options, fb_layout *layout, uint64_t budget)
{
    const fb_model_info *info = &layout->info;
    int32_t *blocks = layout->device_blocks;
    int32_t chunk =
        layout->limits.rows + (layout->ranks.group_size - 1) * fb_lent_rows(&layout->limits);
    int32_t working = chunk / FB_PAGE_TOKENS + layout->limits.spans / 4 + 1;

    take_least_blocks(layout);

    uint64_t spare = left_of(budget, bytes_of(info, blocks));
    int32_t snapshots =
        options->no_prefix_caching ? 0 : blocks_in(spare / 4, info->window_page_bytes);

    blocks[FB_WINDOWS] +=
        FB_MIN(working + snapshots, blocks_in(spare / 2, info->window_page_bytes));
    blocks[FB_PAGES] += blocks_in(left_of(budget, bytes_of(info, blocks)), info->page_bytes);
    layout->plan.cache_bytes = bytes_of(info, blocks);
    layout->limits.guest_page = blocks[FB_PAGES];
    layout->limits.guest_window = blocks[FB_WINDOWS];
    layout->plan.cache_tokens = (int64_t)blocks[FB_PAGES] * FB_PAGE_TOKENS;
}

static void share_host_cache(const fb_options *options, fb_layout *layout)
{
    const fb_model_info *info = &layout->info;
    int32_t *blocks = layout->host_blocks, least = options->kv_store ? STORE_BLOCKS : 0;
    int32_t ranks = layout->ranks.per_machine;
    uint64_t budget = options->host_cache_bytes / ranks;

    if (options->no_prefix_caching)
        return;
    if (options->no_host_cache)
        budget = 0;
    else if (!options->host_cache_bytes && (layout->plan.on_gpu || options->kv_store))
        budget = FB_MIN(layout->plan.host_bytes / 8 / ranks,
                        layout->plan.on_gpu ? HOST_CACHE_BYTES : HOST_CACHE_BYTES / 8);
    if (info->window_page_bytes)
        blocks[FB_WINDOWS] = FB_MAX(blocks_in(budget / 3, info->window_page_bytes), least);
    blocks[FB_PAGES] =
        FB_MAX(blocks_in(left_of(budget, bytes_of(info, blocks)), info->page_bytes), least);
    layout->plan.host_cache_bytes = ranks * bytes_of(info, blocks);
}

static uint64_t taken_bytes(const fb_plan *plan)
{
    return plan->weight_bytes + plan->activation_bytes + plan->cache_bytes;
}

/* What is left on the device and the host, once all else has its place. */
static fb_split_spec room_left(const fb_options *options, const fb_layout *layout)
{
    const fb_plan *plan = &layout->plan;
    int32_t ranks = layout->ranks.per_machine;
    uint64_t device = left_of(plan->device_bytes, taken_bytes(plan));
    uint64_t margin =
        FB_MAX(plan->host_bytes / 32, FB_MIN(HOST_MARGIN_BYTES, plan->host_bytes / 2));
    uint64_t host =
        left_of(plan->host_bytes, margin + plan->host_cache_bytes +
                                      (layout->one_memory ? ranks * taken_bytes(plan) : 0));

    return (fb_split_spec){.ranks = ranks,
                           .experts =
                               layout->limits.expert_room.limited ? layout->footprint.experts : 0,
                           .expert_bytes = layout->footprint.expert_bytes,
                           .table_bytes = plan->table_bytes,
                           .one_memory = layout->one_memory && plan->on_gpu,
                           .dummy = options->dummy_weights,
                           .device_bytes = plan->on_gpu && options->gpu_expert_bytes
                                               ? FB_MIN(device, options->gpu_expert_bytes)
                                               : device,
                           .host_bytes = host};
}

static fb_status share_out_experts(const fb_options *options, fb_layout *layout, const char *folder,
                                   fb_error *err)
{
    fb_split_spec spec = room_left(options, layout);
    fb_split split = fb_split_choose(&spec);
    fb_plan *plan = &layout->plan;
    int32_t rows = plan->max_num_batched_tokens;
    fb_floor token, chunk;

    plan->tables_on_disk = layout->limits.tables_on_disk = split.tables_on_disk;
    if (spec.experts == 0)
        return FB_OK;
    layout->limits.expert_room = (fb_expert_room){true, split.on_device, split.on_host};
    plan->expert_bytes = spec.experts * spec.expert_bytes;
    plan->device_expert_bytes = split.on_device * spec.expert_bytes;
    if (!plan->on_gpu)
        return FB_OK;
    plan->host_expert_bytes = split.on_host * spec.expert_bytes;
    FB_TRY(fb_model_floor(folder, &(fb_workload){1, rows, 1, 1}, &token, err));
    FB_TRY(fb_model_floor(folder, &(fb_workload){1, rows, rows, 1}, &chunk, err));
    plan->projected_decode_rate = fb_project_decode(&spec, split, &layout->info, token);
    plan->projected_prefill_rate = fb_project_prefill(&spec, split, &layout->info, chunk, rows);
    return FB_OK;
}

static void judge(const fb_options *options, fb_layout *layout)
{
    fb_plan *plan = &layout->plan;
    fb_expert_room room = layout->limits.expert_room;
    double expert_mb = (double)layout->footprint.expert_bytes / 1e6;
    char *reason = plan->reason;
    size_t size = sizeof plan->reason;

    if (taken_bytes(plan) > plan->device_bytes)
        snprintf(reason, size,
                 "%.1f GB of weights%s, %.1f GB of activations and %.1f GB of cache for a context "
                 "of %d exceed the %.1f GB that %s offers%s",
                 GB(plan->weight_bytes), room.limited ? " besides the routed experts" : "",
                 GB(plan->activation_bytes), GB(plan->cache_bytes), plan->max_model_len,
                 GB(plan->device_bytes), plan->device, plan->ranks > 1 ? " each rank" : "");
    else if (room.limited && room.on_device < FB_LEAST_EXPERT_ROOM)
        snprintf(reason, size, "%s has room for %d experts of %.3g MB%s, and needs it for %d",
                 plan->device, room.on_device, expert_mb,
                 options->gpu_expert_bytes ? " under --gpu-expert-memory" : "",
                 FB_LEAST_EXPERT_ROOM);
    else if (room.limited && plan->on_gpu && room.on_host < 1)
        snprintf(
            reason, size,
            "the host's %.3g GB leave no room for an expert of %.3g MB on its way to the GPU%s",
            GB(plan->host_bytes), expert_mb,
            options->dummy_weights ? ": dummy Engram tables cannot stay on disk" : "");
    else if (options->cache_bytes && plan->cache_bytes > options->cache_bytes)
        snprintf(reason, size,
                 "a context of %d and %d sequences need %.3g GB of cache, and it is set to %.3g GB",
                 plan->max_model_len, plan->max_num_seqs, GB(plan->cache_bytes),
                 GB(options->cache_bytes));
    else if (plan->host_cache_bytes > plan->host_bytes)
        snprintf(reason, size, "a host cache of %.1f GB exceeds the host's %.1f GB",
                 GB(plan->host_cache_bytes), GB(plan->host_bytes));
    else if (plan->download_bytes > plan->disk_free_bytes)
        snprintf(reason, size, "%.1f GB to download exceed the %.1f GB free on disk",
                 GB(plan->download_bytes), GB(plan->disk_free_bytes));
    plan->fits = !*reason;
}

/* The options' limits, or else these. */
static void choose_limits(const fb_options *options, fb_layout *layout, int32_t sequences,
                          int32_t rows)
{
    fb_plan *plan = &layout->plan;
    int32_t drafts =
        options->num_speculative_tokens ? options->num_speculative_tokens : FB_MAX_DRAFTS;

    sequences = options->max_num_seqs ? options->max_num_seqs : sequences;
    rows =
        options->max_num_batched_tokens ? options->max_num_batched_tokens : FB_MAX(rows, sequences);
    plan->max_num_batched_tokens = rows;
    plan->max_num_seqs = FB_MIN(sequences, rows);
    plan->max_model_len =
        options->max_model_len ? options->max_model_len : layout->info.max_positions;
    layout->role = options->role;
    layout->max_drafts =
        options->role == FB_WORKER_PREFILL ? 0 : FB_MIN(drafts, layout->info.draft_length);
}

/* It runs no steps, so it has the least limits and no cache. */
static fb_status lay_out_vision(const fb_options *options, fb_layout *layout, const char *folder,
                                fb_error *err)
{
    if (!layout->info.images.max_tokens)
        return fb_fail(err, FB_INVALID, "role: this model has no vision encoder");
    layout->plan.max_num_seqs = layout->plan.max_num_batched_tokens = 1;
    layout->max_drafts = 0;
    FB_TRY(measure(layout, folder, err));
    judge(options, layout);
    return FB_OK;
}

static fb_status lay_out_cache(const fb_options *options, fb_layout *layout, const char *folder,
                               fb_error *err)
{
    FB_TRY(measure(layout, folder, err));

    uint64_t budget = cache_budget(options, layout);

    fit_limits(options, layout, budget);
    FB_TRY(measure(layout, folder, err));
    share_cache(options, layout, budget);
    return FB_OK;
}

/* A CPU can leave experts only in a checkpoint, which dummies lack. */
static bool must_offload(const fb_options *options, const fb_layout *layout)
{
    const fb_plan *plan = &layout->plan;
    uint64_t expert_bytes = layout->footprint.experts * layout->footprint.expert_bytes;

    if (expert_bytes == 0 || (!plan->on_gpu && options->dummy_weights))
        return false;
    return taken_bytes(plan) > plan->device_bytes ||
           (plan->on_gpu && options->gpu_expert_bytes && options->gpu_expert_bytes < expert_bytes);
}

/* Takes the largest chunk that leaves most of the GPU to the experts. */
static fb_status choose_streaming_limits(const fb_options *options, fb_layout *layout,
                                         const char *folder, fb_error *err)
{
    const fb_plan *plan = &layout->plan;

    for (int32_t rows = MOST_STREAMING_ROWS; rows >= LEAST_STREAMING_ROWS; rows /= 2) {
        choose_limits(options, layout, STREAMING_SEQUENCES, rows);
        FB_TRY(measure(layout, folder, err));
        if (plan->activation_bytes <=
            left_of(plan->device_bytes, plan->weight_bytes) / ACTIVATIONS_PART)
            break;
    }
    return FB_OK;
}

/* Starts again, with the routed experts left out. Ranks then copy none between them. */
static fb_status lay_out_offloaded(const fb_options *options, fb_layout *layout, const char *folder,
                                   fb_error *err)
{
    layout->limits.expert_room.limited = true;
    layout->ranks.spare_experts = 0;
    if (layout->plan.on_gpu)
        FB_TRY(choose_streaming_limits(options, layout, folder, err));
    else
        choose_limits(options, layout, CPU_SEQUENCES, CPU_ROWS);
    return lay_out_cache(options, layout, folder, err);
}

fb_status fb_layout_make(const fb_options *options, const fb_hub_model *hub, fb_backend *backend,
                         fb_layout *out, fb_error *err)
{
    const char *folder = fb_hub_folder(hub);
    fb_plan *plan = &out->plan;

    *out = (fb_layout){.plan = {
                           .on_gpu = !backend || !backend->is_host,
                           .download_bytes = options->dummy_weights ? 0 : fb_hub_missing_bytes(hub),
                           .device_bytes = offered_bytes(options, backend),
                           .host_bytes = host_bytes(options),
                       }};
    if (backend)
        snprintf(plan->device, sizeof plan->device, "%s", backend->name);
    else
        snprintf(plan->device, sizeof plan->device, "a GPU of %.1f GB",
                 GB(options->planned_gpu_bytes));
    out->pixel_cache_bytes = FB_MIN(PIXEL_CACHE_BYTES, plan->host_bytes / 32);
    out->one_memory = backend && (backend->is_host || backend->integrated);
    FB_TRY(fb_ranks_choose(options, &out->ranks, err));
    plan->ranks = out->ranks.count;
    if (!plan->on_gpu || options->share_gpu)
        plan->device_bytes /= out->ranks.per_machine;
    FB_TRY(fb_system_free_disk(folder, &plan->disk_free_bytes, err));
    FB_TRY(fb_model_describe(folder, !options->no_speculation, &out->info, err));
    FB_TRY(check_options(options, &out->info, err));
    choose_limits(options, out, plan->on_gpu ? GPU_SEQUENCES : CPU_SEQUENCES,
                  plan->on_gpu ? GPU_ROWS : CPU_ROWS);
    if (options->role == FB_WORKER_VISION)
        return lay_out_vision(options, out, folder, err);
    FB_TRY(lay_out_cache(options, out, folder, err));
    if (must_offload(options, out))
        FB_TRY(lay_out_offloaded(options, out, folder, err));
    share_host_cache(options, out);
    FB_TRY(share_out_experts(options, out, folder, err));
    judge(options, out);
    return FB_OK;
}
