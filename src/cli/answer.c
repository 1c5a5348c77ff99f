/* What `generate` and `chat` share: the flags of a request, and an answer that is printed as it
 * comes. The content goes to standard output and the reasoning to standard error. */
#include <inttypes.h>
#include <stdio.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "base/numbers.h"
#include "base/system.h"
#include "cli/cli.h"
#include "grammar/grammar.h"
#include "text/utf8.h"

enum {
    SYSTEM = 256,
    EFFORT,
    MAX_TOKENS,
    TEMPERATURE,
    TOP_K,
    TOP_P,
    MIN_P,
    REPETITION_PENALTY,
    PRESENCE_PENALTY,
    FREQUENCY_PENALTY,
    SEED,
    STOP,
    IGNORE_EOS,
};

static const struct argp_option flags[] = {
    {"system", SYSTEM, "TEXT", 0, "The system message", 0},
    {"reasoning-effort", EFFORT, "EFFORT", 0, "none, low, high (default), max, or 1 to 100", 0},
    {"max-tokens", MAX_TOKENS, "N", 0, "The longest answer (all that the context has left)", 0},
    {"temperature", TEMPERATURE, "T", 0, "0 is greedy (1)", 0},
    {"top-k", TOP_K, "N", 0, "Sample from the N likeliest tokens", 0},
    {"top-p", TOP_P, "P", 0, "Sample from the likeliest tokens that add up to P", 0},
    {"min-p", MIN_P, "P", 0, "Leave out tokens under P times the likeliest", 0},
    {"repetition-penalty", REPETITION_PENALTY, "X", 0, "Above 1, avoids tokens already seen", 0},
    {"presence-penalty", PRESENCE_PENALTY, "X", 0, "From -2 to 2", 0},
    {"frequency-penalty", FREQUENCY_PENALTY, "X", 0, "From -2 to 2", 0},
    {"seed", SEED, "N", 0, "The same seed gives the same answer (a new one each time)", 0},
    {"stop", STOP, "TEXT", 0, "End the answer before this text; may be repeated", 0},
    {"ignore-eos", IGNORE_EOS, NULL, 0, "Go on past the model's end token", 0},
    {0},
};

static error_t parse_flag(int key, char *text, struct argp_state *state)
{
    cli_asking *asking = state->input;
    fb_request *request = &asking->request;

    switch (key) {
    case ARGP_KEY_INIT:
        *request = fb_request_defaults();
        request->stops = asking->stops;
        state->child_inputs[0] = &asking->form;
        state->child_inputs[1] = &asking->engine;
        break;
    case SYSTEM:
        asking->system = text;
        break;
    case EFFORT:
        asking->effort = cli_effort(state, text);
        break;
    case MAX_TOKENS:
        request->max_tokens = cli_integer(state, "--max-tokens", text, 1, INT32_MAX);
        break;
    case TEMPERATURE:
        request->temperature = cli_real(state, "--temperature", text, 0, 2);
        break;
    case TOP_K:
        request->top_k = cli_integer(state, "--top-k", text, 0, INT32_MAX);
        break;
    case TOP_P:
        request->top_p = cli_real(state, "--top-p", text, 1e-9, 1);
        break;
    case MIN_P:
        request->min_p = cli_real(state, "--min-p", text, 0, 1);
        break;
    case REPETITION_PENALTY:
        request->repetition_penalty = cli_real(state, "--repetition-penalty", text, 0.01, 100);
        break;
    case PRESENCE_PENALTY:
        request->presence_penalty = cli_real(state, "--presence-penalty", text, -2, 2);
        break;
    case FREQUENCY_PENALTY:
        request->frequency_penalty = cli_real(state, "--frequency-penalty", text, -2, 2);
        break;
    case SEED:
        request->has_seed = true;
        request->seed = (uint64_t)cli_integer(state, "--seed", text, 0, INT64_MAX);
        break;
    case STOP:
        if (!*text)
            argp_error(state, "--stop: the text is empty");
        else if (request->stop_count == FB_COUNT(asking->stops))
            argp_error(state, "--stop: more than %zu texts", FB_COUNT(asking->stops));
        else
            asking->stops[request->stop_count++] = fb_text_of(text);
        break;
    case IGNORE_EOS:
        request->ignore_eos = true;
        break;
    default:
        return ARGP_ERR_UNKNOWN;
    }
    return 0;
}

static const struct argp_child children[] = {
    {.argp = &cli_constraint_argp, .header = "The answer's form:", .group = 1},
    {.argp = &cli_engine_argp, .header = CLI_ENGINE_HEADER, .group = 2},
    {0},
};

