/* OpenAI's chat completions. */
#include "protocol/choices.h"
#include "protocol/emit.h"

#define CHUNK "chat.completion.chunk"

static const char *const only_function[] = {"function", NULL};

static void read_call(fb_draft *draft, fb_field field)
{
    fb_field function = fb_required(fb_member(field, "function"));
    fb_tool_call call = {.id = fb_field_text(fb_required(fb_member(field, "id")))};

    call.name = fb_field_text(fb_required(fb_member(function, "name")));
    call.arguments = fb_read_arguments(fb_member(function, "arguments"));
    fb_draft_add_call(draft, call);
}

static void read_message(fb_draft *draft, fb_field message)
{
    static const char *const names[] = {"user", "system",          "developer", "assistant",
                                        "tool", "latest_reminder", NULL};
    static const fb_role roles[] = {FB_ROLE_USER,      FB_ROLE_SYSTEM, FB_ROLE_SYSTEM,
                                    FB_ROLE_ASSISTANT, FB_ROLE_TOOL,   FB_ROLE_REMINDER};
    static const char *const unsupported[] = {"function_call", "audio", NULL};
    fb_role role = roles[fb_field_word(fb_required(fb_member(message, "role")), names, 0)];
    fb_field content = fb_member(message, "content"), calls = fb_member(message, "tool_calls");

    fb_refuse_members(message, unsupported);
    if (role == FB_ROLE_TOOL)
        fb_draft_open_result(draft, fb_member(message, "tool_call_id"));
    else
        fb_draft_open_turn(draft, role);
    fb_read_content(draft, role == FB_ROLE_USER ? fb_required(content) : content);
    fb_draft_add_reasoning(draft, fb_field_text(fb_either(fb_member(message, "reasoning_content"),
                                                          fb_member(message, "reasoning"))));
    for (size_t i = 0; i < fb_field_count(calls); i++)
        read_call(draft, fb_item(calls, i));
    draft->conversation.continue_last = fb_field_bool(fb_member(message, "prefix"), false);
}

void fb_read_chat_prompt(fb_draft *draft, fb_field body)
{
    fb_field messages = fb_required(fb_member(body, "messages")), tools = fb_member(body, "tools");
    fb_field header = fb_member(body, "add_generation_prompt");
    fb_conversation *conversation = &draft->conversation;

    for (size_t i = 0; i < fb_field_count(tools); i++) {
        fb_field tool = fb_item(tools, i);

        fb_field_word(fb_member(tool, "type"), only_function, 0);
        fb_draft_add_tool(draft,
                          fb_read_tool(fb_required(fb_member(tool, "function")), "parameters"));
    }
    fb_draft_end_tools(draft);
    fb_read_tool_choice(draft, body);
    fb_read_thinking(draft, body,
                     fb_either(fb_member(body, "reasoning_effort"),
                               fb_member(fb_member(body, "reasoning"), "effort")));

    for (size_t i = 0; i < fb_field_count(messages); i++)
        read_message(draft, fb_item(messages, i));
    conversation->continue_last |= fb_field_bool(fb_member(body, "continue_final_message"), false);
    if (!fb_field_bool(header, true) && !conversation->continue_last)
        fb_field_refuse(header, "false is supported only with continue_final_message");
    fb_draft_render(draft);
}

static void read_request(fb_draft *draft, fb_field body)
{
    static const char *const unsupported[] = {"functions", "audio", "web_search_options",
                                              "documents", "echo",  NULL};
    fb_field top = fb_member(body, "top_logprobs");
    int32_t top_count = fb_field_integer(top, 0, FB_MAX_TOP_LOGPROBS, 0);

    fb_refuse_members(body, unsupported);
    fb_read_choices(draft, body);
    fb_read_max_tokens(
        draft, fb_either(fb_member(body, "max_completion_tokens"), fb_member(body, "max_tokens")),
        1);
    if (fb_field_bool(fb_member(body, "logprobs"), false))
        draft->exchange->form.logprobs = draft->request.logprobs = top_count;
    else if (top_count)
        fb_field_refuse(top, "this needs logprobs to be true");
    fb_read_chat_prompt(draft, body);
}

