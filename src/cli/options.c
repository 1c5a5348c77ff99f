/* The flags that choose a model and set up the engine. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "cli/cli.h"
#include "cluster/placement.h"

enum {
    REVISION = 256,
    LOAD_FORMAT,
    DEVICE,
    THREADS,
    MAX_MODEL_LEN,
    MAX_NUM_SEQS,
    MAX_NUM_BATCHED_TOKENS,
    GPU_MEMORY_UTILIZATION,
    KV_CACHE_MEMORY,
    GPU_EXPERT_MEMORY,
    HOST_MEMORY,
    SPECULATIVE_TOKENS,
    LOGPROBS_MODE,
    PREFIX_CACHING,
    NO_PREFIX_CACHING,
    HOST_CACHE_SIZE,
    KV_STORE,
    KV_STORE_SIZE,
    ROLE,
    VISION_WORKERS,
    TENSOR_PARALLEL_SIZE,
    DATA_PARALLEL_SIZE,
    CONTEXT_PARALLEL_SIZE,
    EXPERT_PARALLEL,
    SPARE_EXPERTS,
    RANK_TIMEOUT,
    SHARE_GPU,
};

static const struct argp_option model_flags[] = {
    {"model", 'm', "MODEL", 0, "A folder or a Hugging Face name (" FB_DEFAULT_MODEL ")", 0},
    {"revision", REVISION, "REV", 0, "The hub's branch, tag or commit (main)", 0},
    {0},
};

static error_t parse_model_flag(int key, char *text, struct argp_state *state)
{
    fb_options *options = state->input;

    switch (key) {
    case ARGP_KEY_INIT:
        options->model = FB_DEFAULT_MODEL;
        options->log = cli_log;
        options->progress = cli_download_progress;
        return 0;
    case 'm':
        if (!*text)
            argp_error(state, "--model: the name is empty");
        options->model = text;
        return 0;
    case REVISION:
        options->revision = text;
        return 0;
    default:
        return ARGP_ERR_UNKNOWN;
    }
}

const struct argp cli_model_argp = {.options = model_flags, .parser = parse_model_flag};

error_t cli_take_model(int key, char *text, struct argp_state *state, fb_options *options)
{
    if (key == ARGP_KEY_INIT)
        state->child_inputs[0] = options;
    else if (key != ARGP_KEY_ARG)
        return ARGP_ERR_UNKNOWN;
    else if (!*text || strcmp(options->model, FB_DEFAULT_MODEL) != 0)
        argp_error(state, "name one model");
    else
        options->model = text;
    return 0;
}

static const struct argp_option engine_flags[] = {
    {"load-format", LOAD_FORMAT, "FORMAT", 0, "auto, or dummy for seeded weights", 0},
    {"device", DEVICE, "DEVICE", 0, "auto, cpu or cuda", 0},
    {"threads", THREADS, "N", 0, "The CPU's threads (all that the process may use)", 0},
    {"max-model-len", MAX_MODEL_LEN, "N", 0, "The context in tokens (the model's)", 0},
    {"max-num-seqs", MAX_NUM_SEQS, "N", 0, "Samples that run at once", 0},
    {"max-num-batched-tokens", MAX_NUM_BATCHED_TOKENS, "N", 0, "Rows in a step", 0},
    {"gpu-memory-utilization", GPU_MEMORY_UTILIZATION, "SHARE", 0,
     "The share of the GPU's memory to take (0.95)", 0},
    {"kv-cache-memory-bytes", KV_CACHE_MEMORY, "SIZE", 0,
     "The device's KV cache, such as 4GB (what is left over)", 0},
    {"gpu-expert-memory", GPU_EXPERT_MEMORY, "SIZE", 0,
     "The most that routed experts take of a GPU; the rest are streamed (what fits)", 0},
    {"host-memory", HOST_MEMORY, "SIZE", 0,
     "The most to take of host memory; the rest stays on disk (what is available)", 0},
    {"num-speculative-tokens", SPECULATIVE_TOKENS, "N", 0,
     "The most drafts a step; 0 turns speculation off", 0},
    {"logprobs-mode", LOGPROBS_MODE, "MODE", 0, "raw_logprobs (default) or processed_logprobs", 0},
    {"enable-prefix-caching", PREFIX_CACHING, NULL, OPTION_HIDDEN, NULL, 0},
    {"no-enable-prefix-caching", NO_PREFIX_CACHING, NULL, 0, "Keep no prefix for later requests",
     0},
    {"host-cache-size", HOST_CACHE_SIZE, "SIZE", 0,
     "The prefix cache's tier in host memory; 0 for none", 0},
    {"kv-store", KV_STORE, "DIR|URL", 0, "Keep the cache in a folder or at a redis:// address", 0},
    {"kv-store-size", KV_STORE_SIZE, "SIZE", 0, "The cap on that folder", 0},
    {"role", ROLE, "ROLE", 0, "vision, prefill or decode: be that worker of a fleet", 0},
    {"vision-workers", VISION_WORKERS, "URL,...", 0, "Who encodes images for prefill and decode",
     0},
    {0},
};

static error_t parse_engine_flag(int key, char *text, struct argp_state *state)
{
    static const char *const formats[] = {"dummy", "auto", "safetensors", NULL};
    static const char *const devices[] = {"auto", "cpu", "cuda", NULL};
    static const char *const roles[] = {"vision", "prefill", "decode", NULL};
    static const char *const modes[] = {"raw_logprobs", "processed_logprobs", "raw", "processed",
                                        NULL};
    fb_options *options = state->input;

    switch (key) {
    case ARGP_KEY_INIT:
        state->child_inputs[0] = state->child_inputs[1] = options;
        break;
    case LOAD_FORMAT:
        options->dummy_weights = cli_choice(state, "--load-format", text, formats) == 0;
        break;
    case DEVICE:
        options->device = (fb_device)cli_choice(state, "--device", text, devices);
        break;
    case THREADS:
        options->threads = cli_integer(state, "--threads", text, 1, 1024);
        break;
    case MAX_MODEL_LEN:
        options->max_model_len = cli_integer(state, "--max-model-len", text, 2, INT32_MAX);
        break;
    case MAX_NUM_SEQS:
        options->max_num_seqs = cli_integer(state, "--max-num-seqs", text, 1, 1 << 16);
        break;
    case MAX_NUM_BATCHED_TOKENS:
        options->max_num_batched_tokens =
            cli_integer(state, "--max-num-batched-tokens", text, 1, 1 << 20);
        break;
    case GPU_MEMORY_UTILIZATION:
        options->gpu_memory_utilization =
            cli_real(state, "--gpu-memory-utilization", text, 0.01, 1);
        break;
    case KV_CACHE_MEMORY:
        options->cache_bytes = cli_size(state, "--kv-cache-memory-bytes", text);
        break;
    case GPU_EXPERT_MEMORY:
        options->gpu_expert_bytes = cli_size(state, "--gpu-expert-memory", text);
        break;
    case HOST_MEMORY:
        options->host_memory_bytes = cli_size(state, "--host-memory", text);
        break;
    case SPECULATIVE_TOKENS:
        options->num_speculative_tokens =
            cli_integer(state, "--num-speculative-tokens", text, 0, FB_MAX_DRAFTS);
        options->no_speculation = options->num_speculative_tokens == 0;
        break;
    case LOGPROBS_MODE:
        options->processed_logprobs = cli_choice(state, "--logprobs-mode", text, modes) % 2;
        break;
    case PREFIX_CACHING:
    case NO_PREFIX_CACHING:
        options->no_prefix_caching = key == NO_PREFIX_CACHING;
        break;
    case HOST_CACHE_SIZE:
        options->no_host_cache = strcmp(text, "0") == 0;
        if (!options->no_host_cache)
            options->host_cache_bytes = cli_size(state, "--host-cache-size", text);
        break;
    case KV_STORE:
        options->kv_store = text;
        break;
    case KV_STORE_SIZE:
        options->kv_store_bytes = cli_size(state, "--kv-store-size", text);
        break;
    case ROLE:
        options->role = FB_WORKER_VISION + cli_choice(state, "--role", text, roles);
        break;
    case VISION_WORKERS:
        options->vision_workers = text;
        break;
    default:
        return ARGP_ERR_UNKNOWN;
    }
    return 0;
}

static const struct argp_option rank_flags[] = {
    {"data-parallel-size", DATA_PARALLEL_SIZE, "N", 0,
     "GPUs on all machines together, or parts of the CPU (for V4.1 every visible GPU, otherwise 1)",
     0},
    {"tensor-parallel-size", TENSOR_PARALLEL_SIZE, "N", 0, "Multiplies that, as it does in vLLM",
     0},
    {"context-parallel-size", CONTEXT_PARALLEL_SIZE, "N", 0,
     "How many of those ranks share a long prompt (1)", 0},
    {"enable-expert-parallel", EXPERT_PARALLEL, NULL, OPTION_HIDDEN, NULL, 0},
    {"enable-eplb", EXPERT_PARALLEL, NULL, OPTION_HIDDEN, NULL, 0},
    {"spare-experts", SPARE_EXPERTS, "N", 0,
     "A rank's slots a layer for copies of busy experts (4 at 8 ranks, 1 at 64)", 0},
    {"rank-timeout", RANK_TIMEOUT, "SECONDS", 0,
     "How long a rank may keep the others waiting (60; on the CPU, 600)", 0},
    {"share-gpu", SHARE_GPU, NULL, 0, "For tests: run all ranks on the first GPU", 0},
    {0},
};

/* Every command that loads a model comes through here, before it opens a file or a port. */
static void end_rank_flags(fb_options *options, int32_t tensor_parallel_size)
{
    fb_error err;

    if (tensor_parallel_size > 0) {
        options->data_parallel_size = FB_MAX(options->data_parallel_size, 1) * tensor_parallel_size;
        if (tensor_parallel_size > 1 && !fb_is_follower(options))
            fprintf(stderr,
                    "Finback does not split matrices: --tensor-parallel-size gives %d ranks, which "
                    "share out the requests and the experts\n",
                    options->data_parallel_size);
    }
    if (fb_is_follower(options))
        exit(cli_report(fb_follow(options, &err), &err));
}

