#include "run/files.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

#define STAGE ".partial"

static int is_entry(const struct dirent *entry)
{
    return strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0;
}

static int by_name(const struct dirent **a, const struct dirent **b)
{
    return strcmp((*a)->d_name, (*b)->d_name);
}

iso_status iso_visit_folder(const char *folder, iso_name_visitor *visit, void *context)
{
    struct dirent **entries;
    const int count = scandir(folder, &entries, is_entry, by_name);
    if (count < 0)
        return errno == ENOENT ? ISO_OK : iso_fail(ISO_IO, "%s: cannot list: %s", folder, strerror(errno));
    iso_status status = ISO_OK;
    for (int i = 0; i < count; i++) {
        if (!status)
            status = visit(context, folder, entries[i]->d_name);
        free(entries[i]);
    }
    free(entries);
    return status;
}

static iso_status digest_file(const char *folder, const char *name, char sha256[ISO_SHA256_HEX])
{
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, folder, name));
    return iso_sha256_file(path, sha256);
}

iso_status iso_list_file(json_t *listing, const char *folder, const char *name)
{
    if (json_object_get(listing, name))
        return ISO_OK;
    char sha256[ISO_SHA256_HEX];
    ISO_TRY(digest_file(folder, name, sha256));
    return json_object_set_new(listing, name, json_string(sha256)) ? iso_no_memory() : ISO_OK;
}

static iso_status list_entry(void *listing, const char *folder, const char *name)
{
    return iso_list_file(listing, folder, name);
}

iso_status iso_list_folder(json_t *listing, const char *folder)
{
    return iso_visit_folder(folder, list_entry, listing);
}

iso_status iso_check_listed(const json_t *listing, const char *folder, const char *name)
{
    if (!iso_is_plain_name(name) || !iso_folder_has(folder, name))
        return iso_fail(ISO_MISMATCH, "%s/%s is missing", folder, name);
    char sha256[ISO_SHA256_HEX];
    ISO_TRY(digest_file(folder, name, sha256));
    if (strcmp(sha256, iso_json_string(listing, name, "")) != 0)
        return iso_fail(ISO_MISMATCH, "%s/%s has changed since it was saved", folder, name);
    return ISO_OK;
}

iso_status iso_move_listed(json_t *listing, const char *from, const char *to)
{
    const char *name;
    json_t *digest;
    json_object_foreach (listing, name, digest) {
        char source[PATH_MAX], target[PATH_MAX];
        ISO_TRY(iso_path_join(source, from, name));
        ISO_TRY(iso_path_join(target, to, name));
        if (rename(source, target) != 0)
            return iso_fail(ISO_IO, "%s: cannot move to %s: %s", source, target, strerror(errno));
    }
    return ISO_OK;
}

iso_status iso_remove_listed(json_t *listing, const char *folder)
{
    const char *name;
    json_t *digest;
    json_object_foreach (listing, name, digest) {
        char path[PATH_MAX];
        if (!iso_is_plain_name(name))
            return iso_fail(ISO_INVALID, "%s: its list of files names \"%s\", which is not in it", folder,
                            name);
        ISO_TRY(iso_path_join(path, folder, name));
        ISO_TRY(iso_remove_file(path));
    }
    return ISO_OK;
}

void iso_stage_discard(const char *stage)
{
    const int descriptor = open(stage, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (descriptor < 0)
        return;
    DIR *folder = fdopendir(descriptor);
    if (!folder) {
        close(descriptor);
        return;
    }
    for (const struct dirent *entry; (entry = readdir(folder));)
        unlinkat(descriptor, entry->d_name, 0);
    closedir(folder);
    rmdir(stage);
}

void iso_stage_sweep(const char *parent)
{
    char stage[PATH_MAX];
    if (snprintf(stage, sizeof stage, "%s/" STAGE, parent) < PATH_MAX)
        iso_stage_discard(stage);
}

iso_status iso_stage_open(const char *parent, char stage[PATH_MAX])
{
    ISO_TRY(iso_path_join(stage, parent, STAGE));
    ISO_TRY(iso_make_folders(parent));
    iso_stage_discard(stage);
    if (mkdir(stage, 0777) != 0)
        return iso_fail(ISO_IO, "%s: cannot make the folder: %s", stage, strerror(errno));
    return ISO_OK;
}
