/* Gathers the engine's outputs into an exchange's choices. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/numbers.h"
#include "base/system.h"
#include "protocol/emit.h"
#include "protocol/exchange.h"
#include "protocol/faults.h"

fb_id fb_id_random(const char *prefix)
{
    fb_id id;

    snprintf(id.text, sizeof id.text, "%s%016" PRIx64 "%08" PRIx32, prefix, fb_system_random(),
             (uint32_t)fb_system_random());
    return id;
}

const fb_part *fb_choice_find(const fb_choice *choice, fb_delta_kind kind)
{
    for (size_t i = 0; i < choice->part_count; i++)
        if (choice->parts[i].kind == kind)
            return &choice->parts[i];
    return NULL;
}

fb_part *fb_exchange_last_part(const fb_exchange *exchange)
{
    return &exchange->choices[0].parts[exchange->choices[0].part_count - 1];
}

void fb_emit_arguments(const fb_part *call, fb_buffer *out)
{
    fb_exact_json arguments;

    /* They are written again because the model may have put newlines between their tokens. */
    if (fb_exact_json_parse(fb_text_in(&call->text), &arguments, NULL) == FB_OK)
        fb_python_json_value(out, arguments.value, arguments.numerals);
    else
        fb_buffer_puts(out, "{}");
    fb_exact_json_free(&arguments);
}

void fb_emit_token_ids(const fb_exchange *exchange, fb_buffer *out)
{
    const fb_choice *choice = &exchange->choices[0];

    if (!exchange->form.token_ids)
        return;
    fb_emit(out, ",'prompt_token_ids':");
    fb_emit_ids(out, choice->prompt->tokens.ids, choice->prompt->tokens.count);
    fb_emit(out, ",'token_ids':");
    fb_emit_ids(out, choice->tokens.ids, choice->tokens.count);
}

void fb_choice_free(fb_choice *choice)
{
    for (size_t i = 0; i < choice->part_count; i++) {
        fb_buffer_free(&choice->parts[i].text);
        fb_buffer_free(&choice->parts[i].name);
    }
    free(choice->parts);
    free(choice->tokens.ids);
    free(choice->logprobs);
}

static const fb_stream_writer *writer_of(const fb_exchange *exchange)
{
    static const fb_stream_writer silent;

    return exchange->form.stream ? exchange->api->stream : &silent;
}

static void close_part(fb_exchange *exchange, const fb_choice *choice)
{
    if (choice->part_count && writer_of(exchange)->close_part)
        writer_of(exchange)->close_part(exchange);
}

static bool open_part(fb_exchange *exchange, fb_choice *choice, const fb_delta *delta)
{
    fb_part part = {.kind = delta->kind};
    char prefix[24];

    if (!FB_GROW(choice->parts, choice->part_capacity, choice->part_count + 1))
        return false;
    close_part(exchange, choice);
    if (delta->kind == FB_DELTA_CALL) {
        /* Calls that come back through Responses are sorted by id, which must keep their order. */
        snprintf(prefix, sizeof prefix, "%s%03d_", exchange->api->call_prefix, delta->call);
        part.call_id = fb_id_random(prefix);
        fb_buffer_add(&part.name, delta->text.data, delta->text.length);
    }
    choice->parts[choice->part_count++] = part;
    if (writer_of(exchange)->open_part)
        writer_of(exchange)->open_part(exchange);
    return !part.name.failed;
}

static bool take_delta(fb_exchange *exchange, fb_choice *choice, const fb_delta *delta)
{
    fb_delta_kind kind = delta->kind == FB_DELTA_ARGUMENTS ? FB_DELTA_CALL : delta->kind;

    if (delta->kind == FB_DELTA_CALL)
        return open_part(exchange, choice, delta);
    if ((!choice->part_count || choice->parts[choice->part_count - 1].kind != kind) &&
        !open_part(exchange, choice, delta))
        return false;

    fb_buffer *text = &choice->parts[choice->part_count - 1].text;

    fb_buffer_add(text, delta->text.data, delta->text.length);
    if (writer_of(exchange)->extend_part)
        writer_of(exchange)->extend_part(exchange, delta->text);
    return !text->failed;
}

