/* What makes a conversation well formed, whatever API it came from. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/numbers.h"
#include "text/chat_private.h"
#include "text/table.h"

#define TOOL_NAME_LIMIT 128

/* For "%.*s": the start of a name or an id, cut between characters. */
#define QUOTED(text)                                                                               \
    (int)fb_utf8_valid_length(fb_text_slice(text, 0, FB_MIN((text).length, TOOL_NAME_LIMIT))),     \
        (text).length ? (text).data : ""

fb_status fb_conversation_set_effort(fb_conversation *conversation, const char *effort,
                                     fb_error *err)
{
    static const struct {
        const char *name;
        int level;
    } names[] = {{"none", 0},  {"minimal", 50}, {"low", 50},  {"medium", 75},
                 {"high", 75}, {"xhigh", 75},   {"max", 100}, {"ultra", 100}};
    char *end;
    long level = strtol(effort, &end, 10);
    bool known = *end == '\0' && level >= 1 && level <= 100;

    for (size_t i = 0; i < FB_COUNT(names) && !known; i++) {
        known = strcmp(effort, names[i].name) == 0;
        level = names[i].level;
    }
    if (!known)
        return fb_fail(err, FB_INVALID,
                       "the reasoning effort is \"%.*s\"; expected none, minimal, low, medium, "
                       "high, xhigh, max, ultra or a number from 1 to 100",
                       QUOTED(fb_text_of(effort)));
    conversation->effort = (int)level;
    conversation->thinking = level ? FB_THINKING_ON : FB_THINKING_OFF;
    return FB_OK;
}

bool fb_conversation_offers_tools(const fb_conversation *conversation)
{
    bool any = conversation->tool_count > 0;

    for (size_t i = 0; i < conversation->message_count && !any; i++)
        any = conversation->messages[i].tool_count > 0;
    return any && conversation->tool_choice != FB_TOOLS_NONE;
}

bool fb_conversation_forces_call(const fb_conversation *conversation)
{
    return conversation->tool_choice == FB_TOOLS_REQUIRED ||
           conversation->tool_choice == FB_TOOLS_NAMED;
}

