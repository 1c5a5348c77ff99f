/* OpenAI's Responses API: the reply, whole or as events. Each part of the answer is one item. */
#include "protocol/responses.h"

#include <stdio.h>
#include <string.h>

#include "protocol/emit.h"

#define ID_PREFIX "resp_"

typedef enum { MESSAGE, REASONING, FUNCTION, CUSTOM, SEARCH } item_kind;

static const struct {
    const char *type, *id_prefix;
    const char *delta_event, *done_event, *done_key; /* For its text. */
} kinds[] = {
    [MESSAGE] = {"message", "msg", "output_text.delta", "output_text.done", "text"},
    [REASONING] = {"reasoning", "rs", "reasoning_text.delta", "reasoning_text.done", "text"},
    [FUNCTION] = {"function_call", "fc", "function_call_arguments.delta",
                  "function_call_arguments.done", "arguments"},
    [CUSTOM] = {"custom_tool_call", "ctc", "custom_tool_call_input.delta",
                "custom_tool_call_input.done", "input"},
    [SEARCH] = {"tool_search_call", "tsc", NULL, NULL, NULL},
};

typedef struct {
    const fb_part *part;
    item_kind kind;
    int index;
    fb_id id;
    bool cut_off;
} item;

static item item_at(const fb_exchange *exchange, size_t index)
{
    const fb_choice *choice = &exchange->choices[0];
    item found = {.part = &choice->parts[index], .index = (int)index};

    found.kind = found.part->kind == FB_DELTA_CONTENT ? MESSAGE : REASONING;
    if (found.part->kind == FB_DELTA_CALL) {
        int32_t tool =
            fb_string_table_get(&exchange->form.tool_kinds, fb_text_in(&found.part->name));

        found.kind = tool == FB_TOOL_CUSTOM ? CUSTOM : tool == FB_TOOL_SEARCH ? SEARCH : FUNCTION;
    }
    found.cut_off = index + 1 == choice->part_count &&
                    (choice->finish == FB_FINISH_LENGTH || exchange->fault.http_status);
    snprintf(found.id.text, sizeof found.id.text, "%s_%.24s_%d", kinds[found.kind].id_prefix,
             exchange->id.text + strlen(ID_PREFIX), found.index);
    return found;
}

static item last_item(const fb_exchange *exchange)
{
    return item_at(exchange, exchange->choices[0].part_count - 1);
}

/* The item's text as a string. A custom tool's is its one argument, once that is whole. */
static void emit_text(const item *it, fb_buffer *out)
{
    fb_text text = fb_text_in(&it->part->text);
    fb_exact_json arguments = {0};

    if (it->kind == CUSTOM) {
        (void)fb_exact_json_parse(text, &arguments, NULL);
        text = fb_text_of_json(json_object_get(arguments.value, FB_CUSTOM_PARAMETER));
    }
    fb_emit(out, "%t", text);
    fb_exact_json_free(&arguments);
}

static void emit_content_part(const item *it, fb_buffer *out)
{
    fb_emit(out,
            it->kind == MESSAGE ? "{'type':'output_text','annotations':[],'logprobs':[],'text':%t}"
                                : "{'type':'reasoning_text','text':%t}",
            fb_text_in(&it->part->text));
}

static void emit_call(const item *it, fb_buffer *out)
{
    const char *name = it->part->name.data ? it->part->name.data : "";
    const char *separator = strstr(name, FB_NAMESPACE_SEPARATOR);

    fb_emit(out, ",'call_id':%s", it->part->call_id.text);
    if (it->kind == SEARCH) {
        fb_emit(out, ",'execution':'client','arguments':");
        fb_emit_arguments(it->part, out);
        return;
    }
    if (separator) {
        fb_emit(out, ",'namespace':%t", (fb_text){name, (size_t)(separator - name)});
        name = separator + strlen(FB_NAMESPACE_SEPARATOR);
    }
    fb_emit(out, ",'name':%s,%s:", name, kinds[it->kind].done_key);
    emit_text(it, out);
}

static void emit_item(const item *it, bool done, fb_buffer *out)
{
    fb_emit(out, "{'type':%s,'id':%s,'status':%s", kinds[it->kind].type, it->id.text,
            !done         ? "in_progress"
            : it->cut_off ? "incomplete"
                          : "completed");
    if (it->kind >= FUNCTION) {
        emit_call(it, out);
    } else {
        fb_emit(out, it->kind == MESSAGE ? ",'role':'assistant'" : ",'summary':[]");
        fb_emit(out, ",'content':[");
        if (done)
            emit_content_part(it, out);
        fb_emit(out, "]");
    }
    fb_emit(out, "}");
}

static const char *final_status(const fb_exchange *exchange)
{
    if (exchange->fault.http_status)
        return "failed";
    return exchange->choices[0].finish == FB_FINISH_LENGTH ? "incomplete" : "completed";
}

static void open_response(const fb_exchange *exchange, const char *status, fb_buffer *out)
{
    fb_emit(out,
            "{'id':%s,'object':'response','created_at':%l,'model':%s,'seed':%l,'store':false%r,"
            "'status':%s,'output':[",
            exchange->id.text, exchange->created, exchange->model, exchange->seed,
            exchange->form.fixed.data, status);
}

