#include "protocol/choices.h"

#include "protocol/emit.h"

void fb_read_choices(fb_draft *draft, fb_field body)
{
    fb_field options = fb_member(body, "stream_options"), best_of = fb_member(body, "best_of");
    fb_reply_form *form = &draft->exchange->form;
    fb_request *request = &draft->request;

    fb_read_sampling(draft, body);
    fb_read_stops(draft, fb_member(body, "stop"));
    fb_read_format(draft, fb_member(body, "response_format"));
    request->n = fb_field_integer(fb_member(body, "n"), 1, FB_MAX_SAMPLES, 1);
    if (fb_field_integer(best_of, 1, INT32_MAX, request->n) > request->n)
        fb_field_refuse(best_of, "a value above n is not supported");

    form->usage = fb_field_bool(fb_member(options, "include_usage"), false);
    form->running_usage = fb_field_bool(fb_member(options, "continuous_usage_stats"), false);
    form->tokens_as_ids = fb_field_bool(fb_member(body, "return_tokens_as_token_ids"), false);
    form->prompt_logprobs = request->prompt_logprobs =
        fb_field_integer(fb_member(body, "prompt_logprobs"), 0, FB_MAX_TOP_LOGPROBS, -1);
}

fb_span fb_span_of_choice(const fb_choice *choice)
{
    return (fb_span){choice, true, choice->tokens.ids, choice->logprobs, choice->tokens.count};
}

fb_span fb_span_of_output(const fb_choice *choice, const fb_output *output)
{
    return (fb_span){choice, !choice->announced, output->tokens, output->logprobs,
                     output->token_count};
}

bool fb_span_matters(const fb_exchange *exchange, const fb_span *span)
{
    return span->first || span->choice->finish != FB_FINISH_NONE || span->logprobs ||
           exchange->form.token_ids;
}

void fb_open_reply(const fb_exchange *exchange, const char *object, fb_buffer *out)
{
    fb_emit(out, "{'id':'%r','object':'%r','created':%l,'model':%s,'seed':%l,'choices':[",
            exchange->id.text, object, exchange->created, exchange->model, exchange->seed);
}

void fb_open_chunk(fb_exchange *exchange, const char *object, const fb_choice *choice)
{
    fb_emit(&exchange->events, "data: ");
    fb_open_reply(exchange, object, &exchange->events);
    if (choice)
        fb_emit(&exchange->events, "{'index':%d", choice->index);
}

void fb_close_choice(const fb_exchange *exchange, const fb_span *span, fb_buffer *out)
{
    static const char *const reasons[FB_FINISH_ERROR + 1] = {
        [FB_FINISH_STOP] = "stop",
        [FB_FINISH_STOP_STRING] = "stop",
        [FB_FINISH_LENGTH] = "length",
        [FB_FINISH_TOOL_CALLS] = "tool_calls",
    };

    if (exchange->form.token_ids) {
        fb_emit(out, ",'token_ids':");
        fb_emit_ids(out, span->tokens, span->token_count);
    }
    if (span->choice->stop)
        fb_emit(out, ",'stop_reason':%t", fb_text_in(span->choice->stop));
    fb_emit(out, ",'finish_reason':%s}", reasons[span->choice->finish]);
}

void fb_close_reply(const fb_exchange *exchange, fb_buffer *out)
{
    fb_outcome used = fb_exchange_outcome(exchange);

    fb_emit(out,
            ",'usage':{'prompt_tokens':%l,'completion_tokens':%l,'total_tokens':%l,"
            "'prompt_tokens_details':{'cached_tokens':%l},"
            "'completion_tokens_details':{'reasoning_tokens':%l},"
            "'prompt_cache_hit_tokens':%l,'prompt_cache_miss_tokens':%l}}",
            used.prompt_tokens, used.completion_tokens, used.prompt_tokens + used.completion_tokens,
            used.cached_tokens, used.reasoning_tokens, used.cached_tokens,
            used.prompt_tokens - used.cached_tokens);
}

void fb_close_chunk(fb_exchange *exchange)
{
    if (exchange->form.running_usage)
        fb_close_reply(exchange, &exchange->events);
    else
        fb_emit(&exchange->events, "}");
    fb_emit(&exchange->events, "\n\n");
}

void fb_end_chunks(fb_exchange *exchange, const char *object)
{
    fb_buffer *out = &exchange->events;

    if (exchange->fault.http_status) {
        fb_emit(out, "data: ");
        fb_fault_write(&exchange->fault, exchange->api, out);
        fb_emit(out, "\n\n");
    } else if (exchange->form.usage) {
        fb_open_chunk(exchange, object, NULL);
        fb_emit(out, "]");
        fb_close_reply(exchange, out);
        fb_emit(out, "\n\n");
    }
    fb_emit(out, "data: [DONE]\n\n");
}

fb_choice *fb_unfinished_choice(fb_exchange *exchange)
{
    size_t index = 0;

    while (index + 1 < exchange->choice_count && exchange->choices[index].finish != FB_FINISH_NONE)
        index++;
    return &exchange->choices[index];
}
