/* Fetching the next area's operands a few cache lines at a time, from inside the loops that work on this
 * one. The processor's own prefetcher follows one long stream well, but not several short ones. */
#ifndef ISO_CPU_FETCH_H
#define ISO_CPU_FETCH_H

#include "simd.h"

enum { LINE_BYTES = 64, MOST_STRIPES = 16, FETCH = 8 /* lines for each row of a pass over a tile */ };

/* How many words ahead a loop that reads straight through memory fetches. */
enum { AHEAD = 1024, WEIGHTS_AHEAD = 2 * AHEAD /* for decoding, which does little else */ };

/* `rows` runs of `lines` lines, `step` bytes apart. */
typedef struct {
    const char *at;
    size_t step;
    int rows, lines;
    bool writes;
} stripe;

typedef struct {
    stripe stripes[MOST_STRIPES];
    int count;
} fetch_list;

static inline void fetch_lines(const void *from, size_t words, bool writes)
{
    const char *at = from, *end = at + words * sizeof(iso_word);
    if (writes)
        for (; at < end; at += LINE_BYTES)
            __builtin_prefetch(at, 1);
    else
        for (; at < end; at += LINE_BYTES)
            __builtin_prefetch(at, 0, 2);
}

/* Fetches STREAMED_PAGES lines of a long stream, one from each of the next few pages. Some cores read
 * faster that way than page by page. */
V_INLINE void fetch_streamed(const void *at)
{
    enum { PAGE = 4096, SPAN = STREAMED_PAGES * PAGE };
    const char *ahead = (const char *)at + SPAN - PAGE;
    const size_t place = (uintptr_t)ahead % SPAN;
    UNROLLED (int page = 0; page < STREAMED_PAGES; page++)
        __builtin_prefetch(ahead - place + place / STREAMED_PAGES + page * PAGE);
}

/* Fetches whole runs from the list's end until `lines` lines are on their way. */
static inline void fetch_some(fetch_list *list, int lines)
{
    while (lines > 0 && list->count) {
        stripe *s = &list->stripes[list->count - 1];
        fetch_lines(s->at, s->lines * ISO_LANES, s->writes);
        s->at += s->step;
        lines -= s->lines;
        list->count -= !--s->rows;
    }
}

#endif
