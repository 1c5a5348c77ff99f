/* Entries as strings on a Valkey or Redis server, which does the evicting. */
#include <curl/curl.h>
#include <errno.h>
#include <hiredis/hiredis.h>
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "store/medium.h"

#define KEY_FORMAT "finback:%s"
#define DEFAULT_PORT 6379
#define TIMEOUT ((struct timeval){.tv_sec = 2})

typedef struct {
    char *host, *user, *password, *path; /* From libcurl; the middle two may be NULL. */
    int port;
    redisContext *link; /* NULL until needed, and after it broke. */
} server;

/* A pipeline: the commands for all of `count` things, then their replies. */
typedef struct {
    size_t count;
    int (*send)(redisContext *link, void *context, size_t i);
    void (*receive)(const redisReply *reply, void *context, size_t i);
    void *context;
} exchange;

typedef struct {
    fb_store_item *items;
    fb_entry_header *headers;
} get_batch;

typedef struct {
    const fb_entry *const *entries;
    bool *written;
} put_batch;

/* Messages name the server by host and port alone, so that no password reaches a log. */
static fb_status complain(const server *peer, fb_status status, const char *cause, fb_error *err)
{
    return fb_fail(err, status, "the store at %s:%d: %s", peer->host, peer->port, cause);
}

static void hang_up(server *peer)
{
    if (peer->link)
        redisFree(peer->link);
    peer->link = NULL;
}

/* Takes the reply to a command that must succeed. */
static fb_status require(const server *peer, redisReply *reply, fb_error *err)
{
    fb_status status = FB_OK;

    if (!reply)
        return complain(peer, FB_IO, peer->link->errstr, err);
    if (reply->type == REDIS_REPLY_ERROR)
        status = complain(peer, FB_IO, reply->str, err);
    freeReplyObject(reply);
    return status;
}

static fb_status greet(server *peer, fb_error *err)
{
    size_t length = strlen(peer->host);
    char *address = *peer->host == '[' ? strndup(peer->host + 1, length - 2) : strdup(peer->host);
    redisContext *link = address ? redisConnectWithTimeout(address, peer->port, TIMEOUT) : NULL;

    free(address);
    peer->link = link;
    if (!link || link->err || redisSetTimeout(link, TIMEOUT) != REDIS_OK)
        return complain(peer, FB_IO, link ? link->errstr : "no memory to connect", err);
    if (peer->password && peer->user && *peer->user)
        FB_TRY(require(peer, redisCommand(link, "AUTH %s %s", peer->user, peer->password), err));
    else if (peer->password)
        FB_TRY(require(peer, redisCommand(link, "AUTH %s", peer->password), err));
    if (peer->path[1])
        FB_TRY(require(peer, redisCommand(link, "SELECT %s", peer->path + 1), err));
    return require(peer, redisCommand(link, "PING"), err);
}

static fb_status redis_connect(void *handle, fb_error *err)
{
    fb_status status;

    hang_up(handle);
    status = greet(handle, err);
    if (status != FB_OK)
        hang_up(handle);
    return status;
}

static fb_status converse(server *peer, const exchange *work, bool *timed_out, fb_error *err)
{
    fb_status status = FB_OK;
    bool linked = true;

    if (!peer->link)
        FB_TRY(redis_connect(peer, err));
    errno = 0;
    for (size_t i = 0; linked && i < work->count; i++)
        linked = work->send(peer->link, work->context, i) == REDIS_OK;
    for (size_t i = 0; linked && i < work->count; i++) {
        redisReply *reply;

        linked = redisGetReply(peer->link, (void **)&reply) == REDIS_OK;
        if (!linked)
            break;
        if (reply->type == REDIS_REPLY_ERROR)
            status = complain(peer, FB_INVALID, reply->str, err);
        else
            work->receive(reply, work->context, i);
        freeReplyObject(reply);
    }
    if (!linked) {
        *timed_out = errno == EAGAIN;
        status = complain(peer, FB_IO, *timed_out ? "no answer in time" : peer->link->errstr, err);
        hang_up(peer);
    }
    return status;
}

/* A connection that lay idle may have been closed since, which says nothing about the server. */
static fb_status run(server *peer, const exchange *work, fb_error *err)
{
    bool was_idle = peer->link != NULL, timed_out = false;
    fb_status status = converse(peer, work, &timed_out, err);

    return status == FB_IO && was_idle && !timed_out ? converse(peer, work, &timed_out, err)
                                                     : status;
}

