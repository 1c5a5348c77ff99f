/* finback grammar: compiles a constraint, and tries a text against it. */
#include <stdio.h>
#include <string.h>

#include "base/error.h"
#include "base/file.h"
#include "cli/cli.h"
#include "grammar/grammar.h"
#include "text/utf8.h"

enum { CHECK = 256, CHECK_LIMIT_BYTES = 64 << 20 };

typedef struct {
    cli_constraint form;
    const char *check;
} arguments;

static error_t parse_flag(int key, char *text, struct argp_state *state)
{
    arguments *given = state->input;

    if (key == ARGP_KEY_INIT)
        state->child_inputs[0] = &given->form;
    else if (key == CHECK)
        given->check = text;
    else if (key != ARGP_KEY_END)
        return ARGP_ERR_UNKNOWN;
    else if (given->form.constraint.answer == FB_ANSWER_FREE)
        argp_error(state, "give one of --json-schema, --regex and --ebnf");
    return 0;
}

static bool is_json_space(int32_t code)
{
    return code == ' ' || code == '\t' || code == '\r' || code == '\n';
}

static fb_status read_text(const char *path, fb_buffer *file, fb_text *text, fb_error *err)
{
    fb_status status;

    FB_TRY(fb_file_read(strcmp(path, "-") ? path : "/dev/stdin", CHECK_LIMIT_BYTES, file, err));
    *text = fb_text_in(file);
    status = fb_text_skip_mark(&text->data, &text->length, err);
    if (status != FB_OK)
        fb_error_prefix(err, "%s", path);
    return status;
}

static void explain_mismatch(const char *path, fb_text text, size_t offset, bool ran_out)
{
    fb_text rest = fb_text_slice(text, offset, text.length);
    fb_text_place place = fb_utf8_place(text, offset);
    const char *cause = "the constraint does not allow this character here";

    if (ran_out)
        cause = "the text ends before the constraint is met";
    else if (fb_text_equal(rest, fb_text_of("\n")) || fb_text_equal(rest, fb_text_of("\r\n")))
        cause = "the file ends in a line break, which the constraint does not allow";
    else if (fb_text_starts_with(rest, "\r\n"))
        cause = "the line ends in CRLF, which the constraint does not allow";
    else if (fb_utf8_valid_length(text) <= offset)
        cause = "the text is not valid UTF-8";
    fprintf(stderr, "finback: %s: line %zu, column %zu: %s\n", path, place.line, place.column,
            cause);
}

static fb_status check(const fb_grammar *grammar, const arguments *given, bool *matches,
                       fb_error *err)
{
    fb_buffer file = {0};
    fb_text text, answer;
    size_t viable_bytes;
    fb_status status = read_text(given->check, &file, &text, err);

    if (status != FB_OK)
        goto done;
    answer = text;
    if (given->form.constraint.answer == FB_ANSWER_JSON_SCHEMA &&
        fb_utf8_valid_length(text) == text.length)
        answer = fb_utf8_trim(text, is_json_space);
    status = fb_grammar_check(grammar, answer, matches, &viable_bytes, err);
    if (status == FB_OK && !*matches)
        explain_mismatch(given->check, text, (size_t)(answer.data - text.data) + viable_bytes,
                         viable_bytes == answer.length);
done:
    fb_buffer_free(&file);
    return status;
}

int cli_grammar(int argc, char **argv)
{
    static const struct argp_option flags[] = {
        {"check", CHECK, "FILE", 0, "Try this text as the answer; - is standard input", 0},
        {0},
    };
    static const struct argp_child children[] = {{.argp = &cli_constraint_argp}, {0}};
    static const struct argp parser = {
        .options = flags,
        .parser = parse_flag,
        .children = children,
        .doc = "Compiles a constraint, with no model.\v"
               "Exits with 0 if it compiles, 2 if it is refused, and 1 if the text given to "
               "--check could not be generated."};
    arguments given = {0};
    fb_grammar *grammar;
    bool matches = true;
    fb_status status;
    fb_error err;

    argp_parse(&parser, argc, argv, 0, NULL, &given);
    status = fb_grammar_compile(&given.form.constraint, &grammar, &err);
    if (status == FB_OK && given.check)
        status = check(grammar, &given, &matches, &err);
    fb_grammar_release(grammar);
    fb_buffer_free(&given.form.file);
    if (cli_report(status, &err) != 0)
        return CLI_BAD_INPUT; /* Even for an unreadable file, as 1 is a verdict on the text. */
    return matches ? 0 : CLI_FAILED;
}
