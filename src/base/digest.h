/* A SHA-256 of bytes that come in pieces. */
#ifndef ISO_BASE_DIGEST_H
#define ISO_BASE_DIGEST_H

#include "base/file.h"

typedef struct evp_md_ctx_st iso_digest;

/* The digest needs closing after a failure too. Closing accepts NULL. */
iso_status iso_digest_open(iso_digest **digest);
void iso_digest_close(iso_digest *digest);

iso_status iso_digest_add(iso_digest *digest, const void *data, size_t size);
iso_status iso_digest_finish(iso_digest *digest, char hex[ISO_SHA256_HEX]);

#endif
