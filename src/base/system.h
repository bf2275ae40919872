/* What Linux and macOS offer under different names. */
#ifndef ISO_BASE_SYSTEM_H
#define ISO_BASE_SYSTEM_H

#include <limits.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#ifdef __APPLE__
#include <xlocale.h>
#define st_ctim st_ctimespec
#define st_mtim st_mtimespec
#endif

double iso_seconds(void);

/* The cores that the process may use, by its affinity and its container's quota; and the lowest of them. */
int iso_host_cores(void);
int iso_first_core(void);

/* The memory that the process can still get, by the machine's, its container's and its own limits. */
size_t iso_host_free_bytes(void);

void iso_prefer_huge_pages(const void *start, size_t bytes);

/* Of the program or library that holds this code, without links. */
bool iso_own_path(char path[PATH_MAX]);

/* An unbuffered stream that hands its bytes to `write`. The struct outlives the stream. */
typedef struct {
    void (*write)(void *context, const char *bytes, size_t count);
    void *context;
} iso_sink;

FILE *iso_open_sink(iso_sink *sink);

#endif
