/* A call ties an HTTP request to its exchange. Either may end first: the client can leave while
 * the engine works, and a reply can wait to be read. The call keeps its place in the queue until
 * both have ended, and so the queue's limits bound all the memory that requests hold. */
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/system.h"
#include "server/state.h"

enum { BACKLOG_LIMIT_BYTES = 8 << 20, CLIENT_LEFT = 499 };

struct fb_call {
    fb_server *server;
    struct evhttp_request *request; /* NULL once the reply is out, or the client has left. */
    fb_exchange *exchange;          /* NULL once it is done. */
    char path[32];
    double arrival, kept_up; /* When the client was last within the limit of its backlog. */
    size_t body_bytes;
    bool streaming, wrote;
    LIST_ENTRY(fb_call) link;
};

static size_t unsent_bytes(const fb_call *call)
{
    return evbuffer_get_length(bufferevent_get_output(fb_socket_of(call->request)));
}

static void release_if_over(fb_call *call)
{
    fb_server *server = call->server;

    if (call->request || call->exchange)
        return;
    LIST_REMOVE(call, link);
    server->call_count--;
    server->held_bytes -= call->body_bytes;
    free(call);
    if (server->phase != FB_SERVING && server->call_count == 0)
        event_base_loopbreak(server->base);
}

void fb_call_abandon(fb_call *call)
{
    if (!evhttp_request_get_connection(call->request)) /* evhttp has left it to us. */
        evhttp_request_free(call->request);
    call->request = NULL;
    call->server->abandoned++;
    if (call->exchange)
        fb_exchange_cancel(call->exchange);
    release_if_over(call);
}

static void on_complete(struct evhttp_request *request, void *argument)
{
    fb_call *call = argument;
    struct timeval timeout = fb_timeval(call->server->options.client_timeout_seconds);

    fb_connection_attend(call->server, request, NULL);
    bufferevent_set_timeouts(fb_socket_of(request), &timeout, &timeout);
    call->request = NULL;
    release_if_over(call);
}

/* evhttp stops reading after a request, and would not see its client leave. Read on, with no
 * timeout, and with no callback: evhttp's own exits if a pipelined request comes now. */
static void watch(fb_call *call)
{
    struct bufferevent *socket = fb_socket_of(call->request);
    struct timeval timeout = fb_timeval(call->server->options.client_timeout_seconds);
    bufferevent_data_cb on_write;
    bufferevent_event_cb on_event;
    void *argument;

    bufferevent_getcb(socket, NULL, &on_write, &on_event, &argument);
    bufferevent_setcb(socket, NULL, on_write, on_event, argument);
    bufferevent_set_timeouts(socket, NULL, &timeout);
    bufferevent_enable(socket, EV_READ);
    fb_connection_attend(call->server, call->request, call);
    evhttp_request_set_on_complete_cb(call->request, on_complete, call);
}

static fb_fault check_room(const fb_server *server)
{
    const fb_plan *plan = &fb_engine_info(server->engine)->plan;
    size_t most = (size_t)plan->ranks * plan->max_num_seqs + (size_t)server->options.max_waiting;

    if (server->phase != FB_SERVING)
        return fb_fault_of(503, "the server is shutting down");
    if (server->call_count >= most)
        return fb_fault_of(429, "the server's queue is full, with %zu requests; try again shortly",
                           server->call_count);
    return (fb_fault){0};
}

typedef struct {
    fb_task task;
    fb_exchange *exchange;
    size_t length;
    char body[];
} start_task;

static void start(fb_task *task, int worker)
{
    start_task *self = (start_task *)task;

    (void)worker;
    fb_exchange_start_text(self->exchange, (fb_text){self->body, self->length});
    free(self);
}

/* Takes the bytes out of `body`. False without memory, and then the exchange is not started. */
static bool start_on_worker(fb_server *server, fb_exchange *exchange, struct evbuffer *body)
{
    size_t length = evbuffer_get_length(body);
    start_task *added = malloc(sizeof *added + length);

    if (!added)
        return false;
    *added = (start_task){{.run = start}, exchange, length};
    evbuffer_remove(body, added->body, length);
    fb_workers_add(server->workers, &added->task);
    return true;
}

