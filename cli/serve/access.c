#include "access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <string.h>

void serve_set_key(serve_access *access, const char *key)
{
    access->has_key = true;
    SHA256((const unsigned char *)key, strlen(key), access->key_digest);
}

/* Digests are compared, so that the time tells neither the key's bytes nor its length. */
static bool holds_key(const serve_access *access, const char *authorization)
{
    static const char SCHEME[] = "Bearer ";
    if (!authorization || strncasecmp(authorization, SCHEME, strlen(SCHEME)) != 0)
        return false;
    serve_access offered;
    serve_set_key(&offered, authorization + strlen(SCHEME));
    return CRYPTO_memcmp(offered.key_digest, access->key_digest, sizeof offered.key_digest) == 0;
}

/* A page can point a name of its own at this machine, but neither an address nor "localhost". */
static bool is_fixed_host(const char *host)
{
    struct in_addr address;
    return !host || host[0] == '[' || inet_pton(AF_INET, host, &address) == 1 ||
           strcasecmp(host, "localhost") == 0;
}

static bool is_json(const char *type)
{
    static const char JSON[] = "application/json";
    return type && strcspn(type, "; \t") == strlen(JSON) && strncasecmp(type, JSON, strlen(JSON)) == 0;
}

bool serve_allow(const serve_access *access, struct evhttp_request *request, serve_error *error)
{
    const struct evkeyvalq *headers = evhttp_request_get_input_headers(request);
    if (access->has_key)
        return holds_key(access, evhttp_find_header(headers, "Authorization")) ||
               serve_fail(error, 401, "invalid_api_key",
                          "the API key is missing or wrong; send it as \"Authorization: Bearer KEY\"");
    if (evhttp_find_header(headers, "Origin"))
        return serve_fail(
            error, 403, NULL,
            "a request with an Origin header comes from a web page; it needs a server with --api-key");
    if (access->on_loopback && !is_fixed_host(evhttp_request_get_host(request)))
        return serve_fail(error, 403, NULL,
                          "the Host header must be localhost or an address, unless the server has --api-key");
    if (evhttp_request_get_command(request) == EVHTTP_REQ_POST &&
        !is_json(evhttp_find_header(headers, "Content-Type")))
        return serve_fail(error, 415, NULL, "send the header \"Content-Type: application/json\"");
    return true;
}
