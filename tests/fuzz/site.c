/* A web server that stands in for the hub, or for a vision worker. */
#include <arpa/inet.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "fuzz.h"

static loopback_port port;
static int status;
static site_handler *handle;

/* Requests are small, and come in one piece. The client's close is what ends a connection. */
static void *serve(void *unused)
{
    for (int client; (client = accept(port.listener, NULL, NULL)) >= 0; close(client)) {
        char request[1 << 16] = "";
        fb_buffer reply = {0};

        if (read(client, request, sizeof request - 1) <= 0)
            continue;
        fb_buffer_printf(&reply, "HTTP/1.0 %d Fuzzed\r\n", status);
        handle(request, &reply);
        send(client, reply.data, reply.length, MSG_NOSIGNAL);
        fb_buffer_free(&reply);
        shutdown(client, SHUT_WR);
        while (read(client, request, sizeof request) > 0)
            continue;
    }
    return unused;
}

loopback_port open_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address;
    loopback_port opened = {.listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};

    require(bind(opened.listener, (struct sockaddr *)&address, length) == 0 &&
            listen(opened.listener, 16) == 0 &&
            getsockname(opened.listener, (struct sockaddr *)&address, &length) == 0 &&
            setenv("no_proxy", "*", 1) == 0);
    snprintf(opened.url, sizeof opened.url, "http://127.0.0.1:%d", ntohs(address.sin_port));
    return opened;
}

const char *open_site(int http_status, site_handler *handler)
{
    pthread_t thread;

    status = http_status;
    handle = handler;
    port = open_port();
    require(pthread_create(&thread, NULL, serve, NULL) == 0);
    return port.url;
}
