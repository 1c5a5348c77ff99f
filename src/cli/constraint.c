/* The flags that give an answer its form. */
#include "base/file.h"
#include "cli/cli.h"
#include "grammar/limits.h"
#include "text/utf8.h"

enum { KEY_BASE = 256 }; /* A flag's key is this plus its fb_answer_kind. */

static const struct argp_option flags[] = {
    {"json-schema", KEY_BASE + FB_ANSWER_JSON_SCHEMA, "FILE", 0,
     "The answer is JSON that meets this schema", 0},
    {"regex", KEY_BASE + FB_ANSWER_REGEX, "TEXT", 0,
     "The whole answer matches this regular expression", 0},
    {"ebnf", KEY_BASE + FB_ANSWER_EBNF, "FILE", 0, "The answer follows this GBNF grammar", 0},
    {0},
};

static error_t parse_flag(int key, char *text, struct argp_state *state)
{
    cli_constraint *form = state->input;
    int answer = key - KEY_BASE;
    fb_error err;

    if (answer != FB_ANSWER_JSON_SCHEMA && answer != FB_ANSWER_REGEX && answer != FB_ANSWER_EBNF)
        return ARGP_ERR_UNKNOWN;
    if (form->constraint.answer != FB_ANSWER_FREE)
        argp_error(state, "give only one of --json-schema, --regex and --ebnf");
    if (answer != FB_ANSWER_REGEX &&
        fb_file_read(text, FB_MAX_SOURCE_BYTES, &form->file, &err) != FB_OK)
        argp_failure(state, CLI_BAD_INPUT, 0, "%s", err.message);
    form->constraint.answer = (fb_answer_kind)answer;
    form->constraint.source =
        answer == FB_ANSWER_REGEX ? fb_text_of(text) : fb_text_in(&form->file);
    return 0;
}

const struct argp cli_constraint_argp = {.options = flags, .parser = parse_flag};
