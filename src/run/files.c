#include "run/files.h"

#include <errno.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/error.h"

#define STAGE ".partial"

iso_status iso_list_file(json_t *listing, const char *folder, const char *name)
{
    if (json_object_get(listing, name))
        return ISO_OK;
    char path[PATH_MAX], sha256[ISO_SHA256_HEX];
    ISO_TRY(iso_path_join(path, folder, name));
    ISO_TRY(iso_sha256_file(path, sha256));
    return json_object_set_new(listing, name, json_string(sha256)) ? iso_no_memory() : ISO_OK;
}

typedef struct {
    json_t *listing;
    const char *root, *inside;
} walk;

static iso_status list_entry(void *context, const char *folder, const char *name)
{
    const walk *at = context;
    char path[PATH_MAX], inside[PATH_MAX];
    ISO_TRY(iso_path_join(path, folder, name));
    ISO_TRY(iso_path_join(inside, at->inside, name));
    return iso_is_folder(path) ? iso_visit_folder(path, list_entry, &(walk){at->listing, at->root, inside})
                               : iso_list_file(at->listing, at->root, inside);
}

iso_status iso_list_folder(json_t *listing, const char *folder)
{
    return iso_visit_folder(folder, list_entry, &(walk){listing, folder, ""});
}

/* A listing comes from a file that anyone may have written. */
static iso_status check_listed_name(const char *folder, const char *name)
{
    if (!*name || *name == '/' || strstr(name, ".."))
        return iso_fail(ISO_INVALID, "%s: its list of files names \"%s\", which is not in it", folder, name);
    return ISO_OK;
}

iso_status iso_check_listed(const json_t *listing, const char *folder, const char *name)
{
    char path[PATH_MAX], sha256[ISO_SHA256_HEX];
    ISO_TRY(check_listed_name(folder, name));
    ISO_TRY(iso_path_join(path, folder, name));
    if (!iso_is_file(path))
        return iso_fail(ISO_MISMATCH, "%s is missing", path);
    ISO_TRY(iso_sha256_file(path, sha256));
    if (strcmp(sha256, iso_json_string(listing, name, "")) != 0)
        return iso_fail(ISO_MISMATCH, "%s has changed since it was saved", path);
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
        ISO_TRY(iso_make_parents(target));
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
        ISO_TRY(check_listed_name(folder, name));
        ISO_TRY(iso_remove_inside(folder, name));
    }
    return ISO_OK;
}

static int remove_entry(const char *path, const struct stat *about, int kind, struct FTW *place)
{
    (void)about, (void)kind, (void)place;
    return remove(path);
}

void iso_stage_discard(const char *stage)
{
    nftw(stage, remove_entry, 4, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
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
        return iso_system_failure("make the folder", stage);
    return ISO_OK;
}
