/* The HTTP server. One thread runs libevent's loop, a few read and tokenize requests, and the
 * service's steps the engine. The process must ignore SIGPIPE. */
#pragma once

#include "protocol/protocol.h"

typedef struct {
    const char *const *items;
    size_t count;
} fb_names;

typedef struct {
    const char *host;
    int port; /* 0 takes a free one. */
    fb_service_options service;

    fb_names api_keys; /* If there are none, none is asked for. */
    fb_names origins;  /* The web pages that may call, or "*". */
    fb_names hosts;    /* What clients of a loopback address may call it, beside localhost. */

    int32_t max_waiting; /* Requests that are accepted beyond max_num_seqs. */
    double heartbeat_seconds, client_timeout_seconds, shutdown_seconds;

    bool quiet; /* Log no line for each request. */
    void (*log)(void *context, const char *line);
    void *context;
} fb_server_options;

typedef struct fb_server fb_server;

/* Takes the address, so that a busy one shows before a model is loaded. The options' strings must
 * outlive *out, which is NULL on failure. */
fb_status fb_server_open(const fb_server_options *options, fb_server **out, fb_error *err);

/* Serves until SIGTERM or SIGINT, and then until accepted requests have finished. A second signal,
 * or shutdown_seconds, cancels them. Fails if the engine does. */
fb_status fb_server_run(fb_server *server, fb_engine *engine, fb_error *err);

void fb_server_close(fb_server *server); /* Before the engine is closed. Accepts NULL. */
