/* Anthropic's Messages API: the reply, whole or as events. */
#include "protocol/emit.h"
#include "protocol/exchange.h"

static void read_request(fb_draft *draft, fb_field body)
{
    fb_read_sampling(draft, body);
    fb_read_stops(draft, fb_member(body, "stop_sequences"));
    fb_read_max_tokens(draft, fb_member(body, "max_tokens"), 1);
    fb_read_messages_prompt(draft, body);
}

static void open_message(const fb_exchange *exchange, fb_buffer *out)
{
    fb_emit(out, "{'id':%s,'type':'message','role':'assistant','model':%s,'seed':%l,'content':[",
            exchange->id.text, exchange->model, exchange->seed);
}

static void emit_stop(const fb_exchange *exchange, fb_buffer *out)
{
    static const char *const reasons[FB_FINISH_ERROR + 1] = {
        [FB_FINISH_STOP] = "end_turn",
        [FB_FINISH_STOP_STRING] = "stop_sequence",
        [FB_FINISH_LENGTH] = "max_tokens",
        [FB_FINISH_TOOL_CALLS] = "tool_use",
    };
    const fb_choice *choice = &exchange->choices[0];

    fb_emit(out, "'stop_reason':%s,'stop_sequence':", reasons[choice->finish]);
    if (choice->stop)
        fb_emit(out, "%t", fb_text_in(choice->stop));
    else
        fb_emit(out, "null");
}

/* Unlike OpenAI's count of the prompt, input_tokens leaves out what was cached. */
static void emit_usage(const fb_exchange *exchange, fb_buffer *out)
{
    fb_outcome used = fb_exchange_outcome(exchange);

    fb_emit(out,
            ",'usage':{'input_tokens':%l,'cache_creation_input_tokens':0,"
            "'cache_read_input_tokens':%l,'output_tokens':%l}",
            used.prompt_tokens - used.cached_tokens, used.cached_tokens, used.completion_tokens);
}

static void close_message(const fb_exchange *exchange, fb_buffer *out)
{
    fb_emit(out, "],");
    emit_stop(exchange, out);
    emit_usage(exchange, out);
    fb_emit_token_ids(exchange, out);
    fb_emit(out, "}");
}

static void emit_block(const fb_part *part, const char *signature, fb_buffer *out)
{
    if (part->kind == FB_DELTA_CONTENT) {
        fb_emit(out, "{'type':'text','text':%t}", fb_text_in(&part->text));
    } else if (part->kind == FB_DELTA_REASONING) {
        fb_emit(out, "{'type':'thinking','thinking':%t,'signature':%s}", fb_text_in(&part->text),
                signature);
    } else {
        fb_emit(out, "{'type':'tool_use','id':%s,'name':%t,'input':", part->call_id.text,
                fb_text_in(&part->name));
        fb_emit_arguments(part, out);
        fb_emit(out, "}");
    }
}

static void write_reply(const fb_exchange *exchange, fb_buffer *out)
{
    open_message(exchange, out);
    for (size_t i = 0; i < exchange->choices[0].part_count; i++) {
        fb_emit(out, "%,", i);
        emit_block(&exchange->choices[0].parts[i], exchange->id.text, out);
    }
    close_message(exchange, out);
}

static fb_buffer *open_event(fb_exchange *exchange, const char *type)
{
    fb_emit(&exchange->events, "event: %r\ndata: {'type':'%r'", type, type);
    return &exchange->events;
}

static fb_buffer *open_block_event(fb_exchange *exchange, const char *type)
{
    fb_emit(open_event(exchange, type), ",'index':%d", (int)exchange->choices[0].part_count - 1);
    return &exchange->events;
}

static void stream_begin(fb_exchange *exchange)
{
    fb_buffer *out = open_event(exchange, "message_start");

    fb_emit(out, ",'message':");
    open_message(exchange, out);
    close_message(exchange, out);
    fb_emit(out, "}\n\n");
}

static void stream_heartbeat(fb_exchange *exchange)
{
    fb_emit(open_event(exchange, "ping"), "}\n\n");
}

static void stream_open_part(fb_exchange *exchange)
{
    fb_buffer *out = open_block_event(exchange, "content_block_start");

    fb_emit(out, ",'content_block':");
    emit_block(fb_exchange_last_part(exchange), "", out);
    fb_emit(out, "}\n\n");
}

static void stream_extend_part(fb_exchange *exchange, fb_text text)
{
    static const char *const deltas[] = {
        [FB_DELTA_CONTENT] = ",'delta':{'type':'text_delta','text':%t}}\n\n",
        [FB_DELTA_REASONING] = ",'delta':{'type':'thinking_delta','thinking':%t}}\n\n",
        [FB_DELTA_CALL] = ",'delta':{'type':'input_json_delta','partial_json':%t}}\n\n",
    };

    fb_emit(open_block_event(exchange, "content_block_delta"),
            deltas[fb_exchange_last_part(exchange)->kind], text);
}

static void stream_close_part(fb_exchange *exchange)
{
    if (fb_exchange_last_part(exchange)->kind == FB_DELTA_REASONING)
        fb_emit(open_block_event(exchange, "content_block_delta"),
                ",'delta':{'type':'signature_delta','signature':%s}}\n\n", exchange->id.text);
    fb_emit(open_block_event(exchange, "content_block_stop"), "}\n\n");
}

static void stream_end(fb_exchange *exchange)
{
    fb_buffer *out = &exchange->events;

    if (exchange->fault.http_status) {
        fb_emit(out, "event: error\ndata: ");
        fb_fault_write(&exchange->fault, exchange->api, out);
        fb_emit(out, "\n\n");
        return;
    }
    fb_emit(open_event(exchange, "message_delta"), ",'delta':{");
    emit_stop(exchange, out);
    fb_emit(out, "}");
    emit_usage(exchange, out);
    fb_emit_token_ids(exchange, out);
    fb_emit(out, "}\n\n");
    fb_emit(open_event(exchange, "message_stop"), "}\n\n");
}

const fb_api fb_api_messages = {
    .path = "/v1/messages",
    .id_prefix = "msg_",
    .call_prefix = "toolu_",
    .anthropic = true,
    .read = read_request,
    .write_reply = write_reply,
    .stream = &(const fb_stream_writer){.begin = stream_begin,
                                        .heartbeat = stream_heartbeat,
                                        .end = stream_end,
                                        .open_part = stream_open_part,
                                        .extend_part = stream_extend_part,
                                        .close_part = stream_close_part},
};
