/* The chat formats that checkpoints describe in Jinja: ChatML, Qwen3 and Llama 3.
 *
 * Templates are not run. Each known one is written out here in C and recognised by its hash, so a
 * variation is refused instead of being rendered nearly right. */
#include <string.h>

#include "base/error.h"
#include "base/hash.h"
#include "base/numbers.h"
#include "text/chat_private.h"
#include "text/unicode.h"

#define IM_START "<|im_start|>"
#define IM_END "<|im_end|>"

static const char *const role_names[] = {
    [FB_ROLE_USER] = "user",
    [FB_ROLE_SYSTEM] = "system",
    [FB_ROLE_ASSISTANT] = "assistant",
};

static bool is_continued(const fb_conversation *conversation, size_t index)
{
    return conversation->continue_last && index + 1 == conversation->message_count;
}

static bool is_newline(int32_t code)
{
    return code == '\n';
}

static fb_text without_leading_newlines(fb_text text)
{
    while (fb_text_starts_with(text, "\n"))
        text = fb_text_slice(text, 1, text.length);
    return text;
}

/* Where `part` first occurs, or the text's length. */
static size_t find(fb_text text, const char *part)
{
    const char *found = text.length ? memmem(text.data, text.length, part, strlen(part)) : NULL;

    return found ? (size_t)(found - text.data) : text.length;
}

static fb_text after_last(fb_text text, const char *part)
{
    for (size_t at; (at = find(text, part)) < text.length;)
        text = fb_text_slice(text, at + strlen(part), text.length);
    return text;
}

static void open_chatml_turn(fb_prompt_writer *writer, fb_role role)
{
    fb_write_markup(writer, IM_START);
    fb_write_markup(writer, role_names[role]);
    fb_write_markup(writer, "\n");
}

static void close_chatml_turn(fb_prompt_writer *writer, const fb_conversation *conversation,
                              size_t index)
{
    if (is_continued(conversation, index))
        return;
    fb_write_markup(writer, IM_END "\n");
    if (index + 1 == conversation->message_count)
        open_chatml_turn(writer, FB_ROLE_ASSISTANT);
}

static fb_answer_format render_chatml(fb_prompt_writer *writer, const fb_conversation *conversation,
                                      const size_t *order)
{
    fb_text system = fb_text_in(&writer->chat->default_system);

    if (system.length && conversation->messages[0].role != FB_ROLE_SYSTEM) {
        open_chatml_turn(writer, FB_ROLE_SYSTEM);
        fb_write_text(writer, system);
        fb_write_markup(writer, IM_END "\n");
    }
    for (size_t i = 0; i < conversation->message_count; i++) {
        const fb_message *message = &conversation->messages[order[i]];

        open_chatml_turn(writer, message->role);
        fb_write_text(writer, message->content);
        close_chatml_turn(writer, conversation, i);
    }
    return (fb_answer_format){0};
}

/* Reasoning is shown only after the last question, and may arrive inside the content. */
static void write_qwen3_answer(fb_prompt_writer *writer, const fb_message *message, bool recent,
                               bool last)
{
    fb_text reasoning = message->reasoning, content = message->content;
    size_t end = find(content, FB_END_THINK);

    if (reasoning.length == 0 && end < content.length) {
        reasoning = fb_utf8_trim(after_last(fb_text_slice(content, 0, end), FB_THINK), is_newline);
        content = without_leading_newlines(after_last(content, FB_END_THINK));
    }
    if (recent && (last || reasoning.length)) {
        fb_write_markup(writer, FB_THINK "\n");
        fb_write_text(writer, fb_utf8_trim(reasoning, is_newline));
        fb_write_markup(writer, "\n" FB_END_THINK "\n\n");
        content = without_leading_newlines(content);
    }
    fb_write_text(writer, content);
}

static bool is_question(const fb_message *message)
{
    return message->role == FB_ROLE_USER &&
           !(fb_text_starts_with(message->content, "<tool_response>") &&
             fb_text_ends_with(message->content, "</tool_response>"));
}

