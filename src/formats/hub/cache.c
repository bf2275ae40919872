/* The cache, laid out and locked as huggingface_hub does it. */
#include "formats/hub/internal.h"

#include <errno.h>
#include <fcntl.h>
#include <openssl/evp.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"
#include "base/output.h"
#include "formats/json.h"

iso_status iso_hub_cache_open(iso_hub_cache *cache, const char *repository, const char *revision)
{
    char root[PATH_MAX], name[PATH_MAX], path[PATH_MAX], commit[PATH_MAX];
    const int owner_length = (int)strcspn(repository, "/");
    ISO_TRY(iso_hub_cache_folder(root));
    ISO_TRY(
        iso_path_format(name, "models--%.*s--%s", owner_length, repository, repository + owner_length + 1));
    ISO_TRY(iso_path_join(cache->folder, root, name));
    ISO_TRY(iso_path_format(cache->locks, "%s/.locks/%s", root, name));
    ISO_TRY(iso_path_format(path, "%s/refs/%s", cache->folder, revision));
    /* A damaged reference is as good as none: the hub is asked again. */
    if (iso_is_hex(revision, ISO_COMMIT_DIGITS))
        memcpy(cache->commit, revision, sizeof cache->commit);
    else if (iso_hub_read_word(path, commit) == ISO_OK && iso_is_hex(commit, ISO_COMMIT_DIGITS))
        memcpy(cache->commit, commit, sizeof cache->commit);
    return ISO_OK;
}

static iso_status commit_folder(const iso_hub_cache *cache, const char *part, char folder[PATH_MAX])
{
    return iso_path_format(folder, "%s/%s/%s", cache->folder, part, cache->commit);
}

static bool commit_has(const iso_hub_cache *cache, const char *part, const char *name)
{
    char folder[PATH_MAX];
    return *cache->commit && commit_folder(cache, part, folder) == ISO_OK && iso_folder_has(folder, name);
}

iso_status iso_hub_cache_snapshot(const iso_hub_cache *cache, char folder[PATH_MAX])
{
    return commit_folder(cache, "snapshots", folder);
}

bool iso_hub_cache_has(const iso_hub_cache *cache, const char *name)
{
    return commit_has(cache, "snapshots", name);
}

bool iso_hub_cache_rules_out(const iso_hub_cache *cache, const char *name)
{
    if (commit_has(cache, ".no_exist", name))
        return true;
    /* snapshot_download leaves a list of the commit's files instead of marks for the absent ones. */
    char path[PATH_MAX];
    json_t *tree;
    if (iso_path_format(path, "%s/trees/%s.json", cache->folder, cache->commit) || iso_json_load(path, &tree))
        return false;
    const json_t *files = json_object_get(tree, "files");
    const bool absent = json_is_object(files) && !json_object_get(files, name);
    json_decref(tree);
    return absent;
}

static iso_status write_with_folders(const char *path, const char *text)
{
    ISO_TRY(iso_make_parents(path));
    return iso_write_file(path, text, strlen(text));
}

iso_status iso_hub_cache_note_absent(const iso_hub_cache *cache, const char *name)
{
    char path[PATH_MAX];
    ISO_TRY(iso_path_format(path, "%s/.no_exist/%s/%s", cache->folder, cache->commit, name));
    return write_with_folders(path, "");
}

iso_status iso_hub_cache_set_revision(const iso_hub_cache *cache, const char *revision)
{
    char path[PATH_MAX];
    ISO_TRY(iso_path_format(path, "%s/refs/%s", cache->folder, revision));
    return write_with_folders(path, cache->commit);
}

