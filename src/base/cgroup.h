/* The limits that Linux's control groups set: a container's, a systemd unit's or a Slurm job's. */
#ifndef ISO_BASE_CGROUP_H
#define ISO_BASE_CGROUP_H

#include <stddef.h>

/* SIZE_MAX where there is no limit. */
typedef struct {
    size_t cores;      /* the CPU quota, rounded up */
    size_t free_bytes; /* counting cached files as free */
} iso_cgroup_limits;

/* The tightest of the process's own groups and of all above them. `root` is "", except in tests. */
iso_cgroup_limits iso_read_cgroups(const char *root);

/* Word number `word` after `prefix`, in the first line of the file that starts so; 0 if it is no number. */
size_t iso_system_number(const char *folder, const char *name, const char *prefix, int word);

#endif