/* The three generations of Qwen3's template differ only in what follows this. */
static fb_answer_format render_qwen3_turns(fb_prompt_writer *writer,
                                           const fb_conversation *conversation, const size_t *order)
{
    size_t count = conversation->message_count, question = count;

    for (size_t i = 0; i < count; i++)
        if (is_question(&conversation->messages[order[i]]))
            question = i;
    for (size_t i = 0; i < count; i++) {
        const fb_message *message = &conversation->messages[order[i]];

        open_chatml_turn(writer, message->role);
        if (message->role == FB_ROLE_ASSISTANT)
            write_qwen3_answer(writer, message, i > question, i + 1 == count);
        else
            fb_write_text(writer, message->content);
        close_chatml_turn(writer, conversation, i);
    }
    return (fb_answer_format){0};
}

static fb_answer_format thinking_from(fb_phase start)
{
    return (fb_answer_format){.start = start, .trim_newlines = true, .reasoning = true};
}

static fb_answer_format render_qwen3(fb_prompt_writer *writer, const fb_conversation *conversation,
                                     const size_t *order)
{
    fb_answer_format plain = render_qwen3_turns(writer, conversation, order);

    if (conversation->continue_last)
        return plain;
    if (conversation->thinking != FB_THINKING_OFF)
        return thinking_from(FB_PHASE_OPENING);
    fb_write_markup(writer, FB_THINK "\n\n" FB_END_THINK "\n\n");
    return plain;
}

static fb_answer_format render_qwen3_thinking(fb_prompt_writer *writer,
                                              const fb_conversation *conversation,
                                              const size_t *order)
{
    fb_answer_format plain = render_qwen3_turns(writer, conversation, order);

    if (conversation->continue_last)
        return plain;
    fb_write_markup(writer, FB_THINK "\n");
    return thinking_from(FB_PHASE_REASONING);
}

/* What Jinja's trim removes. */
static bool is_python_space(int32_t code)
{
    return fb_char_is_space(code) || (code >= 0x1C && code <= 0x1F);
}

static void open_llama_turn(fb_prompt_writer *writer, fb_role role)
{
    fb_write_markup(writer, "<|start_header_id|>");
    fb_write_markup(writer, role_names[role]);
    fb_write_markup(writer, "<|end_header_id|>\n\n");
}

/* `dated`, if not NULL, leads the system turn, which is then always there. */
static void write_llama(fb_prompt_writer *writer, const fb_conversation *conversation,
                        const size_t *order, const char *dated)
{
    fb_write_markup(writer, "<|begin_of_text|>");
    if (dated) {
        open_llama_turn(writer, FB_ROLE_SYSTEM);
        fb_write_markup(writer, dated);
        if (conversation->messages[0].role != FB_ROLE_SYSTEM)
            fb_write_markup(writer, "<|eot_id|>");
    }
    for (size_t i = 0; i < conversation->message_count; i++) {
        const fb_message *message = &conversation->messages[order[i]];

        if (!dated || i > 0 || message->role != FB_ROLE_SYSTEM)
            open_llama_turn(writer, message->role);
        fb_write_text(writer, fb_utf8_trim(message->content, is_python_space));
        if (is_continued(conversation, i))
            return;
        fb_write_markup(writer, "<|eot_id|>");
    }
    open_llama_turn(writer, FB_ROLE_ASSISTANT);
}

static fb_answer_format render_llama3(fb_prompt_writer *writer, const fb_conversation *conversation,
                                      const size_t *order)
{
    write_llama(writer, conversation, order, NULL);
    return (fb_answer_format){0};
}

/* Llama 3.2's template would read the clock if it could. A request must give the same answer on
 * any day, so it gets the date that the template falls back on. */
static fb_answer_format render_llama31(fb_prompt_writer *writer,
                                       const fb_conversation *conversation, const size_t *order)
{
    write_llama(writer, conversation, order,
                "Cutting Knowledge Date: December 2023\nToday Date: 26 Jul 2024\n\n");
    return (fb_answer_format){0};
}

#define QWEN3_MARKERS IM_END, IM_START, FB_THINK, FB_END_THINK
#define LLAMA_MARKERS "<|eot_id|>", "<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>"

static const fb_chat_format chatml = {"ChatML", render_chatml, false, {IM_END, IM_START}};
static const fb_chat_format qwen3 = {"Qwen3", render_qwen3, false, {QWEN3_MARKERS}};
static const fb_chat_format qwen3_instruct = {"Qwen3", render_qwen3_turns, false, {QWEN3_MARKERS}};
static const fb_chat_format qwen3_thinking = {
    "Qwen3", render_qwen3_thinking, false, {QWEN3_MARKERS}};
