/* Finback: an inference engine for DeepSeek-V4.1-Flash.
 *
 * Open an engine, turn text into a prompt with its codec, submit requests, and call fb_step until
 * they have finished. For one checkpoint and one numerics id, a request's tokens and
 * log-probabilities depend only on its prompt, its parameters and its seed.
 *
 * The library neither prints nor exits. A call that can fail returns a status and, if err is not
 * NULL, writes a message there. Arguments are borrowed for the call unless it says otherwise.
 *
 * Any thread may make any call at any time, with two exceptions: one thread at a time calls fb_step
 * and fb_wait, and nothing may use an object while it is being closed.
 */
#ifndef FINBACK_H
#define FINBACK_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FB_VERSION "0.1.0"
#define FB_DEFAULT_MODEL "deepseek-ai/DeepSeek-V4.1-Flash-1017"

#define FB_MAX_DRAFTS 7
#define FB_MAX_IMAGE_PIXELS (1 << 26)
#define FB_MAX_IMAGE_SIDE 65535
#define FB_MAX_RANKS 64
#define FB_MAX_SAMPLES 1024
#define FB_MAX_TOP_LOGPROBS 20

typedef enum {
    FB_OK,
    FB_INVALID,     /* The input is wrong, or asks for something unsupported. */
    FB_IO,          /* A file or the network failed. */
    FB_NO_MEMORY,   /* Host or device memory ran out, or would. */
    FB_DEVICE,      /* The GPU is unusable or failed, or a rank has stopped answering. */
    FB_TOO_LONG,    /* A prompt and its max_tokens do not fit the context. */
    FB_UNAVAILABLE, /* Another part of the fleet is missing. The same request may succeed later. */
} fb_status;

typedef struct {
    char message[1024];
} fb_error;

/* Borrowed bytes. They may hold NULs and need not end in one. Zeroed means empty. */
typedef struct {
    const char *data;
    size_t length;
} fb_text;

fb_text fb_text_of(const char *string); /* NULL gives the empty text. */

/* A growing list of token ids. Starts zeroed; the owner calls free on `ids`. */
typedef struct {
    int32_t *ids;
    size_t count, capacity;
} fb_tokens;

/* ---- Choosing a model ---- */

typedef enum { FB_DEVICE_AUTO, FB_DEVICE_CPU, FB_DEVICE_CUDA } fb_device;

/* An engine's part in a fleet, whose workers hand over through their kv_store. */
typedef enum {
    FB_WORKER_WHOLE,
    FB_WORKER_VISION,  /* Has only the vision encoder, and serves only fb_encode_image. */
    FB_WORKER_PREFILL, /* Has no encoder and drafts nothing. Stores a prompt before it answers. */
    FB_WORKER_DECODE,  /* Has no encoder. */
} fb_worker_role;

/* Zeroed fields are the defaults. */
typedef struct {
    const char *model;    /* A folder or a Hugging Face name; by default FB_DEFAULT_MODEL. */
    const char *revision; /* The hub's branch, tag or commit. */
    bool dummy_weights;   /* Seeded weights for config.json. The tokenizer may then be missing. */

    fb_device device; /* Auto takes a GPU if there is one, and fails if that is unusable. */
    int32_t threads;  /* The CPU's. */

    int32_t max_model_len; /* The context: by default the model's, if the cache holds it. */
    int32_t max_num_seqs;  /* Samples that run at once. */
    int32_t max_num_batched_tokens; /* Rows in a step, and so the size of a prefill chunk. */
    double gpu_memory_utilization;  /* The share of the GPU's memory to take; by default 0.95. */
    uint64_t cache_bytes;           /* The device's KV cache, in place of what is left over. */
    /* What does not fit is streamed from host memory or the disk, with no need to set these. */
    uint64_t gpu_expert_bytes; /* The most that routed experts take of each GPU. */
    uint64_t
        host_memory_bytes; /* The most to take of the machine's; by default what is available. */

    int32_t num_speculative_tokens; /* The most drafts a step; by default the drafter's. */
    bool no_speculation;
    bool processed_logprobs; /* Report the distribution that is sampled, not the model's own. */

    bool no_prefix_caching;
    uint64_t host_cache_bytes; /* The prefix cache's tier in host memory, beside a GPU. */
    bool no_host_cache;        /* No such tier. A store still has a few pages to pass through. */
    const char *kv_store;      /* A folder or a redis:// address that keeps the cache. */
    uint64_t kv_store_bytes;   /* The folder's size cap. */

    fb_worker_role role;
    const char *vision_workers; /* For prefill and decode: their servers' URLs, between commas, */
    const char *vision_api_key; /* and the key that they ask for, if any. */

    /* Several GPUs, on all machines together; or as many parts of the CPU. Each rank runs its own
     * requests, under the limits above, and holds its share of the experts. */
    int32_t data_parallel_size;    /* By default 1; for V4.1 outside mpirun, all visible GPUs. */
    int32_t context_parallel_size; /* The ranks that share a long prompt's prefill. */
    int32_t spare_experts; /* A rank's slots a layer for copies of busy experts; -1 for none. */
    double rank_timeout_seconds; /* By default 60, or 600 on the CPU. */
    bool share_gpu;              /* For tests: all of a machine's ranks take its first GPU. */
    uint64_t planned_gpu_bytes;  /* For fb_make_plan: GPUs of this size, whatever is here. */

    /* Both may be NULL. A line has no newline and never holds a prompt; `log` and `context` are
     * kept until the engine is closed. `progress` follows a download; false cancels it. */
    void (*log)(void *context, const char *line);
    bool (*progress)(void *context, uint64_t done_bytes, uint64_t total_bytes);
    void *context;
} fb_options;

