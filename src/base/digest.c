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