void fb_call_accept(fb_server *server, struct evhttp_request *request, const fb_api *api,
                    const char *path)
{
    struct evbuffer *body = evhttp_request_get_input_buffer(request);
    size_t body_bytes = evbuffer_get_length(body);
    fb_fault fault = check_room(server);
    bool room = !fault.http_status && fb_connection_attend(server, request, NULL);
    fb_call *call = room ? malloc(sizeof *call) : NULL;
    fb_exchange *exchange = call ? fb_exchange_create(server->service, api, call) : NULL;

    if (!exchange || !start_on_worker(server, exchange, body)) {
        fb_exchange_free(exchange);
        free(call);
        server->refused++;
        fb_send_fault(request, api,
                      fault.http_status ? fault : fb_fault_of(503, "no memory for the request"));
        return;
    }
    *call = (fb_call){.server = server,
                      .request = request,
                      .exchange = exchange,
                      .arrival = fb_system_seconds(),
                      .body_bytes = body_bytes};
    snprintf(call->path, sizeof call->path, "%s", path);
    LIST_INSERT_HEAD(&server->calls, call, link);
    server->call_count++;
    server->held_bytes += body_bytes;
    watch(call);
}

/* Returns false if the client has to be dropped. Each write restarts libevent's timeout, so that
 * would never catch one who has stopped reading a stream that goes on. */
static bool send_events(fb_call *call, const fb_buffer *events)
{
    struct evbuffer *chunk = evhttp_request_get_output_buffer(call->request);
    struct evkeyvalq *headers = evhttp_request_get_output_headers(call->request);
    double now = fb_system_seconds();

    if (!call->streaming) {
        evhttp_add_header(headers, "Content-Type", "text/event-stream; charset=utf-8");
        evhttp_add_header(headers, "Cache-Control", "no-cache");
        evhttp_add_header(headers, "X-Accel-Buffering", "no");
        evhttp_send_reply_start(call->request, 200, NULL);
        call->streaming = true;
    }
    if (unsent_bytes(call) <= BACKLOG_LIMIT_BYTES)
        call->kept_up = now;
    if (events->failed || now - call->kept_up > call->server->options.client_timeout_seconds ||
        (events->length && evbuffer_add(chunk, events->data, events->length) != 0))
        return false;
    evhttp_send_reply_chunk(call->request, chunk);
    call->wrote = true;
    return true;
}

/* A client's error may quote its request, so only the server's own is spelled out. */
static void log_call(const fb_call *call, const fb_outcome *outcome)
{
    int status = !call->request ? CLIENT_LEFT : outcome->fault ? outcome->fault->http_status : 200;

    if (status >= 500)
        fb_server_log(call->server, "%s %d %s: %s", call->path, status, outcome->id,
                      outcome->fault->error.message);
    else if (!call->server->options.quiet)
        fb_server_log(call->server,
                      "%s %d %s: %" PRId64 " prompt tokens, %" PRId64 " cached, %" PRId64
                      " generated, %.3f s",
                      call->path, status, outcome->id, outcome->prompt_tokens,
                      outcome->cached_tokens, outcome->completion_tokens,
                      fb_system_seconds() - call->arrival);
}

static void finish(fb_call *call)
{
    fb_exchange *exchange = call->exchange;
    fb_outcome outcome = fb_exchange_outcome(exchange);
    fb_buffer body = {0};

    log_call(call, &outcome);
    call->exchange = NULL;
    if (!call->request) {
        release_if_over(call);
    } else if (call->streaming) {
        evhttp_send_reply_end(call->request);
    } else {
        fb_exchange_write_reply(exchange, &body);
        fb_send(call->request, outcome.fault ? outcome.fault->http_status : 200, "application/json",
                &body);
    }
    fb_exchange_free(exchange);
}

void fb_calls_take_news(fb_server *server)
{
    for (fb_news news; fb_service_next(server->service, &news); fb_buffer_free(&news.events)) {
        fb_call *call = news.user;

        if (call->request && news.streaming && !send_events(call, &news.events))
            evhttp_connection_free(evhttp_request_get_connection(call->request));
        if (news.done)
            finish(call);
    }
}

void fb_calls_heartbeat(fb_server *server)
{
    for (fb_call *call = LIST_FIRST(&server->calls); call; call = LIST_NEXT(call, link)) {
        if (call->request && call->exchange && !call->wrote && unsent_bytes(call) == 0)
            fb_exchange_heartbeat(call->exchange);
        call->wrote = false;
    }
}

void fb_calls_cancel(fb_server *server)
{
    for (fb_call *call = LIST_FIRST(&server->calls); call; call = LIST_NEXT(call, link))
        if (call->exchange)
            fb_exchange_cancel(call->exchange);
}

void fb_calls_drop(fb_server *server)
{
    for (fb_call *call = LIST_FIRST(&server->calls), *next; call; call = next) {
        next = LIST_NEXT(call, link);
        free(call);
    }
}
