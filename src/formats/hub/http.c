/* Requests to <endpoint>/<repository>/resolve/<revision>/<file>. */
#include "formats/hub/internal.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"
#include "base/error.h"

enum {
    HTTP_ERRORS = 400,
    HTTP_UNAUTHORIZED = 401,
    HTTP_FORBIDDEN = 403,
    HTTP_NOT_FOUND = 404,
    HTTP_BAD_RANGE = 416,
    HTTP_TOO_MANY = 429
};
enum { MOST_SECONDS_WAITED = 10 };
enum { FRUITLESS_TRIES = 3, RETRY_PAUSE_MICROSECONDS = 200000, HEADER_VALUE_SIZE = 129 };

bool iso_is_hex(const char *text, size_t digits)
{
    return strlen(text) == digits && strspn(text, "0123456789abcdef") == digits;
}

static iso_status connect_once(iso_hub_client *client)
{
    char token[PATH_MAX];
    if (client->curl)
        return ISO_OK;
    ISO_TRY(iso_hub_endpoint(client->endpoint));
    ISO_TRY(iso_hub_token(token));
    CURL *curl = client->curl = curl_easy_init();
    if (!curl)
        return iso_no_memory();
    curl_easy_setopt(curl, CURLOPT_USERAGENT, "isobit/" ISOBIT_VERSION);
    curl_easy_setopt(curl, CURLOPT_ERRORBUFFER, client->reason);
    curl_easy_setopt(curl, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(curl, CURLOPT_FOLLOWLOCATION, 1L);
    curl_easy_setopt(curl, CURLOPT_MAXREDIRS, 10L);
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_LIMIT, 1L);
#if CURL_AT_LEAST_VERSION(7, 85, 0)
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS_STR,
                     strncasecmp(client->endpoint, "https", 5) ? "http,https" : "https");
#else
    curl_easy_setopt(curl, CURLOPT_PROTOCOLS,
                     CURLPROTO_HTTPS | (strncasecmp(client->endpoint, "https", 5) ? CURLPROTO_HTTP : 0L));
#endif
    const char *certificates = getenv("SSL_CERT_FILE");
    if (certificates && *certificates)
        curl_easy_setopt(curl, CURLOPT_CAINFO, certificates);
    /* libcurl keeps credentials given this way from any other host that a redirect leads to. */
    client->has_token = *token;
    if (client->has_token) {
        curl_easy_setopt(curl, CURLOPT_HTTPAUTH, CURLAUTH_BEARER);
        curl_easy_setopt(curl, CURLOPT_XOAUTH2_BEARER, token);
    }
    return ISO_OK;
}

void iso_hub_disconnect(iso_hub_client *client)
{
    curl_easy_cleanup(client->curl);
    client->curl = NULL;
}

static CURLcode perform(iso_hub_client *client, const char *url, bool for_content, long *http_status)
{
    CURL *curl = client->curl;
    curl_easy_setopt(curl, CURLOPT_URL, url);
    curl_easy_setopt(curl, for_content ? CURLOPT_HTTPGET : CURLOPT_NOBODY, 1L);
    curl_easy_setopt(curl, CURLOPT_NOPROGRESS, (long)!for_content);
    /* An error page must not end up in a file, while a refusal's headers say why. */
    curl_easy_setopt(curl, CURLOPT_FAILONERROR, (long)for_content);
    curl_easy_setopt(curl, CURLOPT_CONNECTTIMEOUT, iso_hub_timeout(for_content));
    curl_easy_setopt(curl, CURLOPT_LOW_SPEED_TIME, iso_hub_timeout(for_content));
    const CURLcode code = curl_easy_perform(curl);
    curl_easy_getinfo(curl, CURLINFO_RESPONSE_CODE, http_status);
    if (code && !*client->reason)
        snprintf(client->reason, sizeof client->reason, "%s", curl_easy_strerror(code));
    return code;
}

/* After HTTP_TOO_MANY: waits as long as the hub asks, or a little longer each time, unless that is long. */
static iso_status wait_out_limit(const iso_hub_client *client, int *waited)
{
    curl_off_t asked = 0;
    curl_easy_getinfo(client->curl, CURLINFO_RETRY_AFTER, &asked);
    const long long seconds = asked > 0 ? asked : *waited + 1;
    if (seconds > MOST_SECONDS_WAITED - *waited)
        return iso_fail(ISO_IO,
                        "the hub is limiting the rate of requests (HTTP 429); try again in %lld seconds%s",
                        asked > 0 ? seconds : 300, client->has_token ? "" : ", or set HF_TOKEN");
    *waited += (int)seconds;
    sleep(seconds);
    return ISO_OK;
}

