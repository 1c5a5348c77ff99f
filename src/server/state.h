/* What the server's files share. All of it belongs to the event loop's thread. */
#pragma once

#include <event2/http.h>
#include <sys/queue.h>

#include "server/server.h"
#include "server/workers.h"

typedef struct fb_call fb_call;

struct fb_server {
    fb_server_options options;
    struct event_base *base;
    struct evhttp *http;
    char url[128];
    bool on_loopback;

    fb_engine *engine;
    fb_service *service;
    fb_workers *workers;
    int64_t started;
    struct event *deadline; /* Of the shutdown. */
    enum { FB_SERVING, FB_DRAINING, FB_CANCELLING } phase;

    LIST_HEAD(, fb_call) calls;
    size_t call_count, body_bytes;
    uint64_t refused, abandoned;
};

/* ---- server.c ---- */

void fb_server_log(const fb_server *server, const char *format, ...)
    __attribute__((format(printf, 2, 3)));
struct timeval fb_timeval(double seconds);

/* ---- routes.c ---- */

void fb_route(struct evhttp_request *request, void *argument); /* The argument is the server. */

/* Each ends the request. The first frees `body`. */
void fb_send(struct evhttp_request *request, int status, const char *type, fb_buffer *body);
void fb_send_fault(struct evhttp_request *request, const fb_api *api, fb_fault fault);

/* ---- access.c: each returns a fault whose status is 0 if the request may pass ---- */

/* Keeps web pages out. For a page that is allowed, adds the headers that tell its browser so. */
fb_fault fb_check_origin(const fb_server *server, struct evhttp_request *request);
fb_fault fb_check_key(const fb_server *server, struct evhttp_request *request);

/* ---- calls.c ---- */

/* Refuses the request if there is no room, or else sees it through. */
void fb_call_accept(fb_server *server, struct evhttp_request *request, const fb_api *api,
                    const char *path);

void fb_calls_take_news(fb_server *server);
void fb_calls_heartbeat(fb_server *server); /* To each stream that was silent since the last. */
void fb_calls_cancel(fb_server *server);
void fb_calls_drop(fb_server *server); /* Once the connections have closed. */

/* ---- metrics.c ---- */

void fb_write_metrics(fb_server *server, fb_buffer *out);
