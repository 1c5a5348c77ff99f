/* finback chat: a conversation in the terminal. */
#include <editline/readline.h>
#include <errno.h>
#include <locale.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <termios.h>
#include <unistd.h>

#include "base/error.h"
#include "base/file.h"
#include "cli/cli.h"
#include "text/utf8.h"

enum { LINE_LIMIT_BYTES = 32 << 20 };

/* Owns each message's content. */
typedef struct {
    fb_message *messages;
    size_t count, capacity;
} history;

/* Takes the buffer's bytes over. */
static fb_status remember(history *past, fb_role role, fb_buffer *content, fb_error *err)
{
    if (content->failed || !FB_GROW(past->messages, past->capacity, past->count + 1)) {
        fb_buffer_free(content);
        return fb_fail(err, FB_NO_MEMORY, "no memory for the conversation");
    }
    past->messages[past->count++] = (fb_message){.role = role, .content = fb_text_in(content)};
    *content = (fb_buffer){0};
    return FB_OK;
}

static fb_status remember_text(history *past, fb_role role, fb_text text, fb_error *err)
{
    fb_buffer content = {0};

    fb_buffer_add(&content, text.data, text.length);
    return remember(past, role, &content, err);
}

static void forget_from(history *past, size_t count)
{
    while (past->count > count)
        free((char *)past->messages[--past->count].content.data);
}

static struct termios terminal_modes;

static void leave_editor(int number)
{
    tcsetattr(STDIN_FILENO, TCSANOW, &terminal_modes);
    raise(number);
}

/* libedit's own handlers would pass a signal on to the whole process group. */
static char *edit_line(void)
{
    struct sigaction action = {.sa_handler = leave_editor, .sa_flags = SA_RESETHAND};

    rl_catch_signals = 0;
    tcgetattr(STDIN_FILENO, &terminal_modes);
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    return readline("> ");
}

/* Gives a line without its end. *more is false once the input has none left. */
static fb_status read_line(fb_buffer *line, bool *more, fb_error *err)
{
    fb_buffer_truncate(line, 0);
    if (isatty(STDIN_FILENO) && isatty(STDOUT_FILENO)) {
        char *edited = edit_line();

        *more = edited != NULL;
        if (edited && *edited) {
            add_history(edited);
            fb_buffer_puts(line, edited);
        }
        free(edited);
    } else {
        for (int byte; (byte = getchar()) != EOF && byte != '\n' && !line->failed;) {
            if (line->length == LINE_LIMIT_BYTES)
                return fb_fail(err, FB_INVALID, "a line is longer than the limit of %d bytes",
                               LINE_LIMIT_BYTES);
            fb_buffer_add(line, &(char){(char)byte}, 1);
        }
        if (ferror(stdin))
            return fb_fail(err, FB_IO, "standard input: %s", strerror(errno));
        *more = !feof(stdin);
    }
    while (line->length > 0 && line->data[line->length - 1] == '\r')
        fb_buffer_truncate(line, line->length - 1);
    return line->failed ? fb_fail(err, FB_NO_MEMORY, "no memory for a line") : FB_OK;
}

static fb_status take_turn(const cli_asking *asking, fb_engine *engine, history *past, fb_text said,
                           fb_error *err)
{
    fb_answer_format format;
    fb_tokens prompt = {0};
    fb_buffer content = {0};
    fb_status status = remember_text(past, FB_ROLE_USER, said, err);

    if (status == FB_OK)
        status = cli_render(asking, fb_engine_codec(engine), past->messages, past->count, &prompt,
                            &format, NULL, err);
    cli_catch_signals();
    if (status == FB_OK)
        status = cli_answer(asking, engine, &prompt, format, &content, err);
    signal(SIGINT, SIG_DFL);
    signal(SIGTERM, SIG_DFL);
    if (status == FB_OK)
        status = remember(past, FB_ROLE_ASSISTANT, &content, err);
    fb_buffer_free(&content);
    free(prompt.ids);
    return status;
}

static fb_status converse(const cli_asking *asking, fb_engine *engine, history *past, fb_error *err)
{
    bool interactive = isatty(STDIN_FILENO);
    size_t opening = asking->system != NULL;
    fb_status status = FB_OK;
    fb_buffer line = {0};

    if (asking->system)
        FB_TRY(remember_text(past, FB_ROLE_SYSTEM, fb_text_of(asking->system), err));
    if (interactive)
        cli_log(NULL, "Ctrl-C stops an answer, /clear starts again, and Ctrl-D leaves.");
    for (bool more = true; status == FB_OK && !cli_signal && more;) {
        size_t before = past->count;

        status = read_line(&line, &more, err);
        if (status != FB_OK)
            break;

        fb_text said = fb_text_in(&line);

        status = fb_text_skip_mark(&said.data, &said.length, err);
        if (fb_text_equal(said, fb_text_of("/clear")))
            forget_from(past, opening);
        else if (status == FB_OK && said.length > 0)
            status = take_turn(asking, engine, past, said, err);
        if (interactive && (status == FB_INVALID || status == FB_TOO_LONG)) {
            cli_report(status, err); /* The conversation goes on without this message. */
            forget_from(past, before);
            status = FB_OK;
        }
        if (interactive && cli_signal == SIGINT)
            cli_signal = 0;
    }
    fb_buffer_free(&line);
    return status;
}

int cli_chat(int argc, char **argv)
{
    static const struct argp_child children[] = {{.argp = &cli_asking_argp}, {0}};
    static const struct argp parser = {
        .children = children, .doc = "Talks with the model. Each line of the input is a message."};
    cli_asking asking = {0};
    history past = {0};
    fb_engine *engine;
    fb_error err;

    setlocale(LC_CTYPE, ""); /* For the line editor. */
    argp_parse(&parser, argc, argv, 0, NULL, &asking);

    fb_status status = cli_open_engine(&asking, &engine, &err);

    if (status == FB_OK)
        status = converse(&asking, engine, &past, &err);
    forget_from(&past, 0);
    free(past.messages);
    fb_engine_close(engine);
    fb_buffer_free(&asking.form.file);
    return status == FB_OK && cli_signal ? CLI_SIGNALLED + cli_signal : cli_report(status, &err);
}
