/* The state of one parse or one rendering: its memory, its limits and its way out.
 *
 * All memory comes from one arena, so a failure can jump straight back to iso_jinja_guard without a leak. */
#ifndef ISO_FORMATS_TEMPLATE_MACHINE_H
#define ISO_FORMATS_TEMPLATE_MACHINE_H

#include <setjmp.h>

#include "formats/template/jinja.h"

typedef struct {
    jmp_buf escape;
    iso_status status;
    const char *name;
    int line;

    struct jinja_block *blocks;
    size_t memory, steps;
    int depth;

    const struct tm *date;
    jinja_mark turn; /* the message that the innermost loop over messages is at */
    bool has_generation_blocks;
} jinja;

iso_status iso_jinja_guard(jinja *j, void (*body)(jinja *j, void *argument), void *argument);

/* The message gets the template's name and the current line in front. */
__attribute__((noreturn, format(printf, 3, 4))) void iso_jinja_raise(jinja *j, iso_status status,
                                                                     const char *format, ...);
#define iso_jinja_fail(j, ...) iso_jinja_raise(j, ISO_INVALID, __VA_ARGS__)
#define iso_jinja_refuse(j, what, ...) \
    iso_jinja_raise(j, ISO_UNSUPPORTED, what " is not supported", __VA_ARGS__)

/* Zeroed memory, which lasts until the blocks are freed. */
__attribute__((returns_nonnull)) void *iso_jinja_allocate(jinja *j, size_t count, size_t size);
void iso_jinja_free_blocks(struct jinja_block *blocks);

/* Returns a copy of an array's first `count` items with room for `capacity`. */
__attribute__((returns_nonnull)) void *iso_jinja_enlarge(jinja *j, const void *items, size_t count,
                                                         size_t capacity, size_t size);

/* Work that takes no memory is charged in steps: one for each node, item or byte that it visits. */
void iso_jinja_charge(jinja *j, size_t steps);

/* Around every recursive call. */
void iso_jinja_enter(jinja *j);
void iso_jinja_leave(jinja *j);

#endif