static int send_get(redisContext *link, void *context, size_t i)
{
    const fb_store_item *item = &((get_batch *)context)->items[i];

    return redisAppendCommand(link, "%s " KEY_FORMAT, item->buffer ? "GET" : "STRLEN",
                              fb_digest_to_hex(&item->key).text);
}

static void receive_get(const redisReply *reply, void *context, size_t i)
{
    const get_batch *batch = context;
    fb_store_item *item = &batch->items[i];
    size_t expected = sizeof(fb_entry) + item->size_bytes;

    if (!item->buffer) {
        item->found = reply->type == REDIS_REPLY_INTEGER && (size_t)reply->integer == expected;
    } else if (reply->type == REDIS_REPLY_STRING && reply->len == expected) {
        memcpy(&batch->headers[i], reply->str, sizeof(fb_entry));
        memcpy(item->buffer, reply->str + sizeof(fb_entry), item->size_bytes);
        item->found = true;
    }
}

static fb_status redis_get(void *handle, fb_store_item *items, fb_entry_header *headers,
                           size_t count, fb_error *err)
{
    return run(handle, &(exchange){count, send_get, receive_get, &(get_batch){items, headers}},
               err);
}

static int send_put(redisContext *link, void *context, size_t i)
{
    const fb_entry *entry = ((put_batch *)context)->entries[i];

    return redisAppendCommand(link, "SET " KEY_FORMAT " %b",
                              fb_digest_to_hex(&entry->header.key).text, entry,
                              sizeof *entry + (size_t)entry->header.size_bytes);
}

static void receive_put(const redisReply *reply, void *context, size_t i)
{
    ((put_batch *)context)->written[i] = reply->type == REDIS_REPLY_STATUS;
}

static fb_status redis_put(void *handle, const fb_entry *const *entries, size_t count,
                           bool *written, fb_error *err)
{
    return run(handle, &(exchange){count, send_put, receive_put, &(put_batch){entries, written}},
               err);
}

static void redis_remove(void *handle, const fb_digest *key)
{
    server *peer = handle;

    if (peer->link &&
        require(peer, redisCommand(peer->link, "DEL " KEY_FORMAT, fb_digest_to_hex(key).text),
                NULL) != FB_OK)
        hang_up(peer);
}

static bool parse_address(server *peer, const char *address)
{
    CURLU *url = curl_url();
    char *port = NULL, *query = NULL;
    bool valid = url && !curl_url_set(url, CURLUPART_URL, address, CURLU_NON_SUPPORT_SCHEME) &&
                 !curl_url_get(url, CURLUPART_HOST, &peer->host, 0) &&
                 !curl_url_get(url, CURLUPART_PATH, &peer->path, 0) &&
                 !peer->path[1 + strspn(peer->path + 1, "0123456789")] &&
                 curl_url_get(url, CURLUPART_QUERY, &query, 0) == CURLUE_NO_QUERY;

    if (valid) {
        curl_url_get(url, CURLUPART_USER, &peer->user, CURLU_URLDECODE);
        curl_url_get(url, CURLUPART_PASSWORD, &peer->password, CURLU_URLDECODE);
        curl_url_get(url, CURLUPART_PORT, &port, 0);
        peer->port = port ? (int)strtol(port, NULL, 10) : DEFAULT_PORT;
    }
    curl_free(port);
    curl_free(query);
    curl_url_cleanup(url);
    return valid;
}

static fb_status redis_open(const fb_store_options *options, void **out, fb_error *err)
{
    const char *address = options->location;

    *out = calloc(1, sizeof(server));
    if (!*out)
        return fb_fail(err, FB_NO_MEMORY, "no memory for the store");
    if (strncmp(address, "redis://", 8) != 0 && strncmp(address, "valkey://", 9) != 0)
        return fb_fail(err, FB_INVALID,
                       "a store cannot be at %.*s://; expected a folder, redis:// or valkey://",
                       (int)strcspn(address, ":"), address);
    if (!parse_address(*out, address))
        return fb_fail(err, FB_INVALID,
                       "the store's address is malformed; expected "
                       "redis://[[user]:password@]host[:port][/database]");
    return FB_OK;
}

static void redis_close(void *handle)
{
    server *peer = handle;

    if (!peer)
        return;
    hang_up(peer);
    curl_free(peer->host);
    curl_free(peer->user);
    curl_free(peer->password);
    curl_free(peer->path);
    free(peer);
}

const fb_medium fb_medium_redis = {.open = redis_open,
                                   .close = redis_close,
                                   .connect = redis_connect,
                                   .get = redis_get,
                                   .put = redis_put,
                                   .remove = redis_remove};
