/* The parameters that the APIs share: sampling, stops, thinking and the answer's form. */
#include <stdlib.h>

#include "base/numbers.h"
#include "base/system.h"
#include "protocol/exchange.h"

enum { MAX_STOPS = 64, MAX_STOP_BYTES = 4096 };

static void read_seed(fb_draft *draft, fb_field field)
{
    int64_t seed = fb_field_integer(field, INT64_MIN, INT64_MAX, -1);

    /* As in vLLM, -1 is no seed. One that we draw is short enough for JavaScript to send back. */
    draft->request.has_seed = seed != -1;
    draft->exchange->seed = seed != -1 ? seed : (int64_t)(fb_system_random() >> 12);
}

static void read_biases(fb_draft *draft, fb_field field)
{
    fb_bias *biases = fb_reader_alloc(field.reader, json_object_size(field.value), sizeof *biases);
    const char *key;
    json_t *value;

    if (field.value && !json_is_object(field.value))
        fb_field_expected(field, "an object from token ids to numbers");
    if (!biases)
        return;
    draft->request.biases = biases;
    json_object_foreach (field.value, key, value) {
        fb_field entry = fb_member(field, key);
        double bias = fb_field_real(entry, -100, 100, 0);
        char *end;
        long token = strtol(key, &end, 10);

        if (end == key || *end || token < 0 || token >= draft->info->vocab_size)
            fb_field_refuse(entry, "expected a token id from 0 to %d as the key",
                            draft->info->vocab_size - 1);
        biases[draft->request.bias_count++] = (fb_bias){(int32_t)token, (float)bias};
    }
}

static void constrain(fb_draft *draft, fb_field field, fb_answer_kind kind)
{
    fb_constraint *constraint = &draft->request.constraint;

    if (!field.value || (kind == FB_ANSWER_JSON_OBJECT && json_is_false(field.value)))
        return;
    if (constraint->answer != FB_ANSWER_FREE)
        fb_field_refuse(field, "the answer's form is already constrained by another parameter");
    constraint->answer = kind;
    if (kind == FB_ANSWER_CHOICE)
        constraint->choices = fb_field_texts(field, &constraint->choice_count);
    else if (kind == FB_ANSWER_JSON_SCHEMA && !json_is_string(field.value))
        constraint->source = fb_field_json(field);
    else if (kind != FB_ANSWER_JSON_OBJECT)
        constraint->source = fb_field_text(field);
}

/* vLLM's, which constrain the answer without showing the model anything. */
static void read_structured_outputs(fb_draft *draft, fb_field body)
{
    static const char *const unsupported[] = {"structural_tag", "whitespace_pattern",
                                              "disable_any_whitespace",
                                              "disable_additional_properties", NULL};
    static const struct {
        const char *key, *older_key;
        fb_answer_kind kind;
    } forms[] = {{"json", "guided_json", FB_ANSWER_JSON_SCHEMA},
                 {"regex", "guided_regex", FB_ANSWER_REGEX},
                 {"choice", "guided_choice", FB_ANSWER_CHOICE},
                 {"grammar", "guided_grammar", FB_ANSWER_EBNF}};
    fb_field outputs = fb_member(body, "structured_outputs");

    for (size_t i = 0; i < FB_COUNT(forms); i++) {
        constrain(draft, fb_member(outputs, forms[i].key), forms[i].kind);
        constrain(draft, fb_member(body, forms[i].older_key), forms[i].kind);
    }
    constrain(draft, fb_member(outputs, "json_object"), FB_ANSWER_JSON_OBJECT);
    fb_refuse_members(outputs, unsupported);
}

static float read_positive(fb_field field, double max)
{
    float value = (float)fb_field_real(field, 0, max, 1);

    if (value == 0)
        fb_field_expected(field, "a number above 0");
    return value;
}

