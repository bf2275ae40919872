/* SHA-256: of bytes, of a file, or of bytes that come in pieces. */
#ifndef ISO_BASE_DIGEST_H
#define ISO_BASE_DIGEST_H

#include "base/file.h"

/* 64 hexadecimal digits and a NUL. */
enum { ISO_SHA256_HEX = 65 };

iso_status iso_sha256(const void *data, size_t size, char hex[ISO_SHA256_HEX]);
iso_status iso_sha256_file(const char *path, char hex[ISO_SHA256_HEX]);

/* Writes two digits for each byte, and a NUL. */
void iso_hex(const unsigned char *bytes, size_t count, char *hex);

typedef struct evp_md_ctx_st iso_digest;

/* The digest needs closing after a failure too. Closing accepts NULL. */
iso_status iso_digest_open(iso_digest **digest);
void iso_digest_close(iso_digest *digest);

iso_status iso_digest_add(iso_digest *digest, const void *data, size_t size);
iso_status iso_digest_finish(iso_digest *digest, char hex[ISO_SHA256_HEX]);

#endif
