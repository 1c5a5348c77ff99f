/* Reads a request to Anthropic's Messages API. */
#include "protocol/exchange.h"

/* The request's tools that wait for a tool_reference, by name. */
typedef struct {
    fb_field tools;
    fb_string_table indices;
    bool *loaded;
} deferred_tools;

static fb_tool read_tool(fb_field field)
{
    fb_field type = fb_member(field, "type");

    if (type.value && !fb_field_is(type, "custom"))
        fb_field_expected(type, "custom; tools that the server runs or defines are not supported");
    return fb_read_tool(field, "input_schema");
}

static void read_tools(fb_draft *draft, deferred_tools *deferred)
{
    size_t count = fb_field_count(deferred->tools);

    deferred->loaded = fb_reader_alloc(&draft->reader, count, sizeof *deferred->loaded);
    for (size_t i = 0; i < fb_field_count(deferred->tools); i++) {
        fb_field field = fb_item(deferred->tools, i);
        fb_tool tool = read_tool(field);

        if (!fb_field_bool(fb_member(field, "defer_loading"), false))
            fb_draft_add_tool(draft, tool);
        else if (fb_string_table_add(&deferred->indices, tool.name, (int32_t)i) < 0)
            fb_reader_no_memory(&draft->reader);
    }
    fb_draft_end_tools(draft);
}

static void read_tool_choice(fb_draft *draft, fb_field choice)
{
    static const char *const types[] = {[FB_TOOLS_AUTO] = "auto",
                                        [FB_TOOLS_NONE] = "none",
                                        [FB_TOOLS_REQUIRED] = "any",
                                        [FB_TOOLS_NAMED] = "tool",
                                        NULL};
    fb_conversation *conversation = &draft->conversation;

    conversation->tool_choice =
        (fb_tool_choice)fb_field_word(fb_member(choice, "type"), types, FB_TOOLS_AUTO);
    if (conversation->tool_choice == FB_TOOLS_NAMED)
        conversation->tool_name = fb_field_text(fb_required(fb_member(choice, "name")));
    draft->request.constraint.single_call =
        fb_field_bool(fb_member(choice, "disable_parallel_tool_use"), false);
}

static bool has_type(fb_field block, const char *type)
{
    return json_is_object(block.value) && fb_field_is(fb_member(block, "type"), type);
}

/* A block of a user's message or of a tool's result. */
static void read_block(fb_draft *draft, fb_field block, deferred_tools *deferred)
{
    static const char *const sources[] = {"text", "content", NULL};

    if (has_type(block, "tool_reference")) {
        fb_text name = fb_field_text(fb_required(fb_member(block, "tool_name")));
        int32_t index = fb_string_table_get(&deferred->indices, name);

        fb_draft_add_text(draft, name);
        if (index >= 0 && !deferred->loaded[index]) {
            deferred->loaded[index] = true;
            fb_draft_add_tool(draft, read_tool(fb_item(deferred->tools, (size_t)index)));
        }
    } else if (has_type(block, "document")) {
        fb_field source = fb_required(fb_member(block, "source"));
        bool plain = fb_field_word(fb_member(source, "type"), sources, 0) == 0;

        fb_read_content(draft, fb_member(source, plain ? "data" : "content"));
    } else {
        fb_read_part(draft, block);
    }
}

static void read_result(fb_draft *draft, fb_field block, deferred_tools *deferred)
{
    fb_field content = fb_member(block, "content");

    fb_draft_open_result(draft, fb_member(block, "tool_use_id"));
    if (!json_is_array(content.value))
        fb_read_content(draft, content);
    else
        for (size_t i = 0; i < fb_field_count(content); i++)
            read_block(draft, fb_item(content, i), deferred);
}

/* Results must follow their calls, so they go before whatever else the user says. */
static void read_user_blocks(fb_draft *draft, fb_field blocks, deferred_tools *deferred)
{
    bool opened = false;

    for (size_t i = 0; i < fb_field_count(blocks); i++)
        if (has_type(fb_item(blocks, i), "tool_result"))
            read_result(draft, fb_item(blocks, i), deferred);
    for (size_t i = 0; i < fb_field_count(blocks); i++) {
        if (has_type(fb_item(blocks, i), "tool_result"))
            continue;
        if (!opened)
            fb_draft_open_turn(draft, FB_ROLE_USER);
        opened = true;
        read_block(draft, fb_item(blocks, i), deferred);
    }
}

static void read_assistant_blocks(fb_draft *draft, fb_field blocks)
{
    const fb_turn *last = fb_draft_last_turn(draft);

    if (!last || !last->call_count) /* A client may send each call as a message of its own. */
        fb_draft_open_turn(draft, FB_ROLE_ASSISTANT);
    for (size_t i = 0; i < fb_field_count(blocks); i++) {
        fb_field block = fb_item(blocks, i);

        if (has_type(block, "thinking")) {
            fb_draft_add_reasoning(draft, fb_field_text(fb_member(block, "thinking")));
        } else if (has_type(block, "tool_use")) {
            fb_tool_call call = {.id = fb_field_text(fb_required(fb_member(block, "id")))};

            call.name = fb_field_text(fb_required(fb_member(block, "name")));
            call.arguments = fb_read_arguments(fb_member(block, "input"));
            fb_draft_add_call(draft, call);
        } else if (!has_type(block, "redacted_thinking")) {
            fb_read_part(draft, block);
        }
    }
}

static void read_message(fb_draft *draft, fb_field message, deferred_tools *deferred)
{
    static const char *const roles[] = {[FB_ROLE_USER] = "user",
                                        [FB_ROLE_SYSTEM] = "system",
                                        [FB_ROLE_ASSISTANT] = "assistant",
                                        NULL};
    fb_role role = (fb_role)fb_field_word(fb_required(fb_member(message, "role")), roles, 0);
    fb_field content = fb_required(fb_member(message, "content"));

    if (role != FB_ROLE_USER)
        fb_draft_show_tools(draft);
    if (role == FB_ROLE_SYSTEM || !json_is_array(content.value))
        fb_read_message(draft, role, content);
    else if (role == FB_ROLE_USER)
        read_user_blocks(draft, content, deferred);
    else
        read_assistant_blocks(draft, content);
}

void fb_read_messages_prompt(fb_draft *draft, fb_field body)
{
    static const char *const unsupported[] = {"mcp_servers", "container", NULL};
    fb_field messages = fb_required(fb_member(body, "messages"));
    fb_field config = fb_member(body, "output_config"), system = fb_member(body, "system");
    deferred_tools deferred = {.tools = fb_member(body, "tools")};

    fb_refuse_members(body, unsupported);
    fb_read_thinking(draft, body, fb_member(config, "effort"));
    fb_read_format(draft, fb_either(fb_member(config, "format"), fb_member(body, "output_format")));
    read_tools(draft, &deferred);
    read_tool_choice(draft, fb_member(body, "tool_choice"));

    if (fb_field_count(messages) == 0)
        fb_field_expected(messages, "at least one message");
    if (system.value)
        fb_read_message(draft, FB_ROLE_SYSTEM, system);
    for (size_t i = 0; i < fb_field_count(messages); i++)
        read_message(draft, fb_item(messages, i), &deferred);
    fb_draft_show_tools(draft);
    fb_string_table_free(&deferred.indices);

    const fb_turn *last = fb_draft_last_turn(draft);

    draft->conversation.continue_last = last && last->role == FB_ROLE_ASSISTANT;
    fb_draft_render(draft);
}
