/* finback serve: the HTTP server. */
#include <errno.h>
#include <malloc.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

#include "base/path.h"
#include "cli/cli.h"
#include "server/server.h"

enum {
    HOST = 256,
    PORT,
    API_KEY,
    MODEL_NAME,
    ORIGINS,
    HOSTS,
    MEDIA_HOSTS,
    MEDIA_FOLDER,
    MAX_WAITING,
    HEARTBEAT,
    CLIENT_TIMEOUT,
    SHUTDOWN_TIMEOUT,
    QUIET,
};

typedef struct {
    fb_options engine;
    cli_defaults defaults;
    fb_server_options server;
    cli_list keys, names, origins, hosts, media_hosts;
    fb_path media_folder;
} arguments;

static const struct argp_option flags[] = {
    {"host", HOST, "ADDRESS", 0, "Where to listen (127.0.0.1)", 0},
    {"port", PORT, "PORT", 0, "0 takes a free one (8000)", 0},
    {"api-key", API_KEY, "KEY,...", 0, "Ask clients for one of these ($FINBACK_API_KEY)", 0},
    {"served-model-name", MODEL_NAME, "NAME,...", 0,
     "The names that requests may use (the model's)", 0},
    {"allowed-origins", ORIGINS, "ORIGIN,...", 0, "The web pages that may call (none)", 0},
    {"allowed-hosts", HOSTS, "NAME,...", 0, "Names that a proxy uses for a server on loopback", 0},
    {"allowed-media-domains", MEDIA_HOSTS, "HOST[:PORT],...", 0,
     "Where images may be fetched from (nowhere)", 0},
    {"allowed-local-media-path", MEDIA_FOLDER, "FOLDER", 0,
     "Where file:// URLs may read images (nowhere)", 0},
    {"max-waiting-requests", MAX_WAITING, "N", 0, "Accepted beyond --max-num-seqs (1024)", 0},
    {"heartbeat-interval", HEARTBEAT, "SECONDS", 0, "The longest silence in a stream (10)", 0},
    {"client-timeout", CLIENT_TIMEOUT, "SECONDS", 0,
     "Drop a client that neither sends nor reads for this long (120)", 0},
    {"shutdown-timeout", SHUTDOWN_TIMEOUT, "SECONDS", 0,
     "How long requests have to finish after a signal (300)", 0},
    {"quiet", QUIET, NULL, 0, "Log no line for each request", 0},
    {0},
};

static void settle(arguments *given, struct argp_state *state)
{
    fb_server_options *server = &given->server;
    char *keys = getenv("FINBACK_API_KEY");

    if (!given->keys.count && keys)
        cli_list_add(state, "FINBACK_API_KEY", keys, &given->keys);
    if (!given->names.count)
        given->names.items[given->names.count++] = given->engine.model;
    given->engine.vision_api_key = given->keys.count ? given->keys.items[0] : NULL;
    server->api_keys = (fb_names){given->keys.items, given->keys.count};
    server->origins = (fb_names){given->origins.items, given->origins.count};
    server->hosts = (fb_names){given->hosts.items, given->hosts.count};
    server->service = (fb_service_options){.model_names = given->names.items,
                                           .model_name_count = given->names.count,
                                           .max_tokens = given->defaults.max_tokens,
                                           .effort = given->defaults.effort};
    server->service.media =
        (fb_media_places){*given->media_folder.text ? given->media_folder.text : NULL,
                          given->media_hosts.items, given->media_hosts.count};
}

static error_t parse_flag(int key, char *text, struct argp_state *state)
{
    arguments *given = state->input;
    fb_server_options *server = &given->server;

    switch (key) {
    case ARGP_KEY_INIT:
        state->child_inputs[1] = &given->defaults;
        return cli_take_model(key, text, state, &given->engine);
    case HOST:
        server->host = text;
        break;
    case PORT:
        server->port = cli_integer(state, "--port", text, 0, 65535);
        break;
    case API_KEY:
        cli_list_add(state, "--api-key", text, &given->keys);
        break;
    case MODEL_NAME:
        cli_list_add(state, "--served-model-name", text, &given->names);
        /* vLLM's flag takes all the words that follow it. */
        while (state->next < state->argc && state->argv[state->next][0] != '-')
            cli_list_add(state, "--served-model-name", state->argv[state->next++], &given->names);
        break;
    case ORIGINS:
        cli_list_add(state, "--allowed-origins", text, &given->origins);
        break;
    case HOSTS:
        cli_list_add(state, "--allowed-hosts", text, &given->hosts);
        break;
    case MEDIA_HOSTS:
        cli_list_add(state, "--allowed-media-domains", text, &given->media_hosts);
        break;
    case MEDIA_FOLDER:
        if (!realpath(text, given->media_folder.text))
            argp_failure(state, CLI_BAD_INPUT, errno, "--allowed-local-media-path: %s", text);
        break;
    case MAX_WAITING:
        server->max_waiting = cli_integer(state, "--max-waiting-requests", text, 0, 1 << 20);
        break;
    case HEARTBEAT:
        server->heartbeat_seconds = cli_real(state, "--heartbeat-interval", text, 0.01, 3600);
        break;
    case CLIENT_TIMEOUT:
        server->client_timeout_seconds = cli_real(state, "--client-timeout", text, 0.1, 86400);
        break;
    case SHUTDOWN_TIMEOUT:
        server->shutdown_seconds = cli_real(state, "--shutdown-timeout", text, 0, 86400);
        break;
    case QUIET:
        server->quiet = true;
        break;
    case ARGP_KEY_END:
        settle(given, state);
        break;
    default:
        return cli_take_model(key, text, state, &given->engine);
    }
    return 0;
}

/* Each client takes a descriptor, and the usual soft limit is 1,024. */
static void raise_descriptor_limit(void)
{
    struct rlimit limit;

    if (getrlimit(RLIMIT_NOFILE, &limit) == 0) {
        limit.rlim_cur = limit.rlim_max;
        setrlimit(RLIMIT_NOFILE, &limit);
    }
}

/* Left to itself, malloc raises both thresholds to the largest block yet freed, and every thread
 * then keeps the memory of the largest requests that it has seen. */
static void give_large_blocks_back(void)
{
    mallopt(M_MMAP_THRESHOLD, 2 << 20);
    mallopt(M_TRIM_THRESHOLD, 4 << 20);
}

int cli_serve(int argc, char **argv)
{
    static const struct argp parser = {
        .options = flags,
        .parser = parse_flag,
        .children = cli_service_children,
        .args_doc = "[MODEL]",
        .doc = "Serves OpenAI's and Anthropic's APIs over HTTP.\v"
               "SIGTERM or Ctrl-C lets accepted requests finish, and a second one cancels them."};
    arguments given = {.server = {.host = "127.0.0.1",
                                  .port = 8000,
                                  .max_waiting = 1024,
                                  .heartbeat_seconds = 10,
                                  .client_timeout_seconds = 120,
                                  .shutdown_seconds = 300,
                                  .log = cli_log}};
    fb_engine *engine = NULL;
    fb_server *server;
    fb_error err;

    argp_parse(&parser, argc, argv, 0, NULL, &given);
    signal(SIGPIPE, SIG_IGN);
    raise_descriptor_limit();
    give_large_blocks_back();

    fb_status status = fb_server_open(&given.server, &server, &err);

    if (status == FB_OK)
        status = fb_engine_open(&given.engine, &engine, &err);
    if (status == FB_OK)
        status = fb_server_run(server, engine, &err);
    fb_server_close(server);
    fb_engine_close(engine);
    return cli_report(status, &err);
}
