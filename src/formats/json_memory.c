/* Noticing the failed allocations that Jansson passes over. Its allocator, whichever the program has chosen,
 * stays in use behind one that counts them. */
#include "formats/json.h"

#include <pthread.h>
#include <stdio.h>

#include "base/error.h"

static json_malloc_t allocate;
static json_free_t release;
static _Thread_local unsigned failures;

static void *allocate_and_count(size_t size)
{
    void *memory = allocate(size);
    failures += !memory;
    return memory;
}

static void start_counting(void)
{
    json_get_alloc_funcs(&allocate, &release);
    json_set_alloc_funcs(allocate_and_count, release);
}

unsigned iso_json_failures(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start_counting);
    return failures;
}

json_t *iso_json_read(const char *text, size_t length, size_t flags, json_error_t *error)
{
    const unsigned before = iso_json_failures();
    json_t *value = json_loadb(text, length, flags, error);
    if (failures == before)
        return value;
    json_decref(value);
    if (error) {
        snprintf(error->text, sizeof error->text, "out of memory");
        error->text[JSON_ERROR_TEXT_LENGTH - 1] = json_error_out_of_memory; /* where json_error_code looks */
    }
    return NULL;
}

char *iso_json_write(const json_t *value, size_t flags)
{
    const unsigned before = iso_json_failures();
    char *text = json_dumps(value, flags);
    if (failures == before)
        return text;
    release(text);
    return NULL;
}

iso_status iso_json_text(const char *text, json_t **string)
{
    const unsigned before = iso_json_failures();
    *string = json_string(text);
    return failures == before ? ISO_OK : iso_no_memory();
}
