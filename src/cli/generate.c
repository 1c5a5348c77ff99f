/* finback generate: one answer. */
#include <stdlib.h>
#include <unistd.h>

#include "base/error.h"
#include "cli/cli.h"
#include "text/utf8.h"

enum { RAW = 256 };

typedef struct {
    cli_asking asking;
    const char *prompt;
    bool raw;
} arguments;

static error_t parse_flag(int key, char *text, struct argp_state *state)
{
    arguments *given = state->input;

    switch (key) {
    case ARGP_KEY_INIT:
        state->child_inputs[0] = &given->asking;
        break;
    case RAW:
        given->raw = true;
        break;
    case ARGP_KEY_ARG:
        if (given->prompt)
            argp_error(state, "give the prompt as one argument, in quotes");
        given->prompt = text;
        break;
    case ARGP_KEY_END:
        if (!given->prompt && isatty(STDIN_FILENO))
            argp_error(state, "give a prompt, or pipe one in");
        if (given->raw && (given->asking.system || given->asking.effort))
            argp_error(state, "--system and --reasoning-effort need the chat format, not --raw");
        break;
    default:
        return ARGP_ERR_UNKNOWN;
    }
    return 0;
}

static fb_status answer(const arguments *given, fb_engine *engine, fb_text text, fb_error *err)
{
    const fb_message messages[] = {
        {.role = FB_ROLE_SYSTEM, .content = fb_text_of(given->asking.system)},
        {.role = FB_ROLE_USER, .content = text},
    };
    const fb_codec *codec = fb_engine_codec(engine);
    size_t first = given->asking.system ? 0 : 1;
    fb_answer_format format = {0};
    fb_tokens prompt = {0};
    fb_buffer content = {0};
    fb_status status =
        given->raw
            ? fb_encode(codec, text, FB_ENCODE_ADDED | FB_ENCODE_FRAMED, &prompt, err)
            : cli_render(&given->asking, codec, messages + first, 2 - first, &prompt, &format, err);

    cli_catch_signals();
    if (status == FB_OK)
        status = cli_answer(&given->asking, engine, &prompt, format, &content, err);
    fb_buffer_free(&content);
    free(prompt.ids);
    return status;
}

int cli_generate(int argc, char **argv)
{
    static const struct argp_option flags[] = {
        {"raw", RAW, NULL, 0, "Continue the prompt as it is, with no chat format", 0},
        {0},
    };
    static const struct argp_child children[] = {{.argp = &cli_asking_argp}, {0}};
    static const struct argp parser = {
        .options = flags,
        .parser = parse_flag,
        .children = children,
        .args_doc = "[PROMPT]",
        .doc = "Streams one answer to PROMPT, or to standard input.\v"
               "The answer goes to standard output, and its reasoning to standard error."};
    arguments given = {0};
    fb_engine *engine = NULL;
    fb_buffer input = {0};
    fb_text text;
    fb_error err;

    argp_parse(&parser, argc, argv, 0, NULL, &given);

    fb_status status = cli_read_text(given.prompt, &input, &text, &err);

    if (status == FB_OK && text.length == 0)
        status = fb_fail(&err, FB_INVALID, "the prompt is empty");
    if (status == FB_OK)
        status = cli_open_engine(&given.asking, &engine, &err);
    if (status == FB_OK)
        status = answer(&given, engine, text, &err);
    fb_engine_close(engine);
    fb_buffer_free(&input);
    fb_buffer_free(&given.asking.form.file);
    return status == FB_OK && cli_signal ? CLI_SIGNALLED + cli_signal : cli_report(status, &err);
}