const struct argp cli_asking_argp = {.options = flags, .parser = parse_flag, .children = children};

fb_status cli_open_engine(const cli_asking *asking, fb_engine **out, fb_error *err)
{
    fb_options options = asking->engine;
    fb_grammar *grammar = NULL;

    *out = NULL;
    /* One conversation never leaves the device, so a host tier would pin gigabytes for nothing. */
    options.no_host_cache |= !options.kv_store && !options.host_cache_bytes;
    if (asking->form.constraint.answer != FB_ANSWER_FREE)
        FB_TRY(fb_grammar_compile(&asking->form.constraint, &grammar, err));
    fb_grammar_release(grammar);
    return fb_engine_open(&options, out, err);
}

fb_status cli_render(const cli_asking *asking, const fb_codec *codec, const fb_message *messages,
                     size_t count, fb_tokens *prompt, fb_answer_format *format, fb_image *images,
                     fb_error *err)
{
    fb_conversation conversation = {.messages = messages, .message_count = count};
    fb_text schema = asking->form.constraint.source;

    if (asking->effort)
        FB_TRY(fb_conversation_set_effort(&conversation, asking->effort, err));
    if (asking->form.constraint.answer == FB_ANSWER_JSON_SCHEMA) {
        FB_TRY(fb_text_skip_mark(&schema.data, &schema.length, err));
        conversation.response_schema = schema;
    }
    return fb_render_with_images(codec, &conversation, prompt, format, images, err);
}

typedef struct {
    fb_buffer *content;
    bool reasoning; /* The last text was. */
    double started, first_token;
} printer;

static void end_reasoning(printer *out)
{
    if (out->reasoning)
        fputs("\n\n", stderr);
    out->reasoning = false;
}

static void print_delta(printer *out, const fb_delta *delta)
{
    if (delta->kind == FB_DELTA_REASONING) {
        bool dim = isatty(STDERR_FILENO);

        fprintf(stderr, "%s%.*s%s", dim ? "\033[2m" : "", (int)delta->text.length, delta->text.data,
                dim ? "\033[0m" : "");
        out->reasoning = true;
        return;
    }
    end_reasoning(out);
    fwrite(delta->text.data, 1, delta->text.length, stdout);
    fflush(stdout);
    fb_buffer_add(out->content, delta->text.data, delta->text.length);
}

static fb_status print_end(printer *out, const fb_output *last, fb_error *err)
{
    double decoding = fb_system_seconds() - out->first_token;

    end_reasoning(out);
    putchar('\n');
    fflush(stdout);
    if (last->finish == FB_FINISH_ERROR)
        return fb_fail(err, last->status, "%s", last->message);
    if (last->finish == FB_FINISH_CANCELLED)
        return FB_OK;
    fprintf(stderr, "[%d prompt tokens in %.2f s, %d generated", last->prompt_tokens,
            out->first_token - out->started, last->completion_tokens);
    if (last->completion_tokens > 1)
        fprintf(stderr, " at %.1f a second", (last->completion_tokens - 1) / decoding);
    fprintf(stderr, "%s; seed %" PRIu64 "]\n",
            last->finish == FB_FINISH_LENGTH ? ", cut off at the limit" : "", last->seed);
    return FB_OK;
}

fb_status cli_answer(const cli_asking *asking, fb_engine *engine, const fb_tokens *prompt,
                     fb_answer_format format, fb_buffer *content, fb_error *err)
{
    printer out = {.content = content, .started = fb_system_seconds()};
    fb_request request = asking->request;
    uint64_t id;

    request.prompt = prompt->ids;
    request.prompt_count = prompt->count;
    request.format = format;
    request.constraint = asking->form.constraint;
    if (!request.has_seed)
        request.seed = fb_system_random() >> 32; /* Short enough to type back. */
    request.has_seed = true;
    FB_TRY(fb_submit(engine, &request, &id, err));
    for (;;) {
        const fb_output *outputs;
        size_t count;

        if (cli_signal || ferror(stdout))
            fb_cancel(engine, id);
        FB_TRY(fb_step(engine, &outputs, &count, err));
        for (size_t i = 0; i < count; i++) {
            if (out.first_token == 0)
                out.first_token = fb_system_seconds();
            for (size_t j = 0; j < outputs[i].delta_count; j++)
                print_delta(&out, &outputs[i].deltas[j]);
            if (outputs[i].last)
                return print_end(&out, &outputs[i], err);
        }
    }
}