/* Where a model would go. Sizes are in bytes. Those of the device, and the limits, are a rank's. */
typedef struct {
    char device[128];
    bool on_gpu;
    uint64_t download_bytes, disk_free_bytes;
    uint64_t weight_bytes, activation_bytes, cache_bytes; /* On the device, */
    uint64_t device_bytes;                                /* which offers this much. */
    uint64_t table_bytes;                                 /* Engram's: in host memory, */
    bool tables_on_disk;                                  /* or read as they are needed. */
    /* All 0 unless the routed experts are offloaded, which leaves them out of weight_bytes: their
     * size, and the room for them on a rank's device and in host memory. The disk has the rest. */
    uint64_t expert_bytes, device_expert_bytes, host_expert_bytes;
    /* Then, for a GPU: tokens a second by a model of the link and the disk, and not measured. */
    double projected_decode_rate, projected_prefill_rate;
    uint64_t host_cache_bytes, host_bytes;
    int64_t cache_tokens;
    int32_t max_model_len, max_num_seqs, max_num_batched_tokens;
    bool fits;
    char reason[512]; /* Why not. */
    int32_t ranks;
    uint64_t rank_weight_bytes[FB_MAX_RANKS]; /* weight_bytes is the largest of these. */
} fb_plan;

/* Fetches only the model's small files. A model that does not fit is not a failure here. */
fb_status fb_make_plan(const fb_options *options, fb_plan *out, fb_error *err);

/* Downloads the model, if the disk has room. The caller frees *folder, which may be NULL. */
fb_status fb_pull(const fb_options *options, char **folder, fb_error *err);

/* ---- Conversations ---- */

/* A decoded image, from fb_image_open. Copies of it share the pixels. */
typedef struct {
    int32_t token, token_count; /* In a prompt it is this token, this many times. */
    size_t at; /* In a message, its offset in the content; in a request, its first position. */
    struct fb_pixels *pixels;
} fb_image;

typedef struct {
    fb_text name, description;
    fb_text parameters; /* A JSON Schema's text. Empty stands for {}. */
    bool strict; /* In a constraint: refuse what cannot be enforced, instead of leaving it free. */
} fb_tool;

typedef struct {
    fb_text id, name;
    fb_text arguments; /* As the client sent them: usually a JSON object, but any text will do. */
} fb_tool_call;

typedef enum {
    FB_ROLE_USER,
    FB_ROLE_SYSTEM,
    FB_ROLE_ASSISTANT,
    FB_ROLE_TOOL,     /* The result of one call. */
    FB_ROLE_REMINDER, /* DeepSeek's latest_reminder. */
} fb_role;

typedef struct {
    fb_role role;
    fb_text content;           /* The caller joins an API's content parts with "\n\n". */
    fb_text reasoning;         /* Assistant. */
    const fb_tool_call *calls; /* Assistant. */
    size_t call_count;
    fb_text call_id;      /* Tool. Results may come in any order, but must pair with the calls. */
    const fb_tool *tools; /* System: deferred tools that become available here. */
    size_t tool_count;
    const fb_image *images; /* User, system or tool; in order. Each is a content part of no text. */
    size_t image_count;
} fb_message;

typedef enum { FB_TOOLS_AUTO, FB_TOOLS_NONE, FB_TOOLS_REQUIRED, FB_TOOLS_NAMED } fb_tool_choice;

/* The default is on for the formats that can think. The others ignore it. */
typedef enum { FB_THINKING_DEFAULT, FB_THINKING_ON, FB_THINKING_OFF } fb_thinking;