static const fb_chat_format llama3 = {"Llama 3", render_llama3, false, {LLAMA_MARKERS}};
static const fb_chat_format llama31 = {"Llama 3.1", render_llama31, false, {LLAMA_MARKERS}};

/* The start of each template's SHA-256, as `fingerprint` takes it. */
static const struct {
    const char *hash;
    const fb_chat_format *format;
} known[] = {
    {"bf0c34b1af07f37d", &chatml},         /* SmolLM2, Qwen1.5, Qwen2 */
    {"6c14865bcd87b706", &chatml},         /* Qwen2.5 */
    {"44d3809469b403d3", &chatml},         /* Qwen2.5, as first released */
    {"64f85b198065d0fb", &chatml},         /* Qwen3 Instruct 2507 */
    {"40c21f34cf67d8c7", &qwen3_instruct}, /* Qwen3 Instruct 2507, as first released */
    {"a55ee1b1660128b7", &qwen3},          /* Qwen3 */
    {"87a2728cb8dc9fe4", &qwen3},          /* Qwen3, as first released */
    {"3802169b2a02b81e", &qwen3_thinking}, /* Qwen3 Thinking 2507 */
    {"ba03a121d097859c", &llama3},         /* Llama 3 */
    {"b48c47f644389271", &llama3},         /* Llama 3.1, as first released */
    {"93c0e9aa3629bbd7", &llama31},        /* Llama 3.1 and 3.3 */
    {"d82792f95932f1c9", &llama31},        /* Llama 3.2 */
};

/* A ChatML template's default system message, which fine-tunes often change. It must be free of
 * quotes and escapes, so that it reads the same inside a Jinja string as outside. */
static fb_text find_default_system(fb_text jinja)
{
    static const char *const openings[] = {IM_START "system\n", IM_START "system\\n"};

    for (size_t i = 0; i < FB_COUNT(openings); i++) {
        for (const char *at = jinja.data; (at = strstr(at, openings[i]));) {
            at += strlen(openings[i]);

            size_t length = strcspn(at, "'\\<");

            if (length && strncmp(at + length, IM_END, strlen(IM_END)) == 0)
                return (fb_text){at, length};
        }
    }
    return (fb_text){0};
}

/* Hashes the template less its default system message, there and where it is a whole string. */
static fb_digest_hex fingerprint(fb_text jinja, fb_text system)
{
    fb_sha256 hash;

    fb_sha256_start(&hash);
    for (const char *at = jinja.data, *end = at + jinja.length; at < end; at++) {
        bool quoted = system.length && at > jinja.data && at[-1] == '\'' &&
                      strncmp(at, system.data, system.length) == 0 && at[system.length] == '\'';

        if (at == system.data || quoted)
            at += system.length;
        fb_sha256_add(&hash, at, 1);
    }

    fb_digest digest = fb_sha256_finish(&hash);

    return fb_digest_to_hex(&digest);
}

fb_status fb_template_recognise(fb_text jinja, const fb_chat_format **out,
                                fb_buffer *default_system, fb_error *err)
{
    fb_buffer plain = {0};

    /* Jinja reads CRLF as LF, and editors add a last newline. */
    *out = NULL;
    FB_TRY(fb_utf8_check(jinja, err));
    jinja = fb_utf8_trim(jinja, fb_char_is_space);
    for (size_t i = 0; i < jinja.length; i++)
        fb_buffer_add(&plain, jinja.data + i, jinja.data[i] != '\r');
    if (plain.length) {
        fb_text system = find_default_system(fb_text_in(&plain));
        fb_digest_hex hash = fingerprint(fb_text_in(&plain), system);

        for (size_t i = 0; i < FB_COUNT(known); i++)
            if (fb_text_starts_with(fb_text_of(hash.text), known[i].hash))
                *out = known[i].format;
        fb_buffer_add(default_system, system.data, system.length);
    }

    bool failed = plain.failed || default_system->failed;

    fb_buffer_free(&plain);
    return failed ? fb_fail(err, FB_NO_MEMORY, "no memory for the chat template") : FB_OK;
}