typedef struct {
    char commit[HEADER_VALUE_SIZE], etag[HEADER_VALUE_SIZE], linked_etag[HEADER_VALUE_SIZE];
    char linked_size[HEADER_VALUE_SIZE], error[HEADER_VALUE_SIZE];
    bool redirects, complete;
} reply;

static void take_header(const char *line, size_t length, const char *name, char value[HEADER_VALUE_SIZE])
{
    const size_t skip = strlen(name);
    if (length < skip || strncasecmp(line, name, skip) != 0)
        return;
    char rest[2 * HEADER_VALUE_SIZE];
    snprintf(rest, sizeof rest, "%.*s", (int)(length - skip), line + skip);
    const char *start = rest + strspn(rest, " \t");
    start += strncmp(start, "W/", 2) == 0 ? 2 : 0;
    start += *start == '"';
    snprintf(value, HEADER_VALUE_SIZE, "%.*s", (int)strcspn(start, "\" \t\r\n"), start);
}

static size_t on_header(char *line, size_t size, size_t length, void *context)
{
    reply *headers = context;
    if (!headers)
        return size * length;
    take_header(line, length, "x-repo-commit:", headers->commit);
    take_header(line, length, "etag:", headers->etag);
    take_header(line, length, "x-linked-etag:", headers->linked_etag);
    take_header(line, length, "x-linked-size:", headers->linked_size);
    take_header(line, length, "x-error-code:", headers->error);
    headers->redirects |=
        length > strlen("location:") && strncasecmp(line, "location:", strlen("location:")) == 0;
    /* The hub describes a file as it redirects to its storage, which need not be asked too. */
    headers->complete =
        length <= strlen("\r\n") && headers->redirects && *headers->linked_etag && *headers->commit;
    return headers->complete ? 0 : size * length;
}

static iso_status refusal(const iso_hub_client *client, const char *revision, long http_status,
                          const char *error)
{
    const char *advice = client->has_token ? "the token may lack access" : "set HF_TOKEN";
    if (strcmp(error, "RevisionNotFound") == 0)
        return iso_fail(ISO_INVALID, "the hub has no revision \"%s\" of it", revision);
    if (strcmp(error, "GatedRepo") == 0)
        return iso_fail(ISO_IO, "it is gated; accept its terms on its page at the hub, and %s", advice);
    if (http_status == HTTP_UNAUTHORIZED || http_status == HTTP_FORBIDDEN || http_status == HTTP_NOT_FOUND)
        return iso_fail(
            ISO_INVALID,
            "it is not a folder here, and the hub has no such model (HTTP %ld); if it is private, %s",
            http_status, advice);
    return iso_fail(ISO_IO, "the hub answers HTTP %ld; try again later", http_status);
}

static iso_status make_url(iso_hub_client *client, const char *revision, iso_remote_file *file)
{
    const char *slash = strrchr(file->name, '/'), *last = slash ? slash + 1 : file->name;
    char *safe_revision = curl_easy_escape(client->curl, revision, 0);
    char *safe_last = curl_easy_escape(client->curl, last, 0);
    const iso_status status =
        safe_revision && safe_last
            ? iso_path_format(file->url, "%s/%s/resolve/%s/%.*s%s", client->endpoint, client->repository,
                              safe_revision, (int)(last - file->name), file->name, safe_last)
            : iso_no_memory();
    curl_free(safe_revision);
    curl_free(safe_last);
    return status;
}

static iso_status read_reply(iso_hub_client *client, const reply *headers, iso_remote_file *file)
{
    const char *etag = *headers->linked_etag ? headers->linked_etag : headers->etag;
    if (!*file->commit || !iso_is_plain_name(etag))
        return iso_fail(ISO_IO, "the server gives no usable commit and ETag for %s; check HF_ENDPOINT",
                        file->name);
    memcpy(file->etag, etag, sizeof file->etag);
    curl_off_t length = -1;
    if (!headers->complete)
        curl_easy_getinfo(client->curl, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, &length);
    file->size = *headers->linked_size ? strtoll(headers->linked_size, NULL, 10) : length > 0 ? length : -1;
    file->exists = true;
    return ISO_OK;
}