/* A choice's calls are its last parts: the parser drops what follows them. */
static void emit_message(const fb_choice *choice, fb_buffer *out)
{
    const fb_part *reasoning = fb_choice_find(choice, FB_DELTA_REASONING);
    const fb_part *content = fb_choice_find(choice, FB_DELTA_CONTENT);
    const fb_part *calls = fb_choice_find(choice, FB_DELTA_CALL);

    fb_emit(out, ",'message':{'role':'assistant','content':");
    if (content)
        fb_emit(out, "%t", fb_text_in(&content->text));
    else
        fb_emit(out, calls ? "null" : "''");
    if (reasoning)
        fb_emit(out, ",'reasoning_content':%t", fb_text_in(&reasoning->text));
    if (calls) {
        fb_emit(out, ",'tool_calls':[");
        for (size_t i = 0; calls + i < choice->parts + choice->part_count; i++)
            fb_emit(out, "%,{'id':%s,'type':'function','function':{'name':%t,'arguments':%t}}", i,
                    calls[i].call_id.text, fb_text_in(&calls[i].name), fb_text_in(&calls[i].text));
        fb_emit(out, "]");
    }
    fb_emit(out, "}");
}

static void write_reply(const fb_exchange *exchange, fb_buffer *out)
{
    fb_open_reply(exchange, "chat.completion", out);
    for (size_t i = 0; i < exchange->choice_count; i++) {
        fb_span span = fb_span_of_choice(&exchange->choices[i]);

        fb_emit(out, "%,{'index':%d", i, span.choice->index);
        emit_message(span.choice, out);
        fb_emit_chat_logprobs(exchange, &span, out);
        fb_close_choice(exchange, &span, out);
    }
    fb_emit(out, "]");
    fb_emit_prompt(exchange, &exchange->prompts[0], out);
    fb_close_reply(exchange, out);
}

/* Writes the deltas of one kind, from *at on, as one string. */
static void emit_run(const fb_output *output, size_t *at, fb_delta_kind kind, fb_buffer *out)
{
    fb_emit(out, "'");
    for (; *at < output->delta_count && output->deltas[*at].kind == kind; ++*at)
        fb_python_json_escape(out, output->deltas[*at].text);
    fb_emit(out, "'");
}

static void emit_call_deltas(const fb_choice *choice, const fb_output *output, size_t *at,
                             fb_buffer *out)
{
    const fb_part *calls = fb_choice_find(choice, FB_DELTA_CALL);

    fb_emit(out, "'tool_calls':[");
    for (size_t i = 0; *at < output->delta_count && output->deltas[*at].kind >= FB_DELTA_CALL;
         i++) {
        const fb_delta *delta = &output->deltas[*at];

        fb_emit(out, "%,{'index':%d,", i, delta->call);
        if (delta->kind == FB_DELTA_CALL) {
            fb_emit(out, "'id':%s,'type':'function','function':{'name':%t,'arguments':",
                    calls[delta->call].call_id.text, delta->text);
            ++*at;
        } else {
            fb_emit(out, "'function':{'arguments':");
        }
        emit_run(output, at, FB_DELTA_ARGUMENTS, out);
        fb_emit(out, "}}");
    }
    fb_emit(out, "]");
}

static void stream_output(fb_exchange *exchange, fb_choice *choice, const fb_output *output)
{
    fb_span span = fb_span_of_output(choice, output);
    fb_buffer *out = &exchange->events;

    if (!output->delta_count && !fb_span_matters(exchange, &span))
        return;
    fb_open_chunk(exchange, CHUNK, choice);
    fb_emit(out, span.first ? ",'delta':{'role':'assistant'" : ",'delta':{");
    for (size_t at = 0; at < output->delta_count;) {
        fb_delta_kind kind = output->deltas[at].kind;

        fb_emit(out, "%,", at + span.first);
        if (kind >= FB_DELTA_CALL) {
            emit_call_deltas(choice, output, &at, out);
        } else {
            fb_emit(out, kind == FB_DELTA_CONTENT ? "'content':" : "'reasoning_content':");
            emit_run(output, &at, kind, out);
        }
    }
    fb_emit(out, "}");
    fb_emit_chat_logprobs(exchange, &span, out);
    fb_close_choice(exchange, &span, out);
    fb_emit(out, "]");
    if (span.first && choice->index == 0)
        fb_emit_prompt(exchange, choice->prompt, out);
    fb_close_chunk(exchange);
    choice->announced = true;
}

static void stream_heartbeat(fb_exchange *exchange)
{
    fb_open_chunk(exchange, CHUNK, fb_unfinished_choice(exchange));
    fb_emit(&exchange->events, ",'delta':{},'logprobs':null,'finish_reason':null}]");
    fb_close_chunk(exchange);
}

static void stream_end(fb_exchange *exchange)
{
    fb_end_chunks(exchange, CHUNK);
}

const fb_api fb_api_chat = {
    .path = "/v1/chat/completions",
    .id_prefix = "chatcmpl-",
    .call_prefix = "call_",
    .read = read_request,
    .write_reply = write_reply,
    .stream = &(const fb_stream_writer){.heartbeat = stream_heartbeat,
                                        .output = stream_output,
                                        .end = stream_end},
};
