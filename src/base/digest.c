#include "base/digest.h"

#include <openssl/evp.h>

#include "base/error.h"

static iso_status digest_failure(void)
{
    return iso_fail(ISO_IO, "libcrypto cannot compute a SHA-256; check the OpenSSL installation");
}

iso_status iso_digest_open(iso_digest **digest)
{
    *digest = EVP_MD_CTX_new();
    return *digest && EVP_DigestInit_ex(*digest, EVP_sha256(), NULL) ? ISO_OK : digest_failure();
}

void iso_digest_close(iso_digest *digest)
{
    EVP_MD_CTX_free(digest);
}

iso_status iso_digest_add(iso_digest *digest, const void *data, size_t size)
{
    return EVP_DigestUpdate(digest, data, size) ? ISO_OK : digest_failure();
}

iso_status iso_digest_finish(iso_digest *digest, char hex[ISO_SHA256_HEX])
{
    unsigned char bytes[ISO_SHA256_HEX / 2];
    if (!EVP_DigestFinal_ex(digest, bytes, NULL))
        return digest_failure();
    iso_hex(bytes, sizeof bytes, hex);
    return ISO_OK;
}

void iso_hex(const unsigned char *bytes, size_t count, char *hex)
{
    for (size_t i = 0; i < count; i++) {
        *hex++ = "0123456789abcdef"[bytes[i] >> 4];
        *hex++ = "0123456789abcdef"[bytes[i] & 15];
    }
    *hex = '\0';
}

static iso_status digest_sink(void *digest, const void *data, size_t size)
{
    return iso_digest_add(digest, data, size);
}

iso_status iso_sha256(const void *data, size_t size, char hex[ISO_SHA256_HEX])
{
    iso_digest *digest;
    iso_status status = iso_digest_open(&digest);
    if (!status)
        status = iso_digest_add(digest, data, size);
    if (!status)
        status = iso_digest_finish(digest, hex);
    iso_digest_close(digest);
    return status;
}

iso_status iso_sha256_file(const char *path, char hex[ISO_SHA256_HEX])
{
    iso_digest *digest;
    iso_status status = iso_digest_open(&digest);
    if (!status)
        status = iso_pour_file(path, digest_sink, digest);
    if (!status)
        status = iso_digest_finish(digest, hex);
    iso_digest_close(digest);
    return status;
}
