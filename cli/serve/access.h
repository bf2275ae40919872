/* Who may use the server. */
#ifndef SERVE_ACCESS_H
#define SERVE_ACCESS_H

#include <event2/http.h>
#include <openssl/sha.h>

#include "error.h"

/* Starts zeroed. */
typedef struct {
    bool has_key, on_loopback;
    unsigned char key_digest[SHA256_DIGEST_LENGTH];
} serve_access;

void serve_set_key(serve_access *access, const char *key);

/* With a key, the request must have it. Without one, it must be a request that no web page can make. */
bool serve_allow(const serve_access *access, struct evhttp_request *request, serve_error *error);

#endif
