/* Who may call the server. */
#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <string.h>

#include "base/hash.h"
#include "server/state.h"

static const char *header(struct evhttp_request *request, const char *name)
{
    return evhttp_find_header(evhttp_request_get_input_headers(request), name);
}

static bool lists(fb_names names, const char *name)
{
    for (size_t i = 0; i < names.count; i++)
        if (strcasecmp(names.items[i], name) == 0 || strcmp(names.items[i], "*") == 0)
            return true;
    return false;
}

/* A page can point a name of its own at this machine, and then counts as the same origin. */
static bool is_own_host(const fb_server *server, const char *host)
{
    return !host || host[0] == '[' || inet_pton(AF_INET, host, &(struct in_addr){0}) == 1 ||
           strcasecmp(host, "localhost") == 0 || strcasecmp(host, server->options.host) == 0 ||
           lists(server->options.hosts, host);
}

fb_fault fb_check_origin(const fb_server *server, struct evhttp_request *request)
{
    struct evkeyvalq *reply = evhttp_request_get_output_headers(request);
    const char *origin = header(request, "Origin");
    const char *wanted = header(request, "Access-Control-Request-Headers");

    if (server->on_loopback && !is_own_host(server, evhttp_request_get_host(request)))
        return fb_fault_of(403, "the Host header names another machine; if a proxy forwards to "
                                "this server, list that name in --allowed-hosts");
    if (!origin)
        return (fb_fault){0};
    if (!lists(server->options.origins, origin))
        return fb_fault_of(403, "a web page may call this server only if --allowed-origins lists "
                                "its origin");
    evhttp_add_header(reply, "Access-Control-Allow-Origin", origin);
    evhttp_add_header(reply, "Vary", "Origin");
    if (wanted)
        evhttp_add_header(reply, "Access-Control-Allow-Headers", wanted);
    return (fb_fault){0};
}

/* Digests are compared, so that the time taken says nothing of a key or its length. */
static bool is_key(fb_names keys, const char *given)
{
    fb_digest digest = fb_sha256_of(given, strlen(given));
    bool found = false;

    for (size_t i = 0; i < keys.count; i++) {
        fb_digest key = fb_sha256_of(keys.items[i], strlen(keys.items[i]));

        found |= CRYPTO_memcmp(&key, &digest, sizeof key) == 0;
    }
    return found;
}

fb_fault fb_check_key(const fb_server *server, struct evhttp_request *request)
{
    static const char scheme[] = "Bearer ";
    const char *bearer = header(request, "Authorization"), *plain = header(request, "x-api-key");
    fb_names keys = server->options.api_keys;

    if (!keys.count || (plain && is_key(keys, plain)) ||
        (bearer && strncasecmp(bearer, scheme, strlen(scheme)) == 0 &&
         is_key(keys, bearer + strlen(scheme))))
        return (fb_fault){0};
    evhttp_add_header(evhttp_request_get_output_headers(request), "WWW-Authenticate", "Bearer");
    return fb_fault_of(401, "the API key is %s; send it as a Bearer token or in x-api-key",
                       bearer || plain ? "wrong" : "missing");
}