static bool keep_tokens(fb_choice *choice, const fb_output *output)
{
    size_t before = choice->tokens.count, count = output->token_count;

    if (count == 0)
        return true;
    if (!FB_GROW(choice->tokens.ids, choice->tokens.capacity, before + count) ||
        (output->logprobs && !FB_GROW(choice->logprobs, choice->logprobs_capacity, before + count)))
        return false;
    memcpy(choice->tokens.ids + before, output->tokens, count * sizeof *output->tokens);
    if (output->logprobs)
        memcpy(choice->logprobs + before, output->logprobs, count * sizeof *output->logprobs);
    choice->tokens.count += count;
    return true;
}

static bool keep_prompt_logprobs(fb_prompt *prompt, const fb_output *output)
{
    size_t size = (prompt->tokens.count - 1) * sizeof *prompt->logprobs;

    if (!output->prompt_logprobs || prompt->logprobs || size == 0)
        return true;
    prompt->logprobs = malloc(size);
    return prompt->logprobs && memcpy(prompt->logprobs, output->prompt_logprobs, size);
}

bool fb_choice_take(fb_exchange *exchange, fb_choice *choice, const fb_output *output)
{
    fb_prompt *prompt = output->user;

    if (output->sample == 0)
        prompt->cached_tokens = output->cached_tokens;
    if (!keep_prompt_logprobs(prompt, output))
        return false;
    if (!writer_of(exchange)->output && (exchange->form.token_ids || output->logprobs) &&
        !keep_tokens(choice, output))
        return false;
    for (size_t i = 0; i < output->delta_count; i++)
        if (!take_delta(exchange, choice, &output->deltas[i]))
            return false;

    choice->completion_tokens = output->completion_tokens;
    choice->reasoning_tokens = output->reasoning_tokens;
    choice->finish = output->finish;
    choice->stop = output->finish == FB_FINISH_STOP_STRING ? &exchange->stops[output->stop] : NULL;
    if (output->finish != FB_FINISH_NONE)
        close_part(exchange, choice);
    if (writer_of(exchange)->output)
        writer_of(exchange)->output(exchange, choice, output);
    return !exchange->events.failed;
}

fb_outcome fb_exchange_outcome(const fb_exchange *exchange)
{
    const fb_fault *fault = exchange->fault.http_status ? &exchange->fault : NULL;
    fb_outcome outcome = {
        .id = exchange->id.text,
        .fault = fault,
        .met_context = fault && strcmp(fb_fault_code(fault), FB_CODE_TOO_LONG) == 0,
    };

    for (size_t i = 0; i < exchange->prompt_count; i++) {
        outcome.prompt_tokens += (int64_t)exchange->prompts[i].tokens.count;
        outcome.cached_tokens += exchange->prompts[i].cached_tokens;
    }
    outcome.cached_tokens = FB_MIN(outcome.cached_tokens, exchange->most_cached_tokens);
    for (size_t i = 0; i < exchange->choice_count; i++) {
        const fb_choice *choice = &exchange->choices[i];
        bool cut_off = choice->finish == FB_FINISH_LENGTH && exchange->max_tokens > 0;

        outcome.completion_tokens += choice->completion_tokens;
        outcome.reasoning_tokens += choice->reasoning_tokens;
        outcome.cut_off |= cut_off;
        outcome.met_context |= cut_off && choice->completion_tokens < exchange->max_tokens;
    }
    return outcome;
}

void fb_exchange_write_reply(const fb_exchange *exchange, fb_buffer *out)
{
    if (exchange->fault.http_status) {
        fb_fault_write(&exchange->fault, exchange->api, out);
    } else {
        exchange->api->write_reply(exchange, out);
        fb_write_transfer(exchange, out);
    }
}
