/* finback pull: downloads a model. */
#include <stdio.h>
#include <stdlib.h>

#include "cli/cli.h"

static error_t parse_flag(int key, char *text, struct argp_state *state)
{
    return cli_take_model(key, text, state, state->input);
}

int cli_pull(int argc, char **argv)
{
    static const struct argp_child children[] = {{.argp = &cli_model_argp}, {0}};
    static const struct argp parser = {
        .parser = parse_flag,
        .children = children,
        .args_doc = "[MODEL]",
        .doc = "Downloads a model into the Hugging Face cache, and prints its folder."};
    fb_options options = {0};
    char *folder = NULL;
    fb_error err;

    argp_parse(&parser, argc, argv, 0, NULL, &options);

    fb_status status = fb_pull(&options, &folder, &err);

    if (status == FB_OK)
        puts(folder);
    free(folder);
    return cli_report(status, &err);
}
