/* JSON as Python writes it, read with Jansson.
 *
 * A leading byte-order mark is skipped, and strings may hold \u0000. Jansson has no value for three things
 * that model files contain: an integer past 64 bits becomes a real, Infinity becomes the largest real, and
 * NaN becomes null. Results are the caller's to json_decref(). */
#ifndef ISO_FORMATS_JSON_H
#define ISO_FORMATS_JSON_H

#include <jansson.h>
#include <stdbool.h>

#include "isobit/status.h"

/* How many of Jansson's allocations have failed on this thread. */
unsigned iso_json_failures(void);

/* json_loadb and json_dumps, except that they give NULL whenever memory has run out. Jansson's own may then
 * drop bytes and go on. */
json_t *iso_json_read(const char *text, size_t length, size_t flags, json_error_t *error);
char *iso_json_write(const json_t *value, size_t flags);

/* A string, or NULL for a text that is not UTF-8, as a path may be. Fails only if memory runs out. */
iso_status iso_json_text(const char *text, json_t **string);

/* Refuses a text so long that its values could take all memory. */
iso_status iso_json_check_size(size_t length, const char *where);

/* Parses any one value. Errors name `where`, and count lines from `first_line`. */
iso_status iso_json_parse(const char *text, size_t length, const char *where, size_t first_line,
                          json_t **value);

/* Reads a file that holds an object. */
iso_status iso_json_load(const char *path, json_t **object);

/* The same for a file in a folder, except that an absent file gives NULL, which json_object_get() accepts. */
iso_status iso_json_load_optional(const char *folder, const char *name, json_t **object);

/* Writes atomically, indented, with reals that read back as the same values. */
iso_status iso_json_save(const char *path, const json_t *value);

/* A member, or NULL if it is absent or null. */
json_t *iso_json_get(const json_t *object, const char *key);

/* A member that is a string, or else `fallback`. */
const char *iso_json_string(const json_t *object, const char *key, const char *fallback);

/* A member that is true or false, or else `fallback`. */
bool iso_json_flag(const json_t *object, const char *key, bool fallback);

/* For objects whose "type" says what they are. A refusal names the type and its `role`. */
bool iso_json_has_type(const json_t *object, const char *type);
iso_status iso_json_refuse_type(const json_t *object, const char *role);

/* What follows the string that opens at `quote`, or NULL if it does not close before `end`. */
const char *iso_json_skip_string(const char *quote, const char *end);

#endif
