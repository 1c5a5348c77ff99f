/* A real Valkey or Redis server, on a free port of the loopback interface. */
#pragma once

#include <hiredis/hiredis.h>

#include "base/path.h"

typedef struct {
    pid_t pid;
    int port;
    fb_path address;
    redisContext *admin;
} test_server;

extern test_server server;

/* As cmocka's set-up and tear-down. The state is the server's address. */
int server_set_up(void **state);
int server_tear_down(void **state);

void kill_server(void);
void start_server(void); /* Again, on the same port, and empty. */

void command(const char *format, ...);
