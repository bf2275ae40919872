#include "infer/pages.h"

#include <stdlib.h>

#include "arith/random.h"
#include "base/error.h"

enum { FIRST_NAME = 2 }; /* the lower ones stand for the empty prefix of each variant */

iso_status iso_pages_open(iso_pages *pages, int count)
{
    *pages = (iso_pages){calloc(count, sizeof(iso_page)), count, count, .names = FIRST_NAME};
    pages->buckets = calloc(count, sizeof *pages->buckets);
    TAILQ_INIT(&pages->idle);
    return pages->pages && pages->buckets ? ISO_OK : iso_no_memory();
}

void iso_pages_close(iso_pages *pages)
{
    free(pages->pages);
    free(pages->buckets);
}

static void forget_page(iso_page *page)
{
    if (page->name)
        LIST_REMOVE(page, in_bucket);
    page->name = 0;
}

void iso_pages_forget(iso_pages *pages)
{
    for (int i = 0; i < pages->touched; i++)
        forget_page(&pages->pages[i]);
}

static uint64_t prefix_of(const iso_page_list *list)
{
    return list->named ? list->prefix : list->variant;
}

static struct iso_bucket *bucket_of(const iso_pages *pages, uint64_t parent, const int32_t *tokens)
{
    uint32_t hash = (uint32_t)parent;
    for (int i = 0; i < ISO_RUN; i++)
        hash = iso_hash(hash) + (uint32_t)tokens[i];
    return &pages->buckets[iso_hash(hash) % pages->count];
}

static iso_page *find(const iso_pages *pages, uint64_t parent, const int32_t *tokens)
{
    iso_page *page = LIST_FIRST(bucket_of(pages, parent, tokens));
    while (page && (page->parent != parent || memcmp(page->tokens, tokens, sizeof page->tokens) != 0))
        page = LIST_NEXT(page, in_bucket);
    return page;
}

/* The list has room for one more. */
static void hold(iso_pages *pages, iso_page_list *list, iso_page *page)
{
    if (!page->holders++) {
        TAILQ_REMOVE(&pages->idle, page, in_idle);
        pages->idle_count--;
    }
    list->table.items[list->table.count++] = (int32_t)(page - pages->pages);
}

iso_status iso_pages_reuse(iso_pages *pages, iso_page_list *list, const int32_t *ids, int length)
{
    ISO_TRY(iso_reserve(&list->table, (size_t)length / ISO_RUN));
    for (; list->named < length / ISO_RUN; list->named++) {
        iso_page *page = find(pages, prefix_of(list), ids + (size_t)list->named * ISO_RUN);
        if (!page)
            break;
        hold(pages, list, page);
        list->prefix = page->name;
    }
    return ISO_OK;
}

int iso_pages_missing(const iso_page_list *list, int length)
{
    return ISO_MAX(0, ISO_CEIL_DIV(length, ISO_RUN) - (int)list->table.count);
}

iso_status iso_pages_take(iso_pages *pages, iso_page_list *list, int length)
{
    const int missing = iso_pages_missing(list, length);
    ISO_TRY(iso_reserve(&list->table, (size_t)missing));
    for (int i = 0; i < missing; i++) {
        iso_page *page = TAILQ_FIRST(&pages->idle);
        if (!page || (page->name && pages->touched < pages->count)) {
            page = &pages->pages[pages->touched++];
            TAILQ_INSERT_HEAD(&pages->idle, page, in_idle);
        }
        forget_page(page);
        hold(pages, list, page);
    }
    return ISO_OK;
}

void iso_pages_offer(iso_pages *pages, iso_page_list *list, const int32_t *ids, int length)
{
    for (; list->named < length / ISO_RUN; list->named++) {
        const int32_t *tokens = ids + (size_t)list->named * ISO_RUN;
        iso_page *page = find(pages, prefix_of(list), tokens);
        if (!page) {
            page = &pages->pages[list->table.items[list->named]];
            page->name = pages->names++;
            page->parent = prefix_of(list);
            memcpy(page->tokens, tokens, sizeof page->tokens);
            struct iso_bucket *bucket = bucket_of(pages, page->parent, tokens);
            LIST_INSERT_HEAD(bucket, page, in_bucket);
        }
        list->prefix = page->name;
    }
}

/* From the last page back, so that a prefix outlasts what continues it. */
void iso_pages_release(iso_pages *pages, iso_page_list *list)
{
    while (list->table.count) {
        iso_page *page = &pages->pages[list->table.items[--list->table.count]];
        if (--page->holders)
            continue;
        if (page->name)
            TAILQ_INSERT_TAIL(&pages->idle, page, in_idle);
        else
            TAILQ_INSERT_HEAD(&pages->idle, page, in_idle);
        pages->idle_count++;
    }
    list->named = 0;
}
