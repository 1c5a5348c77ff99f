/* The inside of an exchange, and what each API adds to it. */
#pragma once

#include <sys/queue.h>

#include "protocol/draft.h"
#include "text/table.h"

typedef struct {
    char text[48];
} fb_id;

fb_id fb_id_random(const char *prefix);

/* A stretch of an answer: its reasoning, its content or one call. */
typedef struct {
    fb_delta_kind kind; /* Never FB_DELTA_ARGUMENTS. */
    fb_buffer text;     /* A call's is its arguments. */
    fb_buffer name;
    fb_id call_id;
} fb_part;

/* One sample of one prompt. */
typedef struct {
    int32_t index;
    const struct fb_prompt *prompt;

    fb_part *parts;
    size_t part_count, part_capacity;
    fb_tokens tokens;      /* Kept only if the reply shows them at its end, */
    fb_logprobs *logprobs; /* as are these. */
    size_t logprobs_capacity;

    int32_t completion_tokens, reasoning_tokens;
    fb_finish finish;
    const fb_buffer *stop; /* The stop string that ended it, or NULL. */
    fb_sample_times times;

    bool announced;     /* The stream has had its first chunk, */
    size_t text_offset; /* and log-probabilities for this many characters. */
} fb_choice;

/* One request to the engine. */
typedef struct fb_prompt {
    fb_exchange *exchange;
    fb_tokens tokens;
    fb_buffer echo;        /* The text that goes before the answer. */
    fb_logprobs *logprobs; /* For each token but the first, if asked for. */
    int32_t cached_tokens;
    uint64_t request;
} fb_prompt;

/* What a reply shows beside the answer. */
typedef struct {
    bool stream, usage, running_usage;
    bool echo, token_ids, tokens_as_ids;
    int32_t logprobs, prompt_logprobs; /* As in fb_request. */
    fb_buffer fixed;                   /* JSON that was settled when the request was read. */
    fb_string_table tool_kinds;        /* How Responses declared each tool. */
} fb_reply_form;

struct fb_exchange {
    fb_service *service;
    const fb_api *api;
    void *user;
    double arrival;

    /* Only the starting thread has these until it submits. From then on they are read-only, */
    fb_id id;
    int64_t created;
    const char *model;
    int64_t seed;
    fb_reply_form form;
    fb_buffer *stops;
    size_t stop_count;
    int32_t samples, max_tokens; /* max_tokens is as asked for, before the context lowers it. */
    size_t prompt_count, choice_count;
    int64_t most_cached_tokens;

    /* and the service's lock guards these, and all that follow. */
    fb_prompt *prompts;
    fb_choice *choices;
    fb_buffer events;
    int32_t event_count;

    fb_fault fault;
    size_t submitted, unfinished; /* Prompts. */
    bool started, streaming, has_news;
    LIST_ENTRY(fb_exchange) in_service;
    TAILQ_ENTRY(fb_exchange) in_news;
};

/* Each appends to exchange->events, and may be NULL. `end` also reports a fault. */
typedef struct {
    void (*begin)(fb_exchange *exchange);
    void (*heartbeat)(fb_exchange *exchange);
    void (*end)(fb_exchange *exchange);

    /* These are about the last part of the only choice. */
    void (*open_part)(fb_exchange *exchange);
    void (*extend_part)(fb_exchange *exchange, fb_text text);
    void (*close_part)(fb_exchange *exchange);

    /* Follows the three above, when the choice holds all of the output. */
    void (*output)(fb_exchange *exchange, fb_choice *choice, const fb_output *output);
} fb_stream_writer;

struct fb_api {
    const char *path, *id_prefix, *call_prefix;
    bool anthropic;
    void (*read)(fb_draft *draft, fb_field body);
    void (*write_reply)(const fb_exchange *exchange, fb_buffer *out);
    fb_fault (*run)(fb_exchange *exchange,
                    fb_text body);  /* In place of `read`, if it is not JSON. */
    const fb_stream_writer *stream; /* NULL if the API generates nothing. */
};

extern const fb_api fb_api_chat, fb_api_completions, fb_api_responses, fb_api_messages;
extern const fb_api fb_api_count_tokens, fb_api_tokenize, fb_api_detokenize;

/* ---- fleet.c ---- */

/* To a decode worker every prompt looks cached. So a prefill worker adds its own count to a reply,
 * the router copies that to the next request, and the decode worker reports no more. */
void fb_write_transfer(const fb_exchange *exchange, fb_buffer *out);
void fb_read_transfer(fb_draft *draft, fb_field body);

/* ---- service.c ---- */

fb_engine *fb_service_engine(const fb_service *service);
const fb_service_options *fb_service_settings(const fb_service *service);

/* For a failure of the engine that no step will report. */
void fb_service_fail(fb_service *service, fb_status status, const fb_error *err);

/* ---- answers.c ---- */

/* Adds an output to its choice, and to the stream. False without memory. */
bool fb_choice_take(fb_exchange *exchange, fb_choice *choice, const fb_output *output);
void fb_choice_free(fb_choice *choice);

/* The choice's only part of this kind, or NULL. */
const fb_part *fb_choice_find(const fb_choice *choice, fb_delta_kind kind);
fb_part *fb_exchange_last_part(const fb_exchange *exchange);

/* Writes a call's arguments as an object, which is empty if they were cut off. */
void fb_emit_arguments(const fb_part *call, fb_buffer *out);

/* The members that return_token_ids asks for, in an API that has one choice. */
void fb_emit_token_ids(const fb_exchange *exchange, fb_buffer *out);