void fb_read_sampling(fb_draft *draft, fb_field body)
{
    static const char *const unsupported[] = {"use_beam_search",
                                              "bad_words",
                                              "allowed_token_ids",
                                              "logits_processors",
                                              "prompt_embeds",
                                              "truncate_prompt_tokens",
                                              "chat_template",
                                              "thinking_token_budget",
                                              NULL};
    fb_request *request = &draft->request;
    int32_t top_k = fb_field_integer(fb_member(body, "top_k"), -1, INT32_MAX, 0);

    fb_refuse_members(body, unsupported);
    read_seed(draft, fb_member(body, "seed"));
    request->temperature = fb_field_real(fb_member(body, "temperature"), 0, 2, 1);
    request->top_k = FB_MAX(top_k, 0);
    request->top_p = read_positive(fb_member(body, "top_p"), 1);
    request->min_p = fb_field_real(fb_member(body, "min_p"), 0, 1, 0);
    request->repetition_penalty = read_positive(fb_member(body, "repetition_penalty"), 100);
    request->presence_penalty = fb_field_real(fb_member(body, "presence_penalty"), -2, 2, 0);
    request->frequency_penalty = fb_field_real(fb_member(body, "frequency_penalty"), -2, 2, 0);
    read_biases(draft, fb_member(body, "logit_bias"));
    read_structured_outputs(draft, body);

    request->min_tokens = fb_field_integer(fb_member(body, "min_tokens"), 0, INT32_MAX, 0);
    request->ignore_eos = fb_field_bool(fb_member(body, "ignore_eos"), false);
    request->keep_stop = fb_field_bool(fb_member(body, "include_stop_str_in_output"), false);
    request->keep_special = !fb_field_bool(fb_member(body, "skip_special_tokens"), true);
    fb_field_tokens(fb_member(body, "stop_token_ids"), draft->info->vocab_size,
                    &draft->stop_tokens);
    request->stop_tokens = draft->stop_tokens.ids;
    request->stop_token_count = draft->stop_tokens.count;
    request->cache_salt = fb_field_text(fb_member(body, "cache_salt"));
    draft->exchange->form.token_ids = fb_field_bool(fb_member(body, "return_token_ids"), false);
}

void fb_read_max_tokens(fb_draft *draft, fb_field field, int32_t least)
{
    draft->request.max_tokens = fb_field_integer(field, least, INT32_MAX, -1);
}

void fb_read_stops(fb_draft *draft, fb_field field)
{
    fb_exchange *exchange = draft->exchange;
    size_t count = 0;
    const fb_text *stops = fb_field_is(field, "") ? NULL : fb_field_texts(field, &count);

    if (count > MAX_STOPS)
        fb_field_refuse(field, "found %zu strings, expected at most %d", count, MAX_STOPS);
    if (!count || !fb_reader_ok(field.reader))
        return;
    exchange->stops = calloc(count, sizeof *exchange->stops);
    if (!exchange->stops) {
        fb_reader_no_memory(field.reader);
        return;
    }
    draft->request.stops = stops;
    draft->request.stop_count = exchange->stop_count = count;
    for (size_t i = 0; i < count; i++) {
        if (stops[i].length == 0 || stops[i].length > MAX_STOP_BYTES)
            fb_field_refuse(field, "found a string of %zu bytes, expected 1 to %d", stops[i].length,
                            MAX_STOP_BYTES);
        fb_buffer_add(&exchange->stops[i], stops[i].data, stops[i].length);
    }
}

static void read_effort(fb_draft *draft, fb_field field)
{
    const char *effort = fb_service_settings(draft->exchange->service)->effort;
    fb_error err;

    if (field.value)
        effort = json_is_string(field.value) ? json_string_value(field.value)
                                             : fb_field_json(field).data;
    if (effort && fb_conversation_set_effort(&draft->conversation, effort, &err) != FB_OK)
        fb_field_refuse(field, "%s", err.message);
}

void fb_read_thinking(fb_draft *draft, fb_field body, fb_field effort)
{
    static const char *const types[] = {"disabled", "enabled", "adaptive", NULL};
    fb_field options = fb_member(body, "chat_template_kwargs");
    fb_field flag =
        fb_either(fb_member(options, "thinking"), fb_member(options, "enable_thinking"));
    fb_field type = fb_member(fb_member(body, "thinking"), "type");

    read_effort(draft, fb_either(effort, fb_member(options, "reasoning_effort")));
    if (flag.value || type.value)
        draft->conversation.thinking = fb_field_word(type, types, fb_field_bool(flag, true))
                                           ? FB_THINKING_ON
                                           : FB_THINKING_OFF;
}

void fb_read_format(fb_draft *draft, fb_field format)
{
    enum { TEXT, ANY_OBJECT, SCHEMA, REGEX };
    static const char *const types[] = {"text", "json_object", "json_schema", "regex", NULL};
    fb_field holder = fb_either(fb_member(format, "json_schema"), format); /* Chat nests it. */

    if (!format.value)
        return;
    switch (fb_field_word(fb_required(fb_member(format, "type")), types, TEXT)) {
    case ANY_OBJECT:
        constrain(draft, format, FB_ANSWER_JSON_OBJECT);
        draft->conversation.response_schema = fb_text_of("{\"type\": \"json_object\"}");
        break;
    case SCHEMA:
        constrain(draft, fb_required(fb_member(holder, "schema")), FB_ANSWER_JSON_SCHEMA);
        draft->conversation.response_schema = draft->request.constraint.source;
        break;
    case REGEX:
        constrain(draft, fb_required(fb_member(format, "regex")), FB_ANSWER_REGEX);
        break;
    default:
        break;
    }
}
