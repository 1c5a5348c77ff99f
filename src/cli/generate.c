/* finback generate: one answer. */
#include <errno.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "cli/cli.h"
#include "text/utf8.h"

enum { RAW = 256, IMAGE };

#define MAX_IMAGES 64
#define MAX_IMAGE_BYTES ((size_t)512 << 20)

typedef struct {
    cli_asking asking;
    const char *prompt;
    bool raw;
    const char *image_paths[MAX_IMAGES];
    size_t image_count;
} arguments;

/* The file is read once the model has loaded, which may take minutes. */
static void add_image(arguments *given, const char *path, struct argp_state *state)
{
    struct stat file;

    if (given->image_count == MAX_IMAGES)
        argp_error(state, "--image: more than %d", MAX_IMAGES);
    else if (access(path, R_OK) != 0 || stat(path, &file) != 0)
        argp_failure(state, CLI_BAD_INPUT, errno, "--image: %s", path);
    else if ((size_t)file.st_size > MAX_IMAGE_BYTES)
        argp_failure(state, CLI_BAD_INPUT, 0, "--image: %s: longer than the limit of %zu bytes",
                     path, MAX_IMAGE_BYTES);
    else
        given->image_paths[given->image_count++] = path;
}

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
    case IMAGE:
        add_image(given, text, state);
        break;
    case ARGP_KEY_ARG:
        if (given->prompt)
            argp_error(state, "give the prompt as one argument, in quotes");
        given->prompt = text;
        break;
    case ARGP_KEY_END:
        if (!given->prompt && isatty(STDIN_FILENO))
            argp_error(state, "give a prompt, or pipe one in");
        if (given->raw && (given->asking.system || given->asking.effort || given->image_count))
            argp_error(state,
                       "--system, --reasoning-effort and --image need the chat format, not --raw");
        break;
    default:
        return ARGP_ERR_UNKNOWN;
    }
    return 0;
}

static fb_status open_image(const fb_engine *engine, const char *path, fb_image *out, fb_error *err)
{
    fb_buffer file = {0};
    fb_status status = fb_file_read(path, MAX_IMAGE_BYTES, &file, err);

    if (status == FB_OK) {
        status = fb_image_open(engine, fb_text_in(&file), out, err);
        if (status != FB_OK)
            fb_error_prefix(err, "%s", path);
    }
    fb_buffer_free(&file);
    return status;
}

/* The images and then the text, joined as the APIs join a message's parts. */
static fb_status compose(const arguments *given, const fb_engine *engine, fb_text text,
                         fb_image *images, fb_buffer *out, fb_error *err)
{
    for (size_t i = 0; i < given->image_count; i++) {
        FB_TRY(open_image(engine, given->image_paths[i], &images[i], err));
        images[i].at = out->length;
        fb_buffer_puts(out, "\n\n");
    }
    fb_buffer_add(out, text.data, text.length);
    return out->failed ? fb_fail(err, FB_NO_MEMORY, "no memory for the prompt") : FB_OK;
}

static fb_status answer(const arguments *given, fb_engine *engine, fb_text text, fb_error *err)
{
    fb_image images[MAX_IMAGES] = {0}, placed[MAX_IMAGES];
    const fb_codec *codec = fb_engine_codec(engine);
    size_t first = given->asking.system ? 0 : 1;
    cli_asking asking = given->asking;
    fb_answer_format format = {0};
    fb_tokens prompt = {0};
    fb_buffer question = {0}, content = {0};
    fb_status status = compose(given, engine, text, images, &question, err);
    const fb_message messages[] = {
        {.role = FB_ROLE_SYSTEM, .content = fb_text_of(asking.system)},
        {FB_ROLE_USER, fb_text_in(&question), .images = images, .image_count = given->image_count},
    };

    if (status == FB_OK)
        status = given->raw
                     ? fb_encode(codec, text, FB_ENCODE_ADDED | FB_ENCODE_FRAMED, &prompt, err)
                     : cli_render(&asking, codec, messages + first, 2 - first, &prompt, &format,
                                  placed, err);
    asking.request.images = placed;
    asking.request.image_count = given->image_count;
    cli_catch_signals();
    if (status == FB_OK)
        status = cli_answer(&asking, engine, &prompt, format, &content, err);
    for (size_t i = 0; i < given->image_count; i++)
        fb_image_close(&images[i]);
    fb_buffer_free(&question);
    fb_buffer_free(&content);
    free(prompt.ids);
    return status;
}

int cli_generate(int argc, char **argv)
{
    static const struct argp_option flags[] = {
        {"raw", RAW, NULL, 0, "Continue the prompt as it is, with no chat format", 0},
        {"image", IMAGE, "FILE", 0,
         "A PNG, JPEG or WebP to show before the prompt; may be repeated", 0},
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
