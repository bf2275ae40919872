#include "base/cgroup.h"

#include <stdio.h>
#include <stdlib.h>

#include "base/array.h"
#include "base/file.h"

size_t iso_system_number(const char *folder, const char *name, const char *prefix, int word)
{
    char path[PATH_MAX];
    FILE *file = iso_path_join(path, folder, name) ? NULL : fopen(path, "re");
    size_t number = 0;
    for (char line[256]; file && !number && fgets(line, sizeof line, file);) {
        if (strncmp(line, prefix, strlen(prefix)) != 0)
            continue;
        char *at = line + strlen(prefix);
        for (int i = 0; i <= word; i++)
            number = strtoull(at, &at, 10);
    }
    if (file)
        fclose(file);
    return number;
}

/* A group has the files of one version of control groups, so one term of each sum is 0. */
static void apply_group(const char *group, iso_cgroup_limits *limits)
{
    const size_t quota =
        iso_system_number(group, "cpu.max", "", 0) + iso_system_number(group, "cpu.cfs_quota_us", "", 0);
    const size_t period =
        iso_system_number(group, "cpu.max", "", 1) + iso_system_number(group, "cpu.cfs_period_us", "", 0);
    if (quota && quota != (size_t)-1 && period)
        limits->cores = ISO_MIN(limits->cores, (quota - 1) / period + 1);

    const size_t most = iso_system_number(group, "memory.max", "", 0) +
                        iso_system_number(group, "memory.limit_in_bytes", "", 0);
    if (!most)
        return;
    const size_t used = iso_system_number(group, "memory.stat", "anon ", 0) +
                        iso_system_number(group, "memory.stat", "total_rss ", 0);
    limits->free_bytes = ISO_MIN(limits->free_bytes, most - ISO_MIN(most, used));
}

/* A container may see its own group at the top of the mount, so absent folders do not end the walk. */
static void apply_up_to_top(const char *root, const char *controller, const char *path,
                            iso_cgroup_limits *limits)
{
    char group[PATH_MAX];
    if (iso_path_format(group, "%s/sys/fs/cgroup/%s%s/", root, controller, strcmp(path, "/") ? path : ""))
        return;
    const char *top = group + strlen(root) + strlen("/sys/fs/cgroup/") + strlen(controller);
    for (char *slash; (slash = strrchr(group, '/')) >= top;) {
        *slash = '\0';
        apply_group(group, limits);
    }
}

iso_cgroup_limits iso_read_cgroups(const char *root)
{
    iso_cgroup_limits limits = {SIZE_MAX, SIZE_MAX};
    char line[PATH_MAX];
    FILE *file = iso_path_format(line, "%s/proc/self/cgroup", root) ? NULL : fopen(line, "re");
    /* A line is "number:controllers:path". Version 2 has one, without controllers. */
    while (file && fgets(line, sizeof line, file)) {
        char *rest = line;
        strsep(&rest, ":");
        char *controllers = strsep(&rest, ":");
        const char *path = strsep(&rest, "\n");
        for (const char *name; path && (name = strsep(&controllers, ","));)
            if (!*name || !strcmp(name, "cpu") || !strcmp(name, "memory"))
                apply_up_to_top(root, name, path, &limits);
    }
    if (file)
        fclose(file);
    return limits;
}
