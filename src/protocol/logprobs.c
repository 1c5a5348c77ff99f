/* Log-probabilities in their three shapes: chat's, text completion's, and vLLM's for a prompt. */
#include "protocol/choices.h"
#include "protocol/emit.h"

static fb_text spell(const fb_exchange *exchange, int32_t token)
{
    return fb_spell(fb_engine_codec(fb_service_engine(exchange->service)), token);
}

/* Text completions key an object by these names, so no two tokens may share one. */
static void emit_name(const fb_exchange *exchange, int32_t token, fb_buffer *out)
{
    fb_text bytes = spell(exchange, token);

    if (exchange->form.tokens_as_ids || bytes.length == 0) {
        fb_emit(out, "'token_id:%d'", token);
    } else if (fb_utf8_valid_length(bytes) == bytes.length) {
        fb_emit(out, "%t", bytes);
    } else {
        fb_emit(out, "'bytes:");
        for (size_t i = 0; i < bytes.length; i++)
            fb_buffer_printf(out, "\\\\x%02x", (uint8_t)bytes.data[i]);
        fb_emit(out, "'");
    }
}

static size_t top_count(const fb_logprobs *entry, int32_t asked)
{
    size_t count = 0;

    while (count < (size_t)asked && entry->top_tokens[count] >= 0)
        count++;
    return count;
}

/* The place of the entry's own token among the first `count`, from 1, or 0 if it is not there. */
static int rank_of(const fb_logprobs *entry, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (entry->top_tokens[i] == entry->token)
            return (int)i + 1;
    return 0;
}

static void open_chat_token(const fb_exchange *exchange, int32_t token, float logprob,
                            fb_buffer *out)
{
    fb_text bytes = spell(exchange, token);

    fb_emit(out, "{'token':");
    emit_name(exchange, token, out);
    fb_emit(out, ",'logprob':%f,'bytes':[", logprob);
    for (size_t i = 0; i < bytes.length; i++)
        fb_emit(out, "%,%d", i, (uint8_t)bytes.data[i]);
    fb_emit(out, "]");
}

void fb_emit_chat_logprobs(const fb_exchange *exchange, const fb_span *span, fb_buffer *out)
{
    if (exchange->form.logprobs < 0) {
        fb_emit(out, ",'logprobs':null");
        return;
    }
    fb_emit(out, ",'logprobs':{'content':[");
    for (size_t i = 0; i < span->token_count; i++) {
        const fb_logprobs *entry = &span->logprobs[i];

        fb_emit(out, "%,", i);
        open_chat_token(exchange, entry->token, entry->logprob, out);
        fb_emit(out, ",'top_logprobs':[");
        for (size_t top = 0, count = top_count(entry, exchange->form.logprobs); top < count;
             top++) {
            fb_emit(out, "%,", top);
            open_chat_token(exchange, entry->top_tokens[top], entry->top_logprobs[top], out);
            fb_emit(out, "}");
        }
        fb_emit(out, "]}");
    }
    fb_emit(out, "]}");
}

/* The likeliest tokens, and the one that was taken. */
static void emit_alternatives(const fb_exchange *exchange, const fb_logprobs *entry, fb_buffer *out)
{
    size_t count = top_count(entry, exchange->form.logprobs);

    fb_emit(out, "{");
    for (size_t i = 0; i < count + !rank_of(entry, count); i++) {
        fb_emit(out, "%,", i);
        emit_name(exchange, i < count ? entry->top_tokens[i] : entry->token, out);
        fb_emit(out, ":%f", i < count ? entry->top_logprobs[i] : entry->logprob);
    }
    fb_emit(out, "}");
}

static size_t count_characters(fb_text bytes)
{
    size_t count = 0;

    for (size_t i = 0; i < bytes.length; i++)
        count += (bytes.data[i] & 0xC0) != 0x80;
    return count;
}

void fb_emit_text_logprobs(const fb_exchange *exchange, const fb_span *span, size_t *offset,
                           fb_buffer *out)
{
    enum { TOKENS, LOGPROBS, ALTERNATIVES, OFFSETS, COLUMNS };
    static const char *const names[] = {"tokens", "token_logprobs", "top_logprobs", "text_offset"};
    const fb_prompt *prompt = span->choice->prompt;
    size_t echoed = span->first && exchange->form.echo ? prompt->tokens.count : 0;

    if (exchange->form.logprobs < 0) {
        fb_emit(out, ",'logprobs':null");
        return;
    }
    fb_emit(out, ",'logprobs':{");
    for (size_t column = 0; column < COLUMNS; column++) {
        fb_emit(out, "%,%s:[", column, names[column]);
        for (size_t i = 0; i < echoed + span->token_count; i++) {
            /* Nothing predicts the prompt's first token. */
            const fb_logprobs *entry = i >= echoed ? &span->logprobs[i - echoed]
                                       : i > 0     ? &prompt->logprobs[i - 1]
                                                   : NULL;
            int32_t token = entry ? entry->token : prompt->tokens.ids[0];

            fb_emit(out, "%,", i);
            if (column == TOKENS) {
                emit_name(exchange, token, out);
            } else if (column == OFFSETS) {
                fb_emit(out, "%l", (int64_t)*offset);
                *offset += count_characters(spell(exchange, token));
            } else if (!entry) {
                fb_emit(out, "null");
            } else if (column == LOGPROBS) {
                fb_emit(out, "%f", entry->logprob);
            } else {
                emit_alternatives(exchange, entry, out);
            }
        }
        fb_emit(out, "]");
    }
    fb_emit(out, "}");
}

static void emit_ranked(const fb_exchange *exchange, int32_t token, float logprob, int rank,
                        fb_buffer *out)
{
    fb_emit(out, "'%d':{'logprob':%f,'decoded_token':%t,'rank':", token, logprob,
            spell(exchange, token));
    fb_emit(out, rank ? "%d}" : "null}", rank);
}

void fb_emit_prompt(const fb_exchange *exchange, const fb_prompt *prompt, fb_buffer *out)
{
    if (exchange->form.token_ids) {
        fb_emit(out, ",'prompt_token_ids':");
        fb_emit_ids(out, prompt->tokens.ids, prompt->tokens.count);
    }
    if (exchange->form.prompt_logprobs < 0)
        return;
    fb_emit(out, ",'prompt_logprobs':[null");
    for (size_t i = 0; i + 1 < prompt->tokens.count; i++) {
        const fb_logprobs *entry = &prompt->logprobs[i];
        size_t count = top_count(entry, exchange->form.prompt_logprobs);

        fb_emit(out, ",{");
        emit_ranked(exchange, entry->token, entry->logprob, rank_of(entry, count), out);
        for (size_t top = 0; top < count; top++) {
            if (entry->top_tokens[top] == entry->token)
                continue;
            fb_emit(out, ",");
            emit_ranked(exchange, entry->top_tokens[top], entry->top_logprobs[top], (int)top + 1,
                        out);
        }
        fb_emit(out, "}");
    }
    fb_emit(out, "]");
}
