/* The prompt format of DeepSeek-V4.1, token for token as DeepSeek's own encoder writes it. */
#include "base/error.h"
#include "text/chat_private.h"
#include "text/python_json.h"

#define BOS "<｜begin▁of▁sentence｜>"
#define EOS "<｜end▁of▁sentence｜>"
#define SYSTEM "<｜System｜>"
#define USER "<｜User｜>"
#define ASSISTANT "<｜Assistant｜>"
#define REMINDER "<｜latest_reminder｜>"
#define OPEN_CALLS "\n\n<｜DSML｜ calls>\n"

#define DEFAULT_EFFORT 75

static const char tools_head[] =
    "\n\n## Tools\n\n"
    "You have access to a set of tools to help answer the user's question. You can invoke tools by "
    "writing a \"<｜DSML｜ calls>\" block like the following:\n\n"
    "<｜DSML｜ calls>\n"
    "<｜DSML｜ invoke name=\"$TOOL_NAME\">\n"
    "<｜DSML｜ parameter name=\"$PARAMETER_NAME\" string=\"true|false\">"
    "$PARAMETER_VALUE</｜DSML｜ parameter>\n"
    "...\n"
    "</｜DSML｜ invoke>\n"
    "<｜DSML｜ invoke name=\"$TOOL_NAME2\">\n"
    "...\n"
    "</｜DSML｜ invoke>\n"
    "</｜DSML｜ calls>\n\n"
    "String parameters should be specified as is and set `string=\"true\"`. For all other types "
    "(numbers, booleans, arrays, objects), pass the value in JSON format and set "
    "`string=\"false\"`.\n\n"
    "If thinking_mode is enabled (triggered by <think>), you MUST output your complete reasoning "
    "inside <think>...</think> BEFORE any tool calls or final response.\n\n"
    "Otherwise, output directly after </think> with tool calls or final response.\n\n"
    "### Available Tool Schemas\n\n";

static const char tools_tail[] = "\n\nYou MUST strictly follow the above defined tool name and "
                                 "parameter schemas to invoke tool calls.\n";

static const char schema_head[] =
    "\n\n## Response Format:\n\nYou MUST strictly adhere to the following schema to reply:\n";

/* The model points into images with these, so its own earlier text keeps them as tokens. */
static const char *const grounding[] = {
    "<｜ref｜>",    "<｜/ref｜>",    "<｜box｜>",      "<｜/box｜>", "<｜point｜>",
    "<｜/point｜>", "<｜polygon｜>", "<｜/polygon｜>", NULL,
};

/* Writes a schema's text again, in Python's style. `tool` is its index, or -1 for the answer's. */
static void write_schema(fb_prompt_writer *writer, fb_text text, ptrdiff_t tool)
{
    fb_exact_json schema;

    if (writer->status != FB_OK)
        return;
    writer->status = fb_exact_json_parse(text, &schema, writer->err);

    fb_text type = fb_text_of_json(json_object_get(schema.value, "type"));
    bool of_object =
        json_is_object(schema.value) && (!type.length || fb_text_equal(type, fb_text_of("object")));

    if (writer->status == FB_OK && tool >= 0 && !of_object)
        writer->status = fb_fail(writer->err, FB_INVALID, "expected a JSON Schema of type object");
    if (writer->status == FB_OK)
        fb_python_json_value(&writer->stretch, schema.value, schema.numerals);
    else if (tool >= 0)
        fb_error_prefix(writer->err, "tools[%td].parameters", tool);
    else
        fb_error_prefix(writer->err, "the response's schema");
    fb_exact_json_free(&schema);
}