static error_t parse_rank_flag(int key, char *text, struct argp_state *state)
{
    static int32_t tensor_parallel_size;
    fb_options *options = state->input;

    switch (key) {
    case DATA_PARALLEL_SIZE:
        options->data_parallel_size =
            cli_integer(state, "--data-parallel-size", text, 1, FB_MAX_RANKS);
        break;
    case TENSOR_PARALLEL_SIZE:
        tensor_parallel_size = cli_integer(state, "--tensor-parallel-size", text, 1, FB_MAX_RANKS);
        break;
    case CONTEXT_PARALLEL_SIZE:
        options->context_parallel_size =
            cli_integer(state, "--context-parallel-size", text, 1, FB_MAX_RANKS);
        break;
    case EXPERT_PARALLEL: /* vLLM's, for what is always on. */
        break;
    case SPARE_EXPERTS:
        options->spare_experts = cli_integer(state, "--spare-experts", text, 0, FB_MAX_SPARES);
        options->spare_experts -= options->spare_experts == 0;
        break;
    case RANK_TIMEOUT:
        options->rank_timeout_seconds = cli_real(state, "--rank-timeout", text, 0.1, 1e6);
        break;
    case SHARE_GPU:
        options->share_gpu = true;
        break;
    case ARGP_KEY_SUCCESS:
        end_rank_flags(options, tensor_parallel_size);
        break;
    default:
        return ARGP_ERR_UNKNOWN;
    }
    return 0;
}

static const struct argp rank_argp = {.options = rank_flags, .parser = parse_rank_flag};

static const struct argp_child engine_children[] = {
    {.argp = &cli_model_argp}, {.argp = &rank_argp}, {0}};

const struct argp cli_engine_argp = {
    .options = engine_flags, .parser = parse_engine_flag, .children = engine_children};