/* Colons and dots are for names in a namespace. */
static bool is_tool_name(fb_text name)
{
    static const char allowed[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.:";

    for (size_t i = 0; i < name.length; i++)
        if (!memchr(allowed, name.data[i], sizeof allowed - 1))
            return false;
    return name.length > 0 && name.length <= TOOL_NAME_LIMIT;
}

/* Gives the key its index, which must be the first for that key. */
static fb_status add_unique(fb_string_table *seen, fb_text key, const char *list, size_t index,
                            fb_error *err)
{
    int32_t first = fb_string_table_add(seen, key, (int32_t)index);

    if (first < 0)
        return fb_fail(err, FB_NO_MEMORY, "no memory to check %s", list);
    if ((size_t)first != index)
        return fb_fail(err, FB_INVALID, "%s[%zu] repeats \"%.*s\" from %s[%d]", list, index,
                       QUOTED(key), list, first);
    return FB_OK;
}

static fb_status check_tools(const fb_tool *tools, size_t count, fb_string_table *names,
                             fb_error *err)
{
    fb_string_table_free(names);
    for (size_t i = 0; i < count; i++) {
        if (!is_tool_name(tools[i].name))
            return fb_fail(err, FB_INVALID,
                           "tools[%zu] is named \"%.*s\"; expected 1 to %d letters, digits or _-.:",
                           i, QUOTED(tools[i].name), TOOL_NAME_LIMIT);
        FB_TRY(add_unique(names, tools[i].name, "tools", i, err));
    }
    return FB_OK;
}

/* The message at `index` has calls. Their results must come next, and are put in call order. */
static fb_status pair_results(const fb_conversation *conversation, size_t index, size_t *order,
                              fb_string_table *ids, fb_error *err)
{
    const fb_message *caller = &conversation->messages[index];
    size_t first = index + 1, end = first;

    fb_string_table_free(ids);
    for (size_t call = 0; call < caller->call_count; call++)
        FB_TRY(add_unique(ids, caller->calls[call].id, "tool_calls", call, err));
    while (end < conversation->message_count && conversation->messages[end].role == FB_ROLE_TOOL)
        order[end++] = 0;
    if (end - first != caller->call_count)
        return fb_fail(err, FB_INVALID,
                       "its %zu tool calls are followed by %zu results; each call needs one",
                       caller->call_count, end - first);
    for (size_t result = first; result < end; result++) {
        fb_text id = conversation->messages[result].call_id;
        int32_t call = fb_string_table_get(ids, id);

        if (call < 0 || order[first + (size_t)call])
            return fb_fail(err, FB_INVALID, "it has no unanswered tool call with the id \"%.*s\"",
                           QUOTED(id));
        order[first + (size_t)call] = result;
    }
    return FB_OK;
}

static fb_status check_images(const fb_message *message, const fb_chat_format *format,
                              fb_error *err)
{
    if (message->image_count && !format->has_tools)
        return fb_fail(err, FB_INVALID, "images are not supported with the %s chat format",
                       format->name);
    if (message->image_count &&
        (message->role == FB_ROLE_ASSISTANT || message->role == FB_ROLE_REMINDER))
        return fb_fail(err, FB_INVALID, "only user, system and tool messages can have images");
    for (size_t i = 0, least = 0; i < message->image_count; least = message->images[i++].at)
        if (message->images[i].at < least || message->images[i].at > message->content.length)
            return fb_fail(err, FB_INVALID, "images[%zu].at: found %zu, expected %zu to %zu", i,
                           message->images[i].at, least, message->content.length);
    return FB_OK;
}

static fb_status check_message(const fb_conversation *conversation, const fb_chat_format *format,
                               size_t index, size_t *order, fb_string_table *scratch, fb_error *err)
{
    const fb_message *message = &conversation->messages[index];

    if ((unsigned)message->role > FB_ROLE_REMINDER)
        return fb_fail(err, FB_INVALID, "role: found %d, expected an fb_role", message->role);
    FB_TRY(fb_utf8_check(message->content, err));
    FB_TRY(fb_utf8_check(message->reasoning, err));
    FB_TRY(check_images(message, format, err));
    if (!format->has_tools && (message->call_count || message->tool_count ||
                               message->role == FB_ROLE_TOOL || message->role == FB_ROLE_REMINDER))
        return fb_fail(err, FB_INVALID,
                       "tool calls, tool results and reminders are not supported with the %s chat "
                       "format",
                       format->name);
    if (message->role == FB_ROLE_TOOL) {
        if (index == 0 || (message[-1].role != FB_ROLE_TOOL && !message[-1].call_count))
            return fb_fail(err, FB_INVALID, "a tool result must follow a message with tool calls");
    } else {
        order[index] = index;
    }
    if (message->call_count && message->role != FB_ROLE_ASSISTANT)
        return fb_fail(err, FB_INVALID, "only the assistant can call tools");
    FB_TRY(check_tools(message->tools, message->tool_count, scratch, err));
    return message->call_count ? pair_results(conversation, index, order, scratch, err) : FB_OK;
}

static bool is_among(fb_text name, const fb_tool *tools, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (fb_text_equal(tools[i].name, name))
            return true;
    return false;
}

/* Deferred tools count too. */
static bool has_tool(const fb_conversation *conversation, fb_text name)
{
    const fb_message *messages = conversation->messages;
    bool found = is_among(name, conversation->tools, conversation->tool_count);

    for (size_t i = 0; i < conversation->message_count && !found; i++)
        found = is_among(name, messages[i].tools, messages[i].tool_count);
    return found;
}

static fb_status check(const fb_conversation *conversation, const fb_chat_format *format,
                       size_t *order, fb_string_table *scratch, fb_error *err)
{
    bool offered = fb_conversation_offers_tools(conversation);
    bool forced = fb_conversation_forces_call(conversation);
    size_t count = conversation->message_count;

    if (count == 0)
        return fb_fail(err, FB_INVALID, "messages is empty");
    if (conversation->effort < 0 || conversation->effort > 100)
        return fb_fail(err, FB_INVALID, "the reasoning effort is %d; expected 1 to 100",
                       conversation->effort);
    if (conversation->continue_last && conversation->messages[count - 1].role != FB_ROLE_ASSISTANT)
        return fb_fail(err, FB_INVALID, "only the assistant's message can be continued");
    if (offered && !format->has_tools)
        return fb_fail(err, FB_INVALID, "tools are not supported with the %s chat format",
                       format->name);
    if (forced && !offered)
        return fb_fail(err, FB_INVALID, "tool_choice asks for a call, but there are no tools");
    if (forced && conversation->continue_last)
        return fb_fail(err, FB_INVALID, "tool_choice cannot force a call in a continued message");

    FB_TRY(check_tools(conversation->tools, conversation->tool_count, scratch, err));
    for (size_t i = 0; i < count; i++) {
        fb_status status = check_message(conversation, format, i, order, scratch, err);

        if (status != FB_OK) {
            fb_error_prefix(err, "messages[%zu]", i);
            return status;
        }
    }
    if (conversation->tool_choice == FB_TOOLS_NAMED &&
        !has_tool(conversation, conversation->tool_name))
        return fb_fail(err, FB_INVALID,
                       "tool_choice names \"%.*s\", which is not in tools, or has not been loaded",
                       QUOTED(conversation->tool_name));
    return FB_OK;
}

fb_status fb_conversation_check(const fb_conversation *conversation, const fb_chat_format *format,
                                size_t *order, fb_error *err)
{
    fb_string_table scratch = {0};
    fb_status status = check(conversation, format, order, &scratch, err);

    fb_string_table_free(&scratch);
    return status;
}