/* One line for each tool, or for the one called `only` if that is not NULL. */
static void write_tools(fb_prompt_writer *writer, const fb_tool *tools, size_t count,
                        const fb_text *only)
{
    fb_buffer *out = &writer->stretch;

    for (size_t i = 0; i < count; i++) {
        if (only && !fb_text_equal(tools[i].name, *only))
            continue;
        fb_buffer_puts(out, i && !only ? "\n{\"name\": " : "{\"name\": ");
        fb_python_json_string(out, tools[i].name);
        fb_buffer_puts(out, ", \"description\": ");
        fb_python_json_string(out, tools[i].description);
        fb_buffer_puts(out, ", \"parameters\": ");
        if (tools[i].parameters.length)
            write_schema(writer, tools[i].parameters, (ptrdiff_t)i);
        else
            fb_buffer_puts(out, "{}");
        fb_buffer_puts(out, "}");
    }
}

static void write_deferred_tools(fb_prompt_writer *writer, const fb_message *message)
{
    if (message->tool_count)
        fb_write_markup(writer, "\n\n### Updated Tool Schemas\n\n");
    write_tools(writer, message->tools, message->tool_count, NULL);
}

/* The leading system turn: the effort, the first message if it is the system's, tools, schema. */
static void write_preamble(fb_prompt_writer *writer, const fb_conversation *conversation,
                           const fb_message *system, bool thinking, bool tools)
{
    fb_write_markup(writer, SYSTEM);
    if (thinking)
        fb_buffer_printf(&writer->stretch,
                         "Reasoning Effort: %d (range 1-100, the higher the value, the more "
                         "thorough the reasoning)\n\n",
                         conversation->effort ? conversation->effort : DEFAULT_EFFORT);
    if (system)
        fb_write_content(writer, system);
    if (tools) {
        fb_write_markup(writer, tools_head);
        write_tools(writer, conversation->tools, conversation->tool_count,
                    conversation->tool_choice == FB_TOOLS_NAMED ? &conversation->tool_name : NULL);
        fb_write_markup(writer, tools_tail);
    }
    if (conversation->response_schema.length) {
        fb_write_markup(writer, schema_head);
        write_schema(writer, conversation->response_schema, -1);
    }
    if (system)
        write_deferred_tools(writer, system);
}

static void open_parameter(fb_prompt_writer *writer, const char *name, bool string)
{
    fb_write_markup(writer, "<｜DSML｜ parameter name=\"");
    fb_write_text(writer, fb_text_of(name));
    fb_write_markup(writer, string ? "\" string=\"true\">" : "\" string=\"false\">");
}

static void write_call(fb_prompt_writer *writer, const fb_tool_call *call)
{
    static const char close_parameter[] = "</｜DSML｜ parameter>\n";
    fb_exact_json arguments;
    const char *name;
    json_t *value;

    /* A call that was cut off comes back as text that is no object, and is shown as it is. */
    (void)fb_exact_json_parse(call->arguments, &arguments, NULL);
    fb_write_markup(writer, "<｜DSML｜ invoke name=\"");
    fb_write_text(writer, call->name);
    fb_write_markup(writer, "\">\n");
    json_object_foreach (arguments.value, name, value) {
        open_parameter(writer, name, json_is_string(value));
        if (json_is_string(value))
            fb_write_text(writer, fb_text_of_json(value));
        else
            fb_python_json_value(&writer->stretch, value,
                                 json_object_get(arguments.numerals, name));
        fb_write_markup(writer, close_parameter);
    }
    if (!json_is_object(arguments.value)) {
        open_parameter(writer, "arguments", true);
        fb_write_text(writer, call->arguments);
        fb_write_markup(writer, close_parameter);
    } else if (json_object_size(arguments.value) == 0) {
        fb_write_markup(writer, "\n");
    }
    fb_write_markup(writer, "</｜DSML｜ invoke>\n");
    fb_exact_json_free(&arguments);
}

static void write_assistant(fb_prompt_writer *writer, const fb_message *message, bool reasoning)
{
    fb_write_markup(writer, ASSISTANT);
    if (reasoning) {
        fb_write_markup(writer, FB_THINK);
        fb_write_marked(writer, message->reasoning, grounding);
    }
    fb_write_markup(writer, FB_END_THINK);
    fb_write_marked(writer, message->content, grounding);
    if (message->call_count) {
        fb_write_markup(writer, OPEN_CALLS);
        for (size_t i = 0; i < message->call_count; i++)
            write_call(writer, &message->calls[i]);
        fb_write_markup(writer, "</｜DSML｜ calls>");
    }
}

