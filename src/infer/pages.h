/* Who holds which page of the KV cache, and which prefix each page continues. */
#ifndef ISO_INFER_PAGES_H
#define ISO_INFER_PAGES_H

#include <stdbool.h>
#include <sys/queue.h>

#include "base/array.h"
#include "graph/call.h"

typedef struct iso_page {
    int holders;
    /* A full page is found again by the name of the prefix before it and its own tokens. Names are never
     * used twice, so an equal name means an equal prefix. 0: it has none. */
    uint64_t name, parent;
    int32_t tokens[ISO_RUN];
    LIST_ENTRY(iso_page) in_bucket;
    TAILQ_ENTRY(iso_page) in_idle;
} iso_page;

typedef struct {
    iso_page *pages;
    int count, idle_count;
    int touched; /* the pages from here on have never been used, and take no memory on a CPU */
    TAILQ_HEAD(, iso_page) idle; /* the nameless, then the named from the longest unused on */
    LIST_HEAD(iso_bucket, iso_page) * buckets;
    uint64_t names;
} iso_pages;

/* One sequence's pages, in order. */
typedef struct {
    ISO_ARRAY(int32_t) table;
    int named;       /* how many of them have been offered for reuse */
    uint64_t prefix; /* the name of what those hold, if there are any */
    bool variant;    /* sequences of different variants share nothing */
} iso_page_list;

iso_status iso_pages_open(iso_pages *pages, int count);
void iso_pages_close(iso_pages *pages);

/* Makes every prefix unknown. No page may be held. */
void iso_pages_forget(iso_pages *pages);

/* Starts an empty list with the known pages that lie within `ids`. */
iso_status iso_pages_reuse(iso_pages *pages, iso_page_list *list, const int32_t *ids, int length);

/* How many pages the list lacks to hold `length` tokens. */
int iso_pages_missing(const iso_page_list *list, int length);
/* Takes them. That many must be idle. */
iso_status iso_pages_take(iso_pages *pages, iso_page_list *list, int length);

/* Offers the pages that lie within `ids` for reuse. */
void iso_pages_offer(iso_pages *pages, iso_page_list *list, const int32_t *ids, int length);

/* Leaves the list empty. */
void iso_pages_release(iso_pages *pages, iso_page_list *list);

#endif
