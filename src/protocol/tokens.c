/* The requests that only count or convert tokens: two of vLLM's and one of Anthropic's. */
#include "protocol/emit.h"
#include "protocol/exchange.h"

static void write_fixed(const fb_exchange *exchange, fb_buffer *out)
{
    fb_buffer_add(out, exchange->form.fixed.data, exchange->form.fixed.length);
    out->failed |= exchange->form.fixed.failed;
}

static void read_tokenize(fb_draft *draft, fb_field body)
{
    fb_exchange *exchange = draft->exchange;

    if (fb_member(body, "messages").value)
        fb_read_chat_prompt(draft, body);
    else if (fb_draft_add_prompts(draft, 1))
        fb_draft_encode(draft, body, fb_required(fb_member(body, "prompt")),
                        &exchange->prompts[0].tokens);
    if (!fb_reader_ok(&draft->reader))
        return;

    const fb_tokens *tokens = &exchange->prompts[0].tokens;

    fb_emit(&exchange->form.fixed,
            "{'count':%l,'max_model_len':%d,'tokens':", (int64_t)tokens->count,
            draft->info->plan.max_model_len);
    fb_emit_ids(&exchange->form.fixed, tokens->ids, tokens->count);
    fb_emit(&exchange->form.fixed, "}");
}

static void read_detokenize(fb_draft *draft, fb_field body)
{
    fb_exchange *exchange = draft->exchange;
    fb_buffer text = {0};

    if (!fb_draft_add_prompts(draft, 1))
        return;
    fb_field_tokens(fb_required(fb_member(body, "tokens")), draft->info->vocab_size,
                    &exchange->prompts[0].tokens);
    fb_draft_spell(draft, &exchange->prompts[0].tokens, &text);
    fb_emit(&exchange->form.fixed, "{'prompt':%t}", fb_reader_keep(&draft->reader, &text));
}

static void read_count(fb_draft *draft, fb_field body)
{
    fb_read_messages_prompt(draft, body);
    if (fb_reader_ok(&draft->reader))
        fb_emit(&draft->exchange->form.fixed, "{'input_tokens':%l}",
                (int64_t)draft->exchange->prompts[0].tokens.count);
}

const fb_api fb_api_tokenize = {
    .path = "/tokenize", .id_prefix = "tokn-", .read = read_tokenize, .write_reply = write_fixed};

const fb_api fb_api_detokenize = {.path = "/detokenize",
                                  .id_prefix = "tokn-",
                                  .read = read_detokenize,
                                  .write_reply = write_fixed};

const fb_api fb_api_count_tokens = {.path = "/v1/messages/count_tokens",
                                    .id_prefix = "req_",
                                    .anthropic = true,
                                    .read = read_count,
                                    .write_reply = write_fixed};
