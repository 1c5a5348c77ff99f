/* What OpenAI's chat completions and text completions share: a list of choices, whole or in
 * chunks, with log-probabilities and usage. */
#pragma once

#include "protocol/exchange.h"

/* Reads the parameters of both. */
void fb_read_choices(fb_draft *draft, fb_field body);

/* A whole choice, or what one step added to it. */
typedef struct {
    const fb_choice *choice;
    bool first; /* It starts the choice, and so carries what is shown of the prompt. */
    const int32_t *tokens;
    const fb_logprobs *logprobs;
    size_t token_count;
} fb_span;

fb_span fb_span_of_choice(const fb_choice *choice);
fb_span fb_span_of_output(const fb_choice *choice, const fb_output *output);

/* Whether a chunk is due even if it has no text. */
bool fb_span_matters(const fb_exchange *exchange, const fb_span *span);

/* Each opens its object and leaves it open, and each of the next closes one. A reply's list of
 * choices is left open too. */
void fb_open_reply(const fb_exchange *exchange, const char *object, fb_buffer *out);
void fb_open_chunk(fb_exchange *exchange, const char *object, const fb_choice *choice);

void fb_close_choice(const fb_exchange *exchange, const fb_span *span, fb_buffer *out);
void fb_close_reply(const fb_exchange *exchange, fb_buffer *out);
void fb_close_chunk(fb_exchange *exchange);

void fb_end_chunks(fb_exchange *exchange, const char *object);

/* The choice that a heartbeat speaks for. */
fb_choice *fb_unfinished_choice(fb_exchange *exchange);

/* ---- logprobs.c: each writes a member, after a comma ---- */

void fb_emit_chat_logprobs(const fb_exchange *exchange, const fb_span *span, fb_buffer *out);

/* *offset counts the characters before the span, and is moved past it. */
void fb_emit_text_logprobs(const fb_exchange *exchange, const fb_span *span, size_t *offset,
                           fb_buffer *out);

/* vLLM's members for the prompt's ids and log-probabilities, where they were asked for. */
void fb_emit_prompt(const fb_exchange *exchange, const fb_prompt *prompt, fb_buffer *out);
