/* Sends each request where it belongs, and answers those that need no model. */
#include <event2/buffer.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "protocol/emit.h"
#include "server/state.h"

#define JSON "application/json"
#define MODELS "/v1/models"

void fb_send(struct evhttp_request *request, int status, const char *type, fb_buffer *body)
{
    struct evkeyvalq *headers = evhttp_request_get_output_headers(request);

    evhttp_add_header(headers, "Content-Type", type);
    if (status == 429 || status == 503)
        evhttp_add_header(headers, "Retry-After", "1");
    if (body->failed ||
        (body->length && evhttp_request_get_command(request) != EVHTTP_REQ_HEAD &&
         evbuffer_add(evhttp_request_get_output_buffer(request), body->data, body->length) != 0))
        status = 500;
    evhttp_send_reply(request, status, status == 429 ? "Too Many Requests" : NULL, NULL);
    fb_buffer_free(body);
}

void fb_send_fault(struct evhttp_request *request, const fb_api *api, fb_fault fault)
{
    fb_buffer body = {0};

    if (!api && evhttp_find_header(evhttp_request_get_input_headers(request), "anthropic-version"))
        api = fb_api_at("/v1/messages");
    fb_fault_write(&fault, api, &body);
    fb_send(request, fault.http_status, JSON, &body);
}

/* With the members of both vendors, as their clients ask at the same path. */
static void emit_model(const fb_server *server, const char *name, fb_buffer *out)
{
    int32_t context = fb_engine_info(server->engine)->plan.max_model_len;
    char date[32];

    strftime(date, sizeof date, "%FT%TZ", gmtime_r(&(time_t){server->started}, &(struct tm){0}));
    fb_emit(out,
            "{'id':%s,'object':'model','created':%l,'owned_by':'finback','max_model_len':%d,"
            "'type':'model','display_name':%s,'created_at':%s,'lifecycle':'active',"
            "'max_input_tokens':%d}",
            name, server->started, context, name, date, context);
}

static void list_models(const fb_server *server, struct evhttp_request *request)
{
    const fb_service_options *served = &server->options.service;
    fb_buffer body = {0};

    fb_emit(&body, "{'object':'list','has_more':false,'first_id':%s,'last_id':%s,'data':[",
            served->model_names[0], served->model_names[served->model_name_count - 1]);
    for (size_t i = 0; i < served->model_name_count; i++) {
        fb_emit(&body, "%,", i);
        emit_model(server, served->model_names[i], &body);
    }
    fb_emit(&body, "]}");
    fb_send(request, 200, JSON, &body);
}

static void show_model(const fb_server *server, struct evhttp_request *request, const char *escaped)
{
    const fb_service_options *served = &server->options.service;
    char *name = evhttp_uridecode(escaped, false, NULL);
    fb_fault fault = fb_fault_of(404, "no such model is served here; " MODELS " lists them");
    fb_buffer body = {0};

    for (size_t i = 0; name && i < served->model_name_count && !body.length; i++)
        if (strcmp(name, served->model_names[i]) == 0)
            emit_model(server, name, &body);
    free(name);
    fault.code = "model_not_found";
    if (body.length)
        fb_send(request, 200, JSON, &body);
    else
        fb_send_fault(request, NULL, fault);
}

/* For probes and scrapers, which have no key. Returns false if the path is none of these. */
static bool serve_status(fb_server *server, struct evhttp_request *request, const char *path)
{
    const fb_info *info = fb_engine_info(server->engine);
    bool serving = server->phase == FB_SERVING;
    fb_buffer body = {0};

    if (strcmp(path, "/health") == 0) {
        fb_emit(&body, "{'status':%s}", serving ? "ok" : "draining");
        fb_send(request, serving ? 200 : 503, JSON, &body);
    } else if (strcmp(path, "/version") == 0) {
        fb_emit(&body, "{'version':%s,'numerics':%s,'store_id':%s}", FB_VERSION, info->numerics,
                *info->store_id ? info->store_id : NULL);
        fb_send(request, 200, JSON, &body);
    } else if (strcmp(path, "/metrics") == 0) {
        fb_write_metrics(server, &body);
        fb_send(request, 200, "text/plain; version=0.0.4; charset=utf-8", &body);
    } else {
        return false;
    }
    return true;
}

static fb_fault check_post(struct evhttp_request *request)
{
    const char *encoding =
        evhttp_find_header(evhttp_request_get_input_headers(request), "Content-Encoding");

    if (evhttp_request_get_command(request) != EVHTTP_REQ_POST) {
        evhttp_add_header(evhttp_request_get_output_headers(request), "Allow", "POST");
        return fb_fault_of(405, "this path takes a POST");
    }
    if (encoding && strcasecmp(encoding, "identity") != 0)
        return fb_fault_of(415, "Content-Encoding is not supported; send the JSON as it is");
    return (fb_fault){0};
}

void fb_route(struct evhttp_request *request, void *argument)
{
    fb_server *server = argument;
    const char *named = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    const char *path = named ? named : "";
    enum evhttp_cmd_type method = evhttp_request_get_command(request);
    bool reading = method == EVHTTP_REQ_GET || method == EVHTTP_REQ_HEAD;
    const fb_api *api = fb_api_served_at(server->engine, path);
    fb_fault fault = fb_check_origin(server, request);

    if (!fault.http_status) {
        if (method == EVHTTP_REQ_OPTIONS) { /* A browser asks before it sends a key. */
            evhttp_send_reply(request, 204, NULL, NULL);
            return;
        }
        if (reading && serve_status(server, request, path))
            return;
        fault = fb_check_key(server, request);
    }
    if (!fault.http_status && api)
        fault = check_post(request);

    if (fault.http_status)
        fb_send_fault(request, api, fault);
    else if (api)
        fb_call_accept(server, request, api, path);
    else if (reading && strcmp(path, MODELS) == 0)
        list_models(server, request);
    else if (reading && fb_text_starts_with(fb_text_of(path), MODELS "/"))
        show_model(server, request, path + strlen(MODELS "/"));
    else
        fb_send_fault(request, NULL,
                      fb_fault_of(404,
                                  "nothing is served at %.100s; the APIs are /v1/chat/completions, "
                                  "/v1/completions, /v1/responses and /v1/messages",
                                  path));
}