/* What the model is shown; fb_constraint is what holds it to that. Zeroed fields are defaults. */
typedef struct {
    const fb_message *messages;
    size_t message_count;
    const fb_tool *tools;
    size_t tool_count;
    /* A forced call opens the calls block in the prompt when thinking is off. With thinking on,
     * the constraint has to force it after </think>. */
    fb_tool_choice tool_choice;
    fb_text tool_name;       /* For FB_TOOLS_NAMED. */
    fb_text response_schema; /* A JSON Schema's text, {"type": "json_object"}, or empty. */
    fb_thinking thinking;
    int effort;         /* 1 to 100, or 0 for the default. */
    bool continue_last; /* The answer continues the last message, which is the assistant's. */
} fb_conversation;

/* Sets thinking and effort from a name such as "low" or "none", or from a number such as "60".
 * Apply an API's explicit thinking switch afterwards: it overrides this. */
fb_status fb_conversation_set_effort(fb_conversation *conversation, const char *effort,
                                     fb_error *err);

typedef enum {
    FB_PHASE_CONTENT,
    FB_PHASE_REASONING,
    FB_PHASE_CALLS,   /* Inside the block of tool calls. */
    FB_PHASE_AFTER,   /* Past that block; further output is dropped. */
    FB_PHASE_OPENING, /* No token yet, and the model may open its reasoning with <think>. */
} fb_phase;

/* How an answer is laid out. Zeroed, it is raw text: all content, nothing trimmed.
 * Rendering a conversation gives the one that goes with its prompt. */
typedef struct {
    fb_phase start;
    bool trim_newlines; /* Drop the newlines that lead the first part. */
    bool reasoning;     /* The token </think> is a marker. */
    bool tools;         /* DSML opens a block of calls. */
    bool keep_special;  /* Special tokens, such as those that mark a box, are part of the text. */
} fb_answer_format;

/* ---- Text and tokens ---- */

/* A model's tokenizer and chat format. An engine has one; open your own to do without weights. */
typedef struct fb_codec fb_codec;

/* Uses the options' model and revision. The caller owns *out, which is NULL on failure. */
fb_status fb_codec_open(const fb_options *options, fb_codec **out, fb_error *err);
void fb_codec_close(fb_codec *codec); /* Accepts NULL. */

enum {
    FB_ENCODE_PLAIN = 0,       /* An added token's spelling is ordinary text. */
    FB_ENCODE_ADDED = 1 << 0,  /* An added token's spelling becomes that token. */
    FB_ENCODE_FRAMED = 1 << 1, /* Add what the post-processor does, such as Llama 3's BOS. */
};

/* Appends the ids of `text`, which must be UTF-8. On failure *out keeps its count.
 * A raw prompt takes FB_ENCODE_ADDED | FB_ENCODE_FRAMED, as `tokenizers` does by default. */
fb_status fb_encode(const fb_codec *codec, fb_text text, unsigned flags, fb_tokens *out,
                    fb_error *err);

/* The caller frees *text, which is valid UTF-8 and ends in a NUL. `length` may be NULL. */
fb_status fb_decode(const fb_codec *codec, const int32_t *ids, size_t count, bool keep_special,
                    char **text, size_t *length, fb_error *err);

/* One token's bytes, which may be part of a character, or none. They live as long as the codec. */
fb_text fb_spell(const fb_codec *codec, int32_t id);

/* Appends the conversation's prompt, and says how to parse the answer. Only the format inserts
 * added tokens: a message that spells one stays text. Fails if the model's chat format is unknown.
 * `format` may be NULL. On failure *prompt keeps its count. */
fb_status fb_render(const fb_codec *codec, const fb_conversation *conversation, fb_tokens *prompt,
                    fb_answer_format *format, fb_error *err);

/* The same for a conversation with images. `images` has room for all of them, and gets them as a
 * request takes them. */
fb_status fb_render_with_images(const fb_codec *codec, const fb_conversation *conversation,
                                fb_tokens *prompt, fb_answer_format *format, fb_image *images,
                                fb_error *err);

/* ---- The engine ---- */

typedef struct fb_engine fb_engine;

/* Downloads the model if need be, and loads it. One that would not fit is refused first, with
 * FB_NO_MEMORY. The caller owns *out, which is NULL on failure. */
fb_status fb_engine_open(const fb_options *options, fb_engine **out, fb_error *err);

/* Drops unfinished requests, and completes the store's writes. Accepts NULL. */
void fb_engine_close(fb_engine *engine);

