/* The program: picks a command. */
#include <errno.h>
#include <stdio.h>
#include <string.h>

#include "cli/cli.h"

typedef struct {
    const char *name, *summary;
    int (*run)(int argc, char **argv);
} command;

static const command commands[] = {
    {"generate", "Stream one answer", cli_generate},
    {"chat", "Talk with a model in the terminal", cli_chat},
    {"batch", "Answer a file of requests", cli_batch},
    {"serve", "Serve OpenAI's and Anthropic's APIs", cli_serve},
    {"tokenize", "Turn text into token ids, and back", cli_tokenize},
    {"pull", "Download a model", cli_pull},
    {"plan", "Show where a model would go, and whether it fits", cli_plan},
    {"grammar", "Compile a constraint, and try a text against it", cli_grammar},
    {"bench", "Time decoding, prefill, speculation and the cache", cli_bench},
    {0},
};

const char *argp_program_version = "finback " FB_VERSION;

static void print_usage(FILE *out)
{
    fputs("Usage: finback COMMAND [OPTION...]\n"
          "An inference engine for DeepSeek-V4.1-Flash.\n\n",
          out);
    for (const command *each = commands; each->name; each++)
        fprintf(out, "  %-10s%s\n", each->name, each->summary);
    fputs("\n`finback COMMAND --help` lists a command's options.\n", out);
}

static int run(const command *chosen, int argc, char **argv)
{
    static char name[32]; /* What argp calls the program in its messages. */
    int status;

    snprintf(name, sizeof name, "finback %s", chosen->name);
    argv[0] = name;
    argp_err_exit_status = CLI_BAD_INPUT;
    status = chosen->run(argc, argv);
    if ((fflush(stdout) != 0 || ferror(stdout)) && status == 0) {
        fprintf(stderr, "finback: standard output: %s\n", strerror(errno));
        status = CLI_FAILED;
    }
    return status;
}

int main(int argc, char **argv)
{
    if (argc < 2) {
        print_usage(stderr);
        return CLI_BAD_INPUT;
    }
    for (const command *each = commands; each->name; each++)
        if (strcmp(argv[1], each->name) == 0)
            return run(each, argc - 1, argv + 1);

    if (!strcmp(argv[1], "--help") || !strcmp(argv[1], "-h") || !strcmp(argv[1], "help")) {
        print_usage(stdout);
        return 0;
    }
    if (!strcmp(argv[1], "--version") || !strcmp(argv[1], "-V")) {
        puts(argp_program_version);
        return 0;
    }
    fprintf(stderr, "finback: \"%s\" is not a command\n", argv[1]);
    print_usage(stderr);
    return CLI_BAD_INPUT;
}
