#include "store/server.h"

#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include "check.h"

#define PASSWORD "p@ss word"
#define POLL_US 10000
#define MAX_POLLS 2000

test_server server;

static int free_port(void)
{
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    socklen_t length = sizeof address;

    assert_int_equal(bind(fd, (struct sockaddr *)&address, length), 0);
    assert_int_equal(getsockname(fd, (struct sockaddr *)&address, &length), 0);
    close(fd);
    return ntohs(address.sin_port);
}

void command(const char *format, ...)
{
    redisReply *reply;
    va_list args;

    va_start(args, format);
    reply = redisvCommand(server.admin, format, args);
    va_end(args);
    assert_true(reply && reply->type != REDIS_REPLY_ERROR);
    freeReplyObject(reply);
}

void start_server(void)
{
    char port[16];

    snprintf(port, sizeof port, "%d", server.port);
    server.pid = fork();
    assert_true(server.pid >= 0);
    if (server.pid == 0) {
        char *arguments[] = {"redis-server", "--bind",    "127.0.0.1", "--port",
                             port,           "--save",    "",          "--requirepass",
                             PASSWORD,       "--logfile", "/dev/null", NULL};

        prctl(PR_SET_PDEATHSIG, SIGKILL);
        execvp("valkey-server", arguments);
        execvp("redis-server", arguments);
        _exit(1);
    }
    for (int i = 0; (server.admin = redisConnect("127.0.0.1", server.port))->err; i++) {
        redisFree(server.admin);
        if (i == MAX_POLLS || waitpid(server.pid, NULL, WNOHANG))
            fail_msg("%s", "neither valkey-server nor redis-server started");
        usleep(POLL_US);
    }
    command("AUTH %s", PASSWORD);
}

void kill_server(void)
{
    redisFree(server.admin);
    kill(server.pid, SIGKILL);
    waitpid(server.pid, NULL, 0);
}

int server_set_up(void **state)
{
    server.port = free_port();
    start_server();
    *state = server.address.text;
    return fb_path_format(&server.address, NULL, "redis://:p%%40ss%%20word@127.0.0.1:%d",
                          server.port);
}

int server_tear_down(void **state)
{
    (void)state;
    kill_server();
    return 0;
}
