/* Conversations, and their prompts in each model's chat format.
 *
 * A conversation belongs to no API and borrows all it points to. It is rendered straight to token
 * ids: only the format itself inserts added tokens, so a message that spells one stays text. */
#pragma once

#include <jansson.h>

#include "text/parser.h"
#include "text/tokenizer.h"

typedef struct {
    fb_text name, description;
    const json_t *parameters; /* A JSON Schema. NULL stands for {}. */
} fb_tool;

typedef struct {
    fb_text id, name;
    fb_text arguments; /* As the client sent them: usually a JSON object, but any text will do. */
} fb_tool_call;

typedef enum {
    FB_ROLE_USER,
    FB_ROLE_SYSTEM,
    FB_ROLE_ASSISTANT,
    FB_ROLE_TOOL,     /* The result of one call. */
    FB_ROLE_REMINDER, /* DeepSeek's latest_reminder. */
} fb_role;

typedef struct {
    fb_role role;
    fb_text content;           /* The caller joins an API's content parts with "\n\n". */
    fb_text reasoning;         /* Assistant. */
    const fb_tool_call *calls; /* Assistant. */
    size_t call_count;
    fb_text call_id;      /* Tool. Results may come in any order, but must pair with the calls. */
    const fb_tool *tools; /* System: deferred tools that become available here. */
    size_t tool_count;
} fb_message;

typedef enum { FB_TOOLS_AUTO, FB_TOOLS_NONE, FB_TOOLS_REQUIRED, FB_TOOLS_NAMED } fb_tool_choice;

/* The default is on for the formats that can think. The others ignore it. */
typedef enum { FB_THINKING_DEFAULT, FB_THINKING_ON, FB_THINKING_OFF } fb_thinking;

/* Zeroed fields are the defaults. */
typedef struct {
    const fb_message *messages;
    size_t message_count;
    const fb_tool *tools;
    size_t tool_count;
    /* A forced call opens the calls block in the prompt when thinking is off. With thinking on,
     * the grammar has to force it after </think>. */
    fb_tool_choice tool_choice;
    fb_text tool_name; /* For FB_TOOLS_NAMED. */
    /* Shown to the model: a JSON Schema, {"type": "json_object"}, or NULL for nothing. */
    const json_t *response_schema;
    fb_thinking thinking;
    int effort;         /* 1 to 100, or 0 for the default. */
    bool continue_last; /* The answer continues the last message, which is the assistant's. */
} fb_conversation;

/* Sets thinking and effort from a name such as "low" or "none", or from a number such as "60".
 * Apply an API's explicit thinking switch afterwards: it overrides this. */
fb_status fb_conversation_set_effort(fb_conversation *conversation, const char *effort,
                                     fb_error *err);

typedef struct fb_chat fb_chat;

/* Recognises the chat format of the checkpoint in `dir`. An unknown one is FB_INVALID, and the
 * model can still take raw prompts. The tokenizer must outlive the result, which is read-only.
 * The caller owns *out, which is NULL on failure. */
fb_status fb_chat_open(const char *dir, const fb_tokenizer *tokenizer, fb_chat **out,
                       fb_error *err);
void fb_chat_close(fb_chat *chat); /* Accepts NULL. */

const char *fb_chat_name(const fb_chat *chat);  /* Such as "DeepSeek-V4.1". */
int32_t fb_chat_end_token(const fb_chat *chat); /* Ends the assistant's turn. */

/* Checks the conversation, appends its prompt to *prompt, and says how to parse the answer.
 * `answer` may be NULL. On failure *prompt keeps its count. */
fb_status fb_chat_render(const fb_chat *chat, const fb_conversation *conversation,
                         fb_tokens *prompt, fb_answer_format *answer, fb_error *err);