/* Under mpirun with data_parallel_size, only the first process opens the engine. The others follow:
 * they call fb_follow with the same options, which returns when that engine is closed. */
bool fb_is_follower(const fb_options *options);
fb_status fb_follow(const fb_options *options, fb_error *err);

typedef struct {
    const char *numerics; /* The back end, its instruction path and its arithmetic's version. */
    int32_t vocab_size;
    int32_t max_drafts; /* 0 without speculation. */
    fb_plan plan;       /* The device, and the limits in force. */
    fb_worker_role role;
    char store_id[17]; /* Engines share stored pages only if these are equal. Empty if it has none.
                        */
} fb_info;

/* Both live as long as the engine. A codec with no tokenizer refuses text, and spells nothing. */
const fb_info *fb_engine_info(const fb_engine *engine);
const fb_codec *fb_engine_codec(const fb_engine *engine);

/* 64 hexadecimal digits that cover all that results depend on beside the request: the weights, the
 * numerics id and processed_logprobs. Weights that are not in the hub's cache are read once. */
fb_status fb_engine_identity(const fb_engine *engine, char out[65], fb_error *err);

/* Decodes a PNG, JPEG or WebP file and scales it for the engine's model, unless it did so lately.
 * One past FB_MAX_IMAGE_PIXELS or FB_MAX_IMAGE_SIDE is refused from its header. *out is zeroed on
 * failure. */
fb_status fb_image_open(const fb_engine *engine, fb_text file, fb_image *out, fb_error *err);
void fb_image_close(fb_image *image); /* For one copy only. Accepts a zeroed one. */

/* For a vision worker: takes the body that another worker posted, and returns when that image's
 * embeddings can be read from the store. */
fb_status fb_encode_image(fb_engine *engine, fb_text request, fb_error *err);

/* ---- Requests ---- */

typedef enum {
    FB_ANSWER_FREE,        /* Any text: only tool calls are constrained. */
    FB_ANSWER_REGEX,       /* `source` must match the whole answer. */
    FB_ANSWER_JSON_SCHEMA, /* `source` is the schema's JSON text. */
    FB_ANSWER_EBNF,        /* `source` is GBNF with a rule named root. */
    FB_ANSWER_CHOICE,      /* One of `choices`. */
    FB_ANSWER_JSON_OBJECT, /* Any JSON object. */
} fb_answer_kind;

/* Zero constrains nothing. With both an answer's form and tools, the model writes one or the other.
 * For tool_choice "none" list no tools; for a named choice list that tool and set call_required. */
typedef struct {
    fb_answer_kind answer;
    fb_text source;
    const fb_text *choices;
    size_t choice_count;

    const fb_tool *tools;
    size_t tool_count;
    bool call_required; /* The reply is a calls block. */
    bool single_call;   /* A block holds one call: parallel_tool_calls is false. */
} fb_constraint;

typedef struct {
    int32_t token;
    float bias; /* -INFINITY bans the token. */
} fb_bias;

/* Start from fb_request_defaults(), whose values are in brackets where they are not zero. */
typedef struct {
    const int32_t *prompt;
    size_t prompt_count;
    const fb_image *images; /* In order. The prompt holds their tokens. */
    size_t image_count;
    fb_answer_format format;
    void *user; /* Comes back in each output. */

    int32_t n;          /* Samples, up to FB_MAX_SAMPLES. [1] */
    int32_t max_tokens; /* 0 only scores the prompt; -1 is all that the context has left. [-1] */
    int32_t min_tokens; /* Nothing but max_tokens or a complete constraint ends it sooner. */

    bool has_seed; /* If not, the system draws one. */
    uint64_t seed;
    float temperature;        /* 0 is greedy. [1] */
    int32_t top_k;            /* 0 is off. */
    float top_p;              /* [1] */
    float min_p;              /* 0 is off. */
    float repetition_penalty; /* Counts the prompt too. [1] */
    float presence_penalty, frequency_penalty;
    const fb_bias *biases; /* Those of one token add up. */
    size_t bias_count;
    fb_constraint constraint; /* It starts after any reasoning. */

    const fb_text *stops; /* Matched in the content only. */
    size_t stop_count;
    const int32_t *stop_tokens;
    size_t stop_token_count;
    bool ignore_eos;
    bool keep_stop;    /* The content includes the stop string or stop token. */
    bool keep_special; /* The text spells special tokens out. */

    /* -1 for no log-probabilities, or how many of the likeliest tokens go with each. [-1] */
    int32_t logprobs, prompt_logprobs;

    fb_text cache_salt; /* Requests share cached prefixes only if their salts are equal. */
} fb_request;

