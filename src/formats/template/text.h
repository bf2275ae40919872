/* Marked strings. They are valid UTF-8, and never change once made. */
#ifndef ISO_FORMATS_TEMPLATE_TEXT_H
#define ISO_FORMATS_TEMPLATE_TEXT_H

#include "formats/template/machine.h"

/* Starts zeroed. */
typedef struct {
    char *bytes;
    jinja_mark *marks;
    size_t length, capacity;
} jinja_writer;

/* For printf's "%.*s", cut to a length that suits a message. */
#define JINJA_SHOW(text) (int)((text).length < 300 ? (text).length : 300), (text).bytes

jinja_text iso_jinja_text(const char *string);
jinja_text iso_jinja_part(jinja_text text, size_t begin, size_t end);
bool iso_jinja_text_is(jinja_text text, const char *string);
bool iso_jinja_same_text(jinja_text a, jinja_text b);

/* Where `needle` first occurs at or after `from`, or SIZE_MAX. */
size_t iso_jinja_find(jinja *j, jinja_text text, jinja_text needle, size_t from);

/* Returns the character at `*at`, and moves `*at` past it. */
int32_t iso_jinja_next_character(jinja_text text, size_t *at);
size_t iso_jinja_count_characters(jinja *j, jinja_text text);

/* What Python's str.isspace() accepts. */
bool iso_jinja_is_space(int32_t character);

enum { JINJA_LEFT = 1, JINJA_RIGHT = 2 };

/* Strips the given characters, or white space if there are none, from one side or both. */
jinja_text iso_jinja_strip(jinja *j, jinja_text text, const jinja_text *characters, int sides);

/* Bytes that belong to no turn yet are given the current one. */
void iso_jinja_write(jinja *j, jinja_writer *out, jinja_text text);
void iso_jinja_write_string(jinja *j, jinja_writer *out, const char *string);

/* Writes what stands for byte `at` of `origin`, with that byte's mark. */
void iso_jinja_write_for(jinja *j, jinja_writer *out, jinja_text text, jinja_text origin, size_t at);
void iso_jinja_write_character(jinja *j, jinja_writer *out, int32_t character, jinja_text origin, size_t at);

jinja_text iso_jinja_written(const jinja_writer *out);

#endif