iso_status iso_hub_describe(iso_hub_client *client, const char *revision, const char *name,
                            iso_remote_file *file)
{
    *file = (iso_remote_file){.name = name};
    ISO_TRY(connect_once(client));
    ISO_TRY(make_url(client, revision, file));
    reply headers;
    long http_status = 0;
    CURLcode code;
    curl_easy_setopt(client->curl, CURLOPT_HEADERFUNCTION, on_header);
    curl_easy_setopt(client->curl, CURLOPT_RESUME_FROM_LARGE, (curl_off_t)0);
    for (int waited = 0;;) {
        headers = (reply){0};
        curl_easy_setopt(client->curl, CURLOPT_HEADERDATA, &headers);
        code = perform(client, file->url, false, &http_status);
        curl_easy_setopt(client->curl, CURLOPT_HEADERDATA, NULL);
        if (http_status != HTTP_TOO_MANY)
            break;
        ISO_TRY(wait_out_limit(client, &waited));
    }
    if (code && !headers.complete)
        return iso_fail(ISO_IO, "the hub cannot be reached: %s", client->reason);
    if (iso_is_hex(headers.commit, ISO_COMMIT_DIGITS))
        memcpy(file->commit, headers.commit, ISO_COMMIT_DIGITS);
    if (http_status == HTTP_NOT_FOUND && (!*headers.error || strcmp(headers.error, "EntryNotFound") == 0))
        return ISO_OK;
    if (http_status >= HTTP_ERRORS)
        return refusal(client, revision, http_status, headers.error);
    return read_reply(client, &headers, file);
}

typedef struct {
    iso_hub_client *client;
    const iso_remote_file *file;
    FILE *stream;
    int64_t held; /* bytes in the file */
    int write_error;
} transfer;

static bool report(const transfer *self, uint64_t total)
{
    const iso_hub_options *options = &self->client->options;
    return !options->progress || options->progress(options->context, self->file->name, self->held, total);
}

static int on_progress(void *context, curl_off_t expected, curl_off_t received, curl_off_t to_send,
                       curl_off_t sent)
{
    const transfer *self = context;
    (void)to_send, (void)sent;
    const int64_t total = self->file->size >= 0 ? self->file->size : self->held + expected - received;
    return self->held < total && !report(self, total);
}

static size_t on_content(char *data, size_t size, size_t count, void *context)
{
    transfer *self = context;
    if (self->file->size >= 0 && self->held + (int64_t)count > self->file->size)
        return 0;
    const size_t written = fwrite(data, size, count, self->stream);
    self->held += (int64_t)written;
    if (written < count)
        self->write_error = errno;
    return written;
}

static iso_status transfer_rest(transfer *self)
{
    CURL *curl = self->client->curl;
    curl_easy_setopt(curl, CURLOPT_WRITEFUNCTION, on_content);
    curl_easy_setopt(curl, CURLOPT_WRITEDATA, self);
    curl_easy_setopt(curl, CURLOPT_XFERINFOFUNCTION, on_progress);
    curl_easy_setopt(curl, CURLOPT_XFERINFODATA, self);
    int64_t furthest = self->held;
    for (int tries = 0, waited = 0; tries < FRUITLESS_TRIES; tries++) {
        long http_status = 0;
        usleep(tries * RETRY_PAUSE_MICROSECONDS);
        curl_easy_setopt(curl, CURLOPT_RESUME_FROM_LARGE, (curl_off_t)self->held);
        const CURLcode code = perform(self->client, self->file->url, true, &http_status);
        if (!code || self->write_error)
            return ISO_OK;
        if (code == CURLE_ABORTED_BY_CALLBACK)
            return iso_fail(ISO_STOPPED, "the download of %s was stopped; the next try goes on from there",
                            self->file->name);
        if (code == CURLE_WRITE_ERROR)
            return iso_fail(ISO_IO, "%s is longer than the hub says; try again later", self->file->name);
        if (http_status == HTTP_TOO_MANY) {
            ISO_TRY(wait_out_limit(self->client, &waited));
            tries = 0;
        }
        if (self->held > furthest) {
            furthest = self->held;
            tries = 0;
        }
        /* A server that cannot resume sends the file from its start. */
        if (code == CURLE_RANGE_ERROR || http_status == HTTP_BAD_RANGE) {
            if (fflush(self->stream) || ftruncate(fileno(self->stream), 0))
                self->write_error = errno;
            self->held = 0;
        }
    }
    return iso_fail(ISO_IO, "the download of %s broke off: %s; the next try goes on from there",
                    self->file->name, self->client->reason);
}

iso_status iso_hub_download(iso_hub_client *client, const iso_remote_file *file, const char *path)
{
    transfer self = {client, file, fopen(path, "ae")};
    if (!self.stream)
        return iso_system_failure("write", path);
    self.held = lseek(fileno(self.stream), 0, SEEK_END);
    const iso_status status = file->size < 0 || self.held < file->size ? transfer_rest(&self) : ISO_OK;
    if (!self.write_error && (fflush(self.stream) || fsync(fileno(self.stream))))
        self.write_error = errno;
    fclose(self.stream);
    errno = self.write_error;
    if (errno)
        return iso_system_failure("write", path);
    if (!status)
        report(&self, self.held);
    return status;
}
