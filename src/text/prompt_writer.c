#include "base/error.h"
#include "text/chat_private.h"

static void end_stretch(fb_prompt_writer *writer)
{
    if (writer->status == FB_OK && writer->stretch.failed)
        writer->status = fb_fail(writer->err, FB_NO_MEMORY, "no memory for the prompt");
    if (writer->status == FB_OK)
        writer->status = fb_tokenizer_encode(writer->chat->tokenizer, fb_text_in(&writer->stretch),
                                             FB_ENCODE_PLAIN, writer->out, writer->err);
    fb_buffer_truncate(&writer->stretch, 0);
}

void fb_write_text(fb_prompt_writer *writer, fb_text text)
{
    fb_buffer_add(&writer->stretch, text.data, text.length);
}

static void write_image(fb_prompt_writer *writer, fb_image image)
{
    end_stretch(writer);
    if (writer->status != FB_OK)
        return;
    if (!writer->images) {
        writer->status = fb_fail(writer->err, FB_INVALID, "images need fb_render_with_images");
        return;
    }
    image.at = writer->out->count;
    *writer->images++ = image;
    for (int32_t i = 0; i < image.token_count && writer->status == FB_OK; i++)
        writer->status = fb_tokens_add(writer->out, image.token, writer->err);
}

void fb_write_content(fb_prompt_writer *writer, const fb_message *message)
{
    size_t written = 0;

    for (size_t i = 0; i < message->image_count; written = message->images[i++].at) {
        fb_write_text(writer, fb_text_slice(message->content, written, message->images[i].at));
        write_image(writer, message->images[i]);
    }
    fb_write_text(writer, fb_text_slice(message->content, written, message->content.length));
}

/* The marker that the text starts with, or -1. */
static int32_t marker_at(const fb_tokenizer *tokenizer, fb_text text, const char *const *markers)
{
    for (; *markers; markers++)
        if (**markers == *text.data && fb_text_starts_with(text, *markers))
            return fb_token_find(tokenizer, fb_text_of(*markers));
    return -1;
}

void fb_write_marked(fb_prompt_writer *writer, fb_text text, const char *const *markers)
{
    const fb_tokenizer *tokenizer = writer->chat->tokenizer;
    size_t written = 0;

    for (size_t at = 0; at < text.length;) {
        int32_t id = marker_at(tokenizer, fb_text_slice(text, at, text.length), markers);

        if (id < 0) {
            at++;
            continue;
        }
        fb_write_text(writer, fb_text_slice(text, written, at));
        end_stretch(writer);
        if (writer->status == FB_OK)
            writer->status = fb_tokens_add(writer->out, id, writer->err);
        written = at += fb_token_bytes(tokenizer, id).length;
    }
    fb_write_text(writer, fb_text_slice(text, written, text.length));
}

void fb_write_markup(fb_prompt_writer *writer, const char *markup)
{
    fb_write_marked(writer, fb_text_of(markup), writer->chat->format->markers);
}

fb_status fb_write_finish(fb_prompt_writer *writer)
{
    end_stretch(writer);
    fb_buffer_free(&writer->stretch);
    return writer->status;
}
