/* Reads a request: the steps before and after those of its own API. */
#include <assert.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "base/numbers.h"
#include "protocol/exchange.h"
#include "protocol/faults.h"

const fb_api *fb_api_at(const char *path)
{
    static const fb_api *const apis[] = {
        &fb_api_chat,         &fb_api_completions, &fb_api_responses,  &fb_api_messages,
        &fb_api_count_tokens, &fb_api_tokenize,    &fb_api_detokenize,
    };

    for (size_t i = 0; i < FB_COUNT(apis); i++)
        if (strcmp(path, apis[i]->path) == 0)
            return apis[i];
    return NULL;
}

static const char *read_model(const fb_service_options *options, fb_field field)
{
    fb_buffer names = {0};

    if (options->offline || !fb_field_text(field).length)
        return options->model_names[0];
    for (size_t i = 0; i < options->model_name_count; i++)
        if (fb_field_is(field, options->model_names[i]))
            return options->model_names[i];

    fb_buffer_puts(&names, "a model that is served here");
    for (size_t i = 0; i < options->model_name_count; i++)
        fb_buffer_printf(&names, "%s %s", i ? "," : ":", options->model_names[i]);
    fb_field_expected(field, names.data ? names.data : "?");
    fb_buffer_free(&names);
    field.reader->fault.http_status = 404;
    field.reader->fault.code = "model_not_found";
    return NULL;
}

/* DeepSeek's own defaults. */
static int32_t default_max_tokens(const fb_draft *draft)
{
    if (draft->request.format.start != FB_PHASE_REASONING &&
        draft->request.format.start != FB_PHASE_OPENING)
        return 8192;
    return draft->conversation.effort == 100 ? 131072 : 65536;
}

static void check_lengths(fb_draft *draft)
{
    const fb_exchange *exchange = draft->exchange;
    int32_t context = draft->info->plan.max_model_len, asked = draft->request.max_tokens;

    for (size_t i = 0; i < exchange->prompt_count && fb_reader_ok(&draft->reader); i++) {
        size_t length = exchange->prompts[i].tokens.count;

        if (length + (size_t)(asked < 0 ? 1 : asked) > (size_t)context)
            draft->reader.fault =
                fb_fault_too_long(exchange->api, context, length, FB_MAX(asked, 0));
    }
}

static void add_choices(fb_draft *draft)
{
    fb_exchange *exchange = draft->exchange;
    size_t samples = (size_t)draft->request.n, count = exchange->prompt_count * samples;

    assert(count > 0);
    exchange->samples = draft->request.n;
    exchange->choices = calloc(count, sizeof *exchange->choices);
    if (!exchange->choices) {
        fb_reader_no_memory(&draft->reader);
        return;
    }
    exchange->choice_count = count;
    for (size_t i = 0; i < count; i++)
        exchange->choices[i] = (fb_choice){.index = (int32_t)i,
                                           .prompt = &exchange->prompts[i / samples],
                                           .times.arrival = exchange->arrival};
}

void fb_draft_read(fb_draft *draft, fb_exchange *exchange, fb_exact_json body)
{
    const fb_service_options *options = fb_service_settings(exchange->service);
    fb_engine *engine = fb_service_engine(exchange->service);
    fb_field root = {.reader = &draft->reader, .value = body.value, .numerals = body.numerals};

    *draft = (fb_draft){.exchange = exchange,
                        .codec = fb_engine_codec(engine),
                        .info = fb_engine_info(engine),
                        .request = fb_request_defaults()};
    exchange->created = time(NULL);
    exchange->max_tokens = options->max_tokens;
    exchange->form.logprobs = exchange->form.prompt_logprobs = -1;
    exchange->model = read_model(options, fb_member(fb_required(root), "model"));
    if (fb_reader_ok(&draft->reader))
        exchange->api->read(draft, root);
    if (!exchange->api->stream)
        return;

    exchange->form.stream = fb_field_bool(fb_member(root, "stream"), false) && !options->offline;
    if (draft->request.max_tokens >= 0)
        exchange->max_tokens = draft->request.max_tokens;
    else if (exchange->max_tokens == 0)
        exchange->max_tokens = default_max_tokens(draft);
    fb_read_transfer(draft, root);
    check_lengths(draft);
    if (fb_reader_ok(&draft->reader))
        add_choices(draft);
}

void fb_draft_free(fb_draft *draft)
{
    for (size_t i = 0; i < draft->turn_count; i++) {
        fb_buffer_free(&draft->turns[i].content);
        fb_buffer_free(&draft->turns[i].reasoning);
    }
    for (size_t i = 0; i < draft->image_count; i++)
        fb_image_close(&draft->images[i]);
    free(draft->images);
    free(draft->turns);
    free(draft->calls);
    free(draft->tools);
    free(draft->stop_tokens.ids);
    fb_reader_free(&draft->reader);
}

fb_request fb_draft_request(const fb_draft *draft, size_t prompt)
{
    const fb_exchange *exchange = draft->exchange;
    const fb_tokens *tokens = &exchange->prompts[prompt].tokens;
    int32_t room = draft->info->plan.max_model_len - (int32_t)tokens->count;
    fb_request request = draft->request;

    request.prompt = tokens->ids;
    request.prompt_count = tokens->count;
    request.max_tokens = FB_MIN(exchange->max_tokens, room);
    request.user = &exchange->prompts[prompt];

    /* Prompts that came without a seed must not share their noise. */
    request.seed = (uint64_t)exchange->seed + (request.has_seed ? 0 : prompt);
    request.has_seed = true;
    return request;
}

bool fb_draft_add_prompts(fb_draft *draft, size_t count)
{
    fb_exchange *exchange = draft->exchange;

    if (!fb_reader_ok(&draft->reader))
        return false;
    exchange->prompts = calloc(count, sizeof *exchange->prompts);
    if (!exchange->prompts) {
        fb_reader_no_memory(&draft->reader);
        return false;
    }
    exchange->prompt_count = count;
    for (size_t i = 0; i < count; i++)
        exchange->prompts[i].exchange = exchange;
    return true;
}

void fb_draft_encode(fb_draft *draft, fb_field body, fb_field text, fb_tokens *out)
{
    bool framed = fb_field_bool(fb_member(body, "add_special_tokens"), true);
    unsigned flags = FB_ENCODE_ADDED | (framed ? FB_ENCODE_FRAMED : 0);
    fb_error err;

    fb_reader_check(&draft->reader, fb_encode(draft->codec, fb_field_text(text), flags, out, &err),
                    &err);
}

void fb_draft_spell(const fb_draft *draft, const fb_tokens *tokens, fb_buffer *out)
{
    fb_utf8_stream stream = {0};

    for (size_t i = 0; i < tokens->count; i++)
        fb_utf8_stream_push(&stream, fb_spell(draft->codec, tokens->ids[i]), out);
    fb_utf8_stream_finish(&stream, out);
}