static void write_message(fb_prompt_writer *writer, const fb_message *message, fb_role previous,
                          bool reasoning)
{
    bool result = message->role == FB_ROLE_TOOL;

    switch (message->role) {
    case FB_ROLE_SYSTEM:
        fb_write_markup(writer, SYSTEM);
        fb_write_content(writer, message);
        write_deferred_tools(writer, message);
        break;
    case FB_ROLE_REMINDER:
        if (previous != FB_ROLE_REMINDER) {
            fb_write_markup(writer, REMINDER);
            fb_write_text(writer, message->content);
        }
        break;
    case FB_ROLE_USER:
    case FB_ROLE_TOOL:
        fb_write_markup(writer,
                        previous == FB_ROLE_USER || previous == FB_ROLE_TOOL ? "\n\n" : USER);
        fb_write_markup(writer, result ? "<tool_result>" : "");
        fb_write_content(writer, message);
        fb_write_markup(writer, result ? "</tool_result>" : "");
        break;
    case FB_ROLE_ASSISTANT:
        write_assistant(writer, message, reasoning);
        fb_write_markup(writer, EOS);
        break;
    }
}

/* Opens the turn that the model completes. `begun` is what it has said so far. */
static fb_answer_format open_answer(fb_prompt_writer *writer, const fb_message *begun,
                                    bool thinking, bool forced)
{
    fb_answer_format answer = {.reasoning = true, .keep_special = true};

    if (thinking && begun->content.length == 0) {
        fb_write_markup(writer, ASSISTANT FB_THINK);
        fb_write_marked(writer, begun->reasoning, grounding);
        answer.start = FB_PHASE_REASONING;
        answer.trim_newlines = begun->reasoning.length == 0;
        return answer;
    }
    write_assistant(writer, begun, thinking);
    fb_write_markup(writer, forced ? OPEN_CALLS : "");
    answer.start = forced ? FB_PHASE_CALLS : FB_PHASE_CONTENT;
    answer.trim_newlines = begun->content.length == 0;
    return answer;
}

static bool is_empty_system(const fb_message *message)
{
    return message->role == FB_ROLE_SYSTEM && !message->content.length && !message->tool_count &&
           !message->image_count;
}

static fb_answer_format render(fb_prompt_writer *writer, const fb_conversation *conversation,
                               const size_t *order)
{
    const fb_message *messages = conversation->messages, *system = NULL, nothing = {0};
    size_t at = 0, count = conversation->message_count - conversation->continue_last;
    bool thinking = conversation->thinking != FB_THINKING_OFF;
    bool tools = fb_conversation_offers_tools(conversation);
    fb_role previous = FB_ROLE_SYSTEM;

    while (at < count && is_empty_system(&messages[at]))
        at++;
    if (at < count && messages[at].role == FB_ROLE_SYSTEM)
        system = &messages[at++];
    fb_write_markup(writer, BOS);
    if (system || thinking || tools || conversation->response_schema.length)
        write_preamble(writer, conversation, system, thinking, tools);
    for (; at < count; at++) {
        const fb_message *message = &messages[order[at]];

        if (is_empty_system(message))
            continue;
        write_message(writer, message, previous, thinking && tools);
        previous = message->role;
    }

    fb_answer_format answer =
        open_answer(writer, conversation->continue_last ? &messages[count] : &nothing, thinking,
                    fb_conversation_forces_call(conversation));

    answer.tools = tools;
    return answer;
}

const fb_chat_format fb_format_deepseek_v41 = {
    .name = "DeepSeek-V4.1",
    .render = render,
    .has_tools = true,
    .markers = {EOS, BOS, SYSTEM, USER, ASSISTANT, REMINDER, FB_THINK, FB_END_THINK, FB_DSML},
};
