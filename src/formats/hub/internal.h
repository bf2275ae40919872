/* The hub's three parts: settings from the environment, HTTP requests, and the cache on disk. */
#ifndef ISO_HUB_INTERNAL_H
#define ISO_HUB_INTERNAL_H

#include <curl/curl.h>
#include <stdio.h>

#include "base/file.h"
#include "isobit/hub.h"

enum { ISO_COMMIT_DIGITS = 40 };

/* ---- settings.c: the variables that huggingface_hub reads ---- */

iso_status iso_hub_cache_folder(char folder[PATH_MAX]);
iso_status iso_hub_endpoint(char url[PATH_MAX]);
bool iso_hub_offline(void);

/* Empty if there is none. */
iso_status iso_hub_token(char token[PATH_MAX]);

/* How long to wait for a file's description, or for more of its content. */
long iso_hub_timeout(bool for_content);

/* Copies a small file without the white space around it. An absent file gives "". */
iso_status iso_hub_read_word(const char *path, char word[PATH_MAX]);

/* ---- http.c ---- */

/* Starts zeroed but for the names, and connects on first use. */
typedef struct {
    const char *repository;
    iso_hub_options options;
    CURL *curl;
    char endpoint[PATH_MAX], reason[CURL_ERROR_SIZE];
    bool has_token;
} iso_hub_client;

typedef struct {
    const char *name; /* a plain name, or a side file's, which may be one folder down */
    char url[PATH_MAX];
    bool exists;
    char commit[ISO_COMMIT_DIGITS + 1]; /* may be empty if the file does not exist */
    char etag[129];                     /* safe as a file name */
    int64_t size;                       /* -1 if the hub does not say */
} iso_remote_file;

iso_status iso_hub_describe(iso_hub_client *client, const char *revision, const char *name,
                            iso_remote_file *file);

/* Appends to `path` what it still lacks of the file. What has arrived stays there after a failure. */
iso_status iso_hub_download(iso_hub_client *client, const iso_remote_file *file, const char *path);

void iso_hub_disconnect(iso_hub_client *client);
bool iso_is_hex(const char *text, size_t digits);

/* ---- cache.c: refs/<revision> holds a commit, and snapshots/<commit>/<name> links to blobs/<etag> ---- */

typedef struct {
    char folder[PATH_MAX], locks[PATH_MAX];
    char commit[ISO_COMMIT_DIGITS + 1]; /* empty until it is known */
} iso_hub_cache;

iso_status iso_hub_cache_open(iso_hub_cache *cache, const char *repository, const char *revision);
iso_status iso_hub_cache_snapshot(const iso_hub_cache *cache, char folder[PATH_MAX]);
bool iso_hub_cache_has(const iso_hub_cache *cache, const char *name);

/* Whether the commit is known to have no such file. */
bool iso_hub_cache_rules_out(const iso_hub_cache *cache, const char *name);
iso_status iso_hub_cache_note_absent(const iso_hub_cache *cache, const char *name);

/* Downloads the file unless its blob is there, checks it, and links it into the snapshot. */
iso_status iso_hub_cache_fetch(const iso_hub_cache *cache, iso_hub_client *client,
                               const iso_remote_file *file);
iso_status iso_hub_cache_set_revision(const iso_hub_cache *cache, const char *revision);

#endif