fb_request fb_request_defaults(void);

/* Checks the request, copies it and queues it. The slow parts, compiling its constraint and hashing
 * its prompt, run on the calling thread, and steps go on meanwhile. Ids count from 1; `id` may be
 * NULL. Once this succeeds, each of the n samples gets exactly one output that finishes it. */
fb_status fb_submit(fb_engine *engine, const fb_request *request, uint64_t *id, fb_error *err);

/* Its unfinished samples end with FB_FINISH_CANCELLED. An id that has finished is ignored. */
void fb_cancel(fb_engine *engine, uint64_t id);

/* ---- Outputs ---- */

typedef struct {
    int32_t token;
    float logprob;
    /* As many as were asked for, best first; -1 past the vocabulary's end. */
    int32_t top_tokens[FB_MAX_TOP_LOGPROBS];
    float top_logprobs[FB_MAX_TOP_LOGPROBS];
} fb_logprobs;

typedef enum {
    FB_DELTA_CONTENT,
    FB_DELTA_REASONING,
    FB_DELTA_CALL,      /* A call begins; the text is its whole name. */
    FB_DELTA_ARGUMENTS, /* More of that call's JSON object. */
} fb_delta_kind;

typedef struct {
    fb_delta_kind kind;
    int32_t call; /* Which call, from 0, for the last two kinds. */
    fb_text text; /* Valid UTF-8. */
} fb_delta;

typedef enum {
    FB_FINISH_NONE,
    FB_FINISH_STOP,        /* The last token is an end token or one of stop_tokens. */
    FB_FINISH_STOP_STRING, /* stops[stop] matched. */
    FB_FINISH_LENGTH,
    FB_FINISH_TOOL_CALLS,
    FB_FINISH_CANCELLED,
    FB_FINISH_ERROR, /* This sample alone failed, as at a constraint's dead end. */
} fb_finish;

/* What one sample gained in one step. */
typedef struct {
    uint64_t request;
    void *user;
    uint64_t seed;
    int32_t sample; /* From 0 to n - 1. */

    const int32_t *tokens;       /* With the token that ends the sample. */
    const fb_logprobs *logprobs; /* One a token, or NULL if not asked for. */
    size_t token_count;
    const fb_delta *deltas; /* Text may lag behind its tokens. */
    size_t delta_count;

    /* In a sample's first output, if asked for and not cut short by an error or a cancellation:
     * one for each token of the prompt but the first. */
    const fb_logprobs *prompt_logprobs;

    /* Totals so far. cached_tokens are those of the prompt that did not have to run. */
    int32_t prompt_tokens, cached_tokens, completion_tokens, reasoning_tokens;

    fb_finish finish;
    int32_t stop;        /* For FB_FINISH_STOP_STRING. */
    fb_status status;    /* For FB_FINISH_ERROR, */
    const char *message; /* with this. */
    bool last;           /* The request's last output: all its samples have finished. */
} fb_output;

/* Waits for the step in progress, starts the next, and gives the outputs of the one that ended.
 * There may be none. They last until the next call, and the device works while the caller handles
 * them. A failure is the engine's own, such as a lost GPU, and all later calls repeat it. */
fb_status fb_step(fb_engine *engine, const fb_output **outputs, size_t *count, fb_error *err);

/* Whether a request is unfinished, so that fb_step has work. If none is, waits up to timeout_ms for
 * one, or for fb_wake; -1 waits without a limit. */
bool fb_wait(fb_engine *engine, int32_t timeout_ms);
void fb_wake(fb_engine *engine); /* Ends the current wait, or else the next. */

/* As of the last step. */
typedef struct {
    int32_t running, waiting; /* Samples. */
    double cache_usage;       /* The share of the device's cache that running samples hold. */

    /* Totals since the engine opened. */
    uint64_t steps, requests, preemptions;
    uint64_t prompt_tokens, generated_tokens;
    uint64_t cached_tokens;             /* Of prompt_tokens. */
    uint64_t host_tokens, store_tokens; /* Brought back from those tiers. */
    uint64_t encoded_images;            /* Runs of the vision encoder. */
    uint64_t failed_handovers; /* A prefill worker's prompts that the store did not take whole. */
    uint64_t drafts;           /* Runs of drafted tokens that were verified, */
    uint64_t drafted[FB_MAX_DRAFTS], accepted[FB_MAX_DRAFTS]; /* and their tokens by position. */
    uint64_t expert_moves;                                    /* Copies to another rank. */
} fb_stats;

fb_stats fb_engine_stats(fb_engine *engine);

#ifdef __cplusplus
}
#endif

#endif
