#include "api.h"

#include <openssl/evp.h>
#include <stdlib.h>

#include "base/numbers.h"
#include "protocol/choices.h"
#include "protocol/emit.h"

/* Widens each of the prompt's image tokens to as many as its image takes. */
static void place_images(fb_draft *draft, fb_field field, fb_tokens *prompt)
{
    fb_tokens wide = {0};
    size_t found = 0;

    for (size_t i = 0; i < prompt->count; i++) {
        bool marks = prompt->ids[i] == draft->images[0].token;
        int32_t copies = 1;

        if (marks && found < draft->image_count) {
            draft->images[found].at = wide.count;
            copies = draft->images[found].token_count;
        }
        found += marks;
        if (!FB_GROW(wide.ids, wide.capacity, wide.count + copies)) {
            fb_reader_no_memory(&draft->reader);
            break;
        }
        while (copies-- > 0)
            wide.ids[wide.count++] = prompt->ids[i];
    }
    if (found != draft->image_count) {
        fb_text mark = fb_spell(draft->codec, draft->images[0].token);

        fb_field_refuse(field, "found %.*s %zu times, expected once for each of %zu images",
                        (int)mark.length, mark.data, found, draft->image_count);
    }
    free(prompt->ids);
    *prompt = wide;
    draft->request.images = draft->images;
    draft->request.image_count = draft->image_count;
}

static void read_prompt(fb_draft *draft, fb_field body)
{
    fb_field field = fb_member(body, "prompt"), images = fb_member(body, "images");

    if (fb_member(body, "messages").value) {
        fb_read_chat_prompt(draft, body);
        return;
    }
    if (!fb_draft_add_prompts(draft, 1))
        return;

    fb_tokens *prompt = &draft->exchange->prompts[0].tokens;

    if (json_is_string(field.value))
        fb_draft_encode(draft, body, field, prompt);
    else
        fb_field_tokens(fb_required(field), draft->info->vocab_size, prompt);
    if (images.value)
        fb_read_message(draft, FB_ROLE_USER, images);
    if (draft->image_count && fb_reader_ok(&draft->reader))
        place_images(draft, field, prompt);
}

static void read_request(fb_draft *draft, fb_field body)
{
    fb_exchange *exchange = draft->exchange;

    fb_read_choices(draft, body);
    exchange->form.token_ids = true;
    exchange->form.logprobs = draft->request.logprobs =
        fb_field_integer(fb_member(body, "logprobs"), 0, FB_MAX_TOP_LOGPROBS, -1);

    /* Offline, vLLM cuts an answer short at the context's end instead of refusing its request. */
    exchange->max_tokens = fb_field_integer(fb_member(body, "max_tokens"), 1, INT32_MAX, INT32_MAX);
    read_prompt(draft, body);
}

/* One string in base64, as logprobs.py reads it. Each position has its own token and then the
 * likeliest, each an int32 and a float. */
static void emit_logprobs(const fb_logprobs *positions, size_t count, int32_t top, fb_buffer *out)
{
    enum { AT_ONCE = 3 }; /* That many need no padding. */
    struct pair {
        int32_t token;
        float logprob;
    } pairs[AT_ONCE * (1 + FB_MAX_TOP_LOGPROBS)];
    unsigned char digits[2 * sizeof pairs];
    int held = 0;

    fb_emit(out, "'");
    for (size_t i = 0; i < count; i++) {
        const fb_logprobs *at = &positions[i];

        pairs[held++] = (struct pair){at->token, at->logprob};
        for (int32_t rank = 0; rank < top; rank++)
            pairs[held++] = (struct pair){at->top_tokens[rank], at->top_logprobs[rank]};
        if ((i + 1) % AT_ONCE == 0 || i + 1 == count) {
            int length = EVP_EncodeBlock(digits, (unsigned char *)pairs, held * (int)sizeof *pairs);

            fb_buffer_add(out, digits, length);
            held = 0;
        }
    }
    fb_emit(out, "'");
}

static void emit_prompt(const fb_exchange *exchange, fb_buffer *out)
{
    const fb_prompt *prompt = &exchange->prompts[0];

    fb_emit(out, ",{'seed':%l,'cached':%d,'prompt':", exchange->seed, prompt->cached_tokens);
    fb_emit_ids(out, prompt->tokens.ids, prompt->tokens.count);
    if (exchange->form.prompt_logprobs >= 0) {
        fb_emit(out, ",'logprobs':");
        emit_logprobs(prompt->logprobs, prompt->logprobs ? prompt->tokens.count - 1 : 0,
                      exchange->form.prompt_logprobs, out);
    }
    fb_emit(out, "}");
}

static void emit_ending(const fb_choice *choice, fb_buffer *out)
{
    const fb_part *reasoning = fb_choice_find(choice, FB_DELTA_REASONING);
    size_t calls = 0;

    fb_emit(out, ",'finish':%s", choice->finish == FB_FINISH_LENGTH ? "length" : "stop");
    if (choice->stop)
        fb_emit(out, ",'stop':%t", fb_text_in(choice->stop));
    if (reasoning)
        fb_emit(out, ",'reasoning':%t", fb_text_in(&reasoning->text));
    fb_emit(out, ",'calls':[");
    for (size_t i = 0; i < choice->part_count; i++) {
        const fb_part *part = &choice->parts[i];

        if (part->kind == FB_DELTA_CALL)
            fb_emit(out, "%,[%s,%t,%t]", calls++, part->call_id.text, fb_text_in(&part->name),
                    fb_text_in(&part->text));
    }
    fb_emit(out, "]");
}

static void emit_span(const fb_exchange *exchange, const fb_span *span, const fb_delta *deltas,
                      size_t delta_count, fb_buffer *out)
{
    if (span->first && span->choice->index == 0)
        emit_prompt(exchange, out);
    fb_emit(out, ",{'index':%d,'content':'", span->choice->index);
    for (size_t i = 0; i < delta_count; i++)
        if (deltas[i].kind == FB_DELTA_CONTENT)
            fb_python_json_escape(out, deltas[i].text);
    fb_emit(out, "','tokens':");
    fb_emit_ids(out, span->tokens, span->token_count);
    if (span->logprobs) {
        fb_emit(out, ",'logprobs':");
        emit_logprobs(span->logprobs, span->token_count, exchange->form.logprobs, out);
    }
    if (span->choice->finish != FB_FINISH_NONE)
        emit_ending(span->choice, out);
    fb_emit(out, "}");
}

static void write_reply(const fb_exchange *exchange, fb_buffer *out)
{
    for (size_t i = 0; i < exchange->choice_count; i++) {
        fb_span span = fb_span_of_choice(&exchange->choices[i]);
        const fb_part *content = fb_choice_find(span.choice, FB_DELTA_CONTENT);
        fb_delta whole = {.text = content ? fb_text_in(&content->text) : (fb_text){0}};

        emit_span(exchange, &span, &whole, 1, out);
    }
}

static void stream_output(fb_exchange *exchange, fb_choice *choice, const fb_output *output)
{
    fb_span span = fb_span_of_output(choice, output);

    emit_span(exchange, &span, output->deltas, output->delta_count, &exchange->events);
    choice->announced = true;
}

const fb_api fb_api_python_generate = {
    .id_prefix = "",
    .call_prefix = "call_",
    .read = read_request,
    .write_reply = write_reply,
    .stream = &(const fb_stream_writer){.output = stream_output},
};

const fb_api fb_api_python_tokenize = {
    .id_prefix = "", .read = read_prompt, .write_reply = emit_prompt};
