#include "formats/template/machine.h"

#include <stdalign.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"

enum { MAX_MEMORY = 512 << 20, MAX_STEPS = 100 * 1000 * 1000, MAX_DEPTH = 400, BLOCK_BYTES = 32 << 10 };

struct jinja_block {
    struct jinja_block *next;
    size_t used, size;
    alignas(max_align_t) char bytes[];
};

iso_status iso_jinja_guard(jinja *j, void (*body)(jinja *j, void *argument), void *argument)
{
    if (!setjmp(j->escape))
        body(j, argument);
    return j->status;
}

void iso_jinja_raise(jinja *j, iso_status status, const char *format, ...)
{
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    j->status = iso_fail(status, "%s:%d: %s", j->name, j->line, message);
    longjmp(j->escape, 1);
}

void *iso_jinja_allocate(jinja *j, size_t count, size_t size)
{
    if (count > (MAX_MEMORY - j->memory) / size)
        iso_jinja_fail(j, "the template needs over %d MiB; shorten the conversation, or fix the template",
                       MAX_MEMORY >> 20);
    const size_t bytes = ISO_ROUND_UP(count * size, alignof(max_align_t));
    j->memory += bytes;
    struct jinja_block *block = j->blocks;
    if (!block || block->size - block->used < bytes) {
        const size_t room = ISO_MAX(bytes, BLOCK_BYTES);
        block = malloc(sizeof *block + room);
        if (!block)
            iso_jinja_raise(j, ISO_NO_MEMORY, "out of memory");
        *block = (struct jinja_block){.next = j->blocks, .size = room};
        j->blocks = block;
    }
    block->used += bytes;
    return memset(block->bytes + block->used - bytes, 0, bytes);
}

void *iso_jinja_enlarge(jinja *j, const void *items, size_t count, size_t capacity, size_t size)
{
    void *larger = iso_jinja_allocate(j, capacity, size);
    return count ? memcpy(larger, items, count * size) : larger;
}

void iso_jinja_free_blocks(struct jinja_block *blocks)
{
    while (blocks) {
        struct jinja_block *next = blocks->next;
        free(blocks);
        blocks = next;
    }
}

void iso_jinja_charge(jinja *j, size_t steps)
{
    j->steps += steps;
    if (j->steps > MAX_STEPS)
        iso_jinja_fail(j, "the template takes over %d steps; shorten the conversation, or fix the template",
                       MAX_STEPS);
}

void iso_jinja_enter(jinja *j)
{
    iso_jinja_charge(j, 1);
    if (++j->depth > MAX_DEPTH)
        iso_jinja_fail(j, "the template or its data is nested over %d deep", MAX_DEPTH);
}

void iso_jinja_leave(jinja *j)
{
    j->depth--;
}