static void write_reply(const fb_exchange *exchange, fb_buffer *out)
{
    fb_outcome used = fb_exchange_outcome(exchange);

    open_response(exchange, final_status(exchange), out);
    for (size_t i = 0; i < exchange->choices[0].part_count; i++) {
        item it = item_at(exchange, i);

        fb_emit(out, "%,", i);
        emit_item(&it, true, out);
    }
    fb_emit(out, used.cut_off ? "],'incomplete_details':{'reason':'max_output_tokens'}"
                              : "],'incomplete_details':null");
    fb_emit_token_ids(exchange, out);
    if (used.fault)
        fb_emit(out, ",'error':{'code':%s,'message':%s}",
                used.fault->http_status < 500 ? "invalid_prompt" : "server_error",
                used.fault->error.message);
    else
        fb_emit(out, ",'error':null");
    fb_emit(out,
            ",'usage':{'input_tokens':%l,'output_tokens':%l,'total_tokens':%l,"
            "'input_tokens_details':{'cached_tokens':%l,'cache_write_tokens':0},"
            "'output_tokens_details':{'reasoning_tokens':%l}}}",
            used.prompt_tokens, used.completion_tokens, used.prompt_tokens + used.completion_tokens,
            used.cached_tokens, used.reasoning_tokens);
}

static fb_buffer *open_event(fb_exchange *exchange, const char *type)
{
    fb_emit(&exchange->events,
            "event: response.%r\ndata: {'type':'response.%r','sequence_number':%d", type, type,
            exchange->event_count++);
    return &exchange->events;
}

static void progress_event(fb_exchange *exchange, const char *type)
{
    fb_buffer *out = open_event(exchange, type);

    fb_emit(out, ",'response':");
    open_response(exchange, "in_progress", out);
    fb_emit(out, "],'incomplete_details':null,'error':null,'usage':null}}\n\n");
}

static void item_event(fb_exchange *exchange, const item *it, bool done)
{
    fb_buffer *out = open_event(exchange, done ? "output_item.done" : "output_item.added");

    fb_emit(out, ",'output_index':%d,'item':", it->index);
    emit_item(it, done, out);
    fb_emit(out, "}\n\n");
}

/* An event about what is inside an item, up to the value of `key`. */
static fb_buffer *open_inner_event(fb_exchange *exchange, const item *it, const char *type,
                                   const char *key)
{
    fb_buffer *out = open_event(exchange, type);

    fb_emit(out, ",'item_id':%s,'output_index':%d", it->id.text, it->index);
    if (it->kind < FUNCTION)
        fb_emit(out, ",'content_index':0");
    if (fb_text_starts_with(fb_text_of(type), "output_text"))
        fb_emit(out, ",'logprobs':[]");
    fb_emit(out, ",%s:", key);
    return out;
}

static void content_part_event(fb_exchange *exchange, const item *it, const char *type)
{
    if (it->kind >= FUNCTION)
        return;
    emit_content_part(it, open_inner_event(exchange, it, type, "part"));
    fb_emit(&exchange->events, "}\n\n");
}

static void whole_text_event(fb_exchange *exchange, const item *it, const char *type,
                             const char *key)
{
    emit_text(it, open_inner_event(exchange, it, type, key));
    fb_emit(&exchange->events, "}\n\n");
}

static void stream_heartbeat(fb_exchange *exchange)
{
    progress_event(exchange, "in_progress");
}

static void stream_begin(fb_exchange *exchange)
{
    progress_event(exchange, "created");
    stream_heartbeat(exchange);
}

static void stream_open_part(fb_exchange *exchange)
{
    item it = last_item(exchange);

    item_event(exchange, &it, false);
    content_part_event(exchange, &it, "content_part.added");
}

static void stream_extend_part(fb_exchange *exchange, fb_text text)
{
    item it = last_item(exchange);

    if (it.kind <= FUNCTION)
        fb_emit(open_inner_event(exchange, &it, kinds[it.kind].delta_event, "delta"), "%t}\n\n",
                text);
}

static void stream_close_part(fb_exchange *exchange)
{
    item it = last_item(exchange);

    if (it.kind == CUSTOM)
        whole_text_event(exchange, &it, kinds[CUSTOM].delta_event, "delta");
    if (it.kind != SEARCH)
        whole_text_event(exchange, &it, kinds[it.kind].done_event, kinds[it.kind].done_key);
    content_part_event(exchange, &it, "content_part.done");
    item_event(exchange, &it, true);
}

static void stream_end(fb_exchange *exchange)
{
    fb_buffer *out = open_event(exchange, final_status(exchange));

    fb_emit(out, ",'response':");
    write_reply(exchange, out);
    fb_emit(out, "}\n\n");
}

const fb_api fb_api_responses = {
    .path = "/v1/responses",
    .id_prefix = ID_PREFIX,
    .call_prefix = "call_",
    .read = fb_read_responses_request,
    .write_reply = write_reply,
    .stream = &(const fb_stream_writer){.begin = stream_begin,
                                        .heartbeat = stream_heartbeat,
                                        .end = stream_end,
                                        .open_part = stream_open_part,
                                        .extend_part = stream_extend_part,
                                        .close_part = stream_close_part},
};
