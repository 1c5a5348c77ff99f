/* What the chat formats share: their description, and the writer that makes a prompt's ids. */
#pragma once

#include "text/chat.h"

/* Text gathers in `stretch` until a marker, and is then encoded whole and without added tokens.
 * The first failure is kept, and turns the later writes off. */
typedef struct {
    const fb_chat *chat;
    fb_tokens *out;
    fb_image *images; /* Where the next image is listed. */
    fb_buffer stretch;
    fb_status status;
    fb_error *err;
} fb_prompt_writer;

/* Writes text that came from outside. Nothing in it becomes a marker. */
void fb_write_text(fb_prompt_writer *writer, fb_text text);

/* The same for a message's content, with its images. */
void fb_write_content(fb_prompt_writer *writer, const fb_message *message);

/* Writes the format's own words, in which its markers' spellings stand for those tokens. */
void fb_write_markup(fb_prompt_writer *writer, const char *markup);

/* Writes text in which these spellings stand for tokens, where the tokenizer has them. */
void fb_write_marked(fb_prompt_writer *writer, fb_text text, const char *const *markers);

fb_status fb_write_finish(fb_prompt_writer *writer); /* Also releases the writer. */

/* `order` lists the messages' indices with each turn's results in the order of its calls. */
typedef fb_answer_format fb_chat_renderer(fb_prompt_writer *writer,
                                          const fb_conversation *conversation, const size_t *order);

typedef struct {
    const char *name;
    fb_chat_renderer *render;
    bool has_tools;          /* And reminders, and images. */
    const char *markers[10]; /* Ends in NULL. The first one ends a turn. */
} fb_chat_format;

struct fb_chat {
    const fb_tokenizer *tokenizer;
    const fb_chat_format *format;
    fb_buffer default_system; /* The template's, if it has one. */
};

extern const fb_chat_format fb_format_deepseek_v41;

/* Sets *out to the format that this Jinja template writes, or NULL, and fills default_system. */
fb_status fb_template_recognise(fb_text jinja, const fb_chat_format **out,
                                fb_buffer *default_system, fb_error *err);

/* Checks what the formats rely on, and fills order[message_count]. */
fb_status fb_conversation_check(const fb_conversation *conversation, const fb_chat_format *format,
                                size_t *order, fb_error *err);

/* Whether the prompt tells the model about tools. */
bool fb_conversation_offers_tools(const fb_conversation *conversation);
bool fb_conversation_forces_call(const fb_conversation *conversation);
