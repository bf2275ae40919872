#include "base/system.h"

#include <dlfcn.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

#include "base/array.h"

double iso_seconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

static ssize_t write_to_sink(void *sink, const char *bytes, size_t count)
{
    ((iso_sink *)sink)->write(((iso_sink *)sink)->context, bytes, count);
    return (ssize_t)count;
}

static FILE *unbuffered(FILE *stream)
{
    if (stream)
        setvbuf(stream, NULL, _IONBF, 0);
    return stream;
}

#ifdef __APPLE__

int iso_host_cores(void)
{
    return (int)sysconf(_SC_NPROCESSORS_ONLN);
}

int iso_first_core(void)
{
    return 0;
}

/* macOS compresses and swaps other programs' memory on demand. */
size_t iso_host_free_bytes(void)
{
    return (size_t)sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
}

void iso_prefer_huge_pages(const void *start, size_t bytes)
{
    (void)start, (void)bytes;
}

bool iso_own_path(char path[PATH_MAX])
{
    Dl_info info;
    return dladdr((void *)iso_own_path, &info) && realpath(info.dli_fname, path);
}

static int write_counted_by_int(void *sink, const char *bytes, int count)
{
    return (int)write_to_sink(sink, bytes, count);
}

FILE *iso_open_sink(iso_sink *sink)
{
    return unbuffered(fwopen(sink, write_counted_by_int));
}

#else

#include <link.h>
#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include "base/cgroup.h"

int iso_host_cores(void)
{
    cpu_set_t allowed;
    const size_t cores =
        sched_getaffinity(0, sizeof allowed, &allowed) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&allowed);
    const size_t quota = iso_read_cgroups("").cores;
    return (int)ISO_MIN(cores, quota);
}

int iso_first_core(void)
{
    cpu_set_t allowed;
    int core = 0;
    if (sched_getaffinity(0, sizeof allowed, &allowed) == 0)
        while (!CPU_ISSET(core, &allowed))
            core++;
    return core;
}

static size_t left_under(size_t limit, size_t used, size_t otherwise)
{
    return limit ? ISO_MIN(otherwise, limit - ISO_MIN(limit, used)) : otherwise;
}

size_t iso_host_free_bytes(void)
{
    size_t bytes = iso_read_cgroups("").free_bytes;
    bytes = left_under(iso_system_number("/proc", "meminfo", "MemAvailable:", 0) * 1024, 0, bytes);
    struct rlimit space;
    if (!getrlimit(RLIMIT_AS, &space))
        bytes =
            left_under(space.rlim_cur, iso_system_number("/proc/self", "status", "VmSize:", 0) * 1024, bytes);
    return bytes;
}

void iso_prefer_huge_pages(const void *start, size_t bytes)
{
    madvise((void *)start, bytes, MADV_HUGEPAGE);
}

bool iso_own_path(char path[PATH_MAX])
{
    Dl_info info;
    struct link_map *self;
    return dladdr1((void *)iso_own_path, &info, (void **)&self, RTLD_DL_LINKMAP) &&
           realpath(*self->l_name ? self->l_name : "/proc/self/exe", path);
}

FILE *iso_open_sink(iso_sink *sink)
{
    return unbuffered(fopencookie(sink, "w", (cookie_io_functions_t){.write = write_to_sink}));
}

#endif