static bool has_sha1(iso_mapping content, const char *header, size_t header_size, const char *expected)
{
    unsigned char bytes[ISO_COMMIT_DIGITS / 2];
    char hex[ISO_COMMIT_DIGITS + 1] = "";
    EVP_MD_CTX *digest = EVP_MD_CTX_new();
    if (digest && EVP_DigestInit_ex(digest, EVP_sha1(), NULL) &&
        EVP_DigestUpdate(digest, header, header_size) &&
        EVP_DigestUpdate(digest, content.data, content.size) && EVP_DigestFinal_ex(digest, bytes, NULL))
        iso_hex(bytes, sizeof bytes, hex);
    EVP_MD_CTX_free(digest);
    return strcmp(hex, expected) == 0;
}

/* A large file's ETag is its SHA-256 and a small one's is its Git id. A mirror may give a plain SHA-1, or an
 * ETag that is no digest, which leaves only the size to check. */
static bool is_intact(const char *path, const iso_remote_file *file)
{
    char text[ISO_SHA256_HEX];
    if (iso_is_hex(file->etag, ISO_SHA256_HEX - 1))
        return iso_sha256_file(path, text) == ISO_OK && strcmp(text, file->etag) == 0;
    iso_mapping content;
    if (iso_map_file(path, &content))
        return false;
    const size_t git_header_size = snprintf(text, sizeof text, "blob %zu", content.size) + 1;
    const bool intact =
        iso_is_hex(file->etag, ISO_COMMIT_DIGITS)
            ? has_sha1(content, text, git_header_size, file->etag) || has_sha1(content, "", 0, file->etag)
            : file->size < 0 || (size_t)file->size == content.size;
    iso_unmap_file(&content);
    return intact;
}

static iso_status fetch_blob(iso_hub_client *client, const iso_remote_file *file, const char *blob)
{
    char partial[PATH_MAX];
    if (iso_is_file(blob))
        return ISO_OK;
    ISO_TRY(iso_path_format(partial, "%s.incomplete", blob));
    /* The damage may lie in what an earlier run left, so the second try starts from nothing. */
    for (int tries = 0; tries < 2; tries++) {
        ISO_TRY(iso_hub_download(client, file, partial));
        if (is_intact(partial, file))
            return rename(partial, blob) ? iso_system_failure("write", blob) : ISO_OK;
        ISO_TRY(iso_remove_file(partial));
    }
    return iso_fail(ISO_IO, "%s arrived corrupt twice (it does not match its checksum); try again later",
                    file->name);
}

static iso_status fetch_and_link(const iso_hub_cache *cache, iso_hub_client *client,
                                 const iso_remote_file *file)
{
    char folder[PATH_MAX], blob[PATH_MAX], link[PATH_MAX], target[PATH_MAX];
    ISO_TRY(iso_path_format(blob, "%s/blobs/%s", cache->folder, file->etag));
    ISO_TRY(iso_make_parents(blob));
    ISO_TRY(fetch_blob(client, file, blob));

    ISO_TRY(iso_hub_cache_snapshot(cache, folder));
    ISO_TRY(iso_path_join(link, folder, file->name));
    ISO_TRY(iso_make_parents(link));
    ISO_TRY(iso_path_format(target, "%s../../blobs/%s", strchr(file->name, '/') ? "../" : "", file->etag));
    if (iso_is_file(link))
        return ISO_OK;
    ISO_TRY(iso_remove_file(link));
    /* Some file systems have no symbolic links. */
    return symlink(target, link) == 0 ? ISO_OK : iso_copy_file(blob, link);
}

iso_status iso_hub_cache_fetch(const iso_hub_cache *cache, iso_hub_client *client,
                               const iso_remote_file *file)
{
    char path[PATH_MAX];
    ISO_TRY(iso_make_folders(cache->locks));
    ISO_TRY(iso_path_format(path, "%s/%s.lock", cache->locks, file->etag));
    const int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (lock < 0)
        return iso_system_failure("write", path);
    const iso_status status =
        flock(lock, LOCK_EX) ? iso_system_failure("lock", path) : fetch_and_link(cache, client, file);
    close(lock);
    return status;
}
