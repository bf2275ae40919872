#include "formats/template/text.h"

#include <string.h>
#include <utf8proc.h>

#include "base/array.h"

/* Bytes that the C library compares in about the time of one step. */
enum { BYTES_PER_STEP = 16 };

jinja_text iso_jinja_text(const char *string)
{
    return (jinja_text){string, NULL, strlen(string)};
}

jinja_text iso_jinja_part(jinja_text text, size_t begin, size_t end)
{
    return (jinja_text){text.bytes + begin, text.marks ? text.marks + begin : NULL, end - begin};
}

bool iso_jinja_same_text(jinja_text a, jinja_text b)
{
    return a.length == b.length && !memcmp(a.bytes, b.bytes, a.length);
}

bool iso_jinja_text_is(jinja_text text, const char *string)
{
    return iso_jinja_same_text(text, iso_jinja_text(string));
}

size_t iso_jinja_find(jinja *j, jinja_text text, jinja_text needle, size_t from)
{
    const char *found = memmem(text.bytes + from, text.length - from, needle.bytes, needle.length);
    const size_t at = found ? (size_t)(found - text.bytes) : text.length;
    iso_jinja_charge(j, 1 + (at - from + needle.length) / BYTES_PER_STEP);
    return found ? at : SIZE_MAX;
}

int32_t iso_jinja_next_character(jinja_text text, size_t *at)
{
    utf8proc_int32_t character;
    const utf8proc_ssize_t size =
        utf8proc_iterate((const utf8proc_uint8_t *)text.bytes + *at, text.length - *at, &character);
    *at += ISO_MAX(size, 1);
    return character;
}

static bool continues_character(char byte)
{
    return (byte & 0xC0) == 0x80;
}

size_t iso_jinja_count_characters(jinja *j, jinja_text text)
{
    iso_jinja_charge(j, text.length);
    size_t count = 0;
    for (size_t i = 0; i < text.length; i++)
        count += !continues_character(text.bytes[i]);
    return count;
}

bool iso_jinja_is_space(int32_t character)
{
    const utf8proc_property_t *about = utf8proc_get_property(character);
    return about->category == UTF8PROC_CATEGORY_ZS || about->bidi_class == UTF8PROC_BIDI_CLASS_WS ||
           about->bidi_class == UTF8PROC_BIDI_CLASS_B || about->bidi_class == UTF8PROC_BIDI_CLASS_S;
}

/* The size of the character at `at` if it is one to strip, or else 0. */
static size_t strippable(jinja *j, jinja_text text, size_t at, const jinja_text *characters)
{
    size_t end = at;
    const int32_t character = iso_jinja_next_character(text, &end);
    iso_jinja_charge(j, 1);
    const bool stripped = characters
                              ? iso_jinja_find(j, *characters, iso_jinja_part(text, at, end), 0) != SIZE_MAX
                              : iso_jinja_is_space(character);
    return stripped ? end - at : 0;
}

jinja_text iso_jinja_strip(jinja *j, jinja_text text, const jinja_text *characters, int sides)
{
    size_t begin = 0, end = text.length;
    for (size_t size = 1; (sides & JINJA_LEFT) && begin < end && size; begin += size)
        size = strippable(j, text, begin, characters);
    while ((sides & JINJA_RIGHT) && begin < end) {
        size_t last = end - 1;
        while (last > begin && continues_character(text.bytes[last]))
            last--;
        if (!strippable(j, text, last, characters))
            break;
        end = last;
    }
    return iso_jinja_part(text, begin, end);
}

static void write_marked(jinja *j, jinja_writer *out, jinja_text text, jinja_mark added)
{
    if (out->capacity - out->length < text.length) {
        out->capacity = ISO_MAX(2 * out->capacity, out->length + text.length);
        out->bytes = iso_jinja_enlarge(j, out->bytes, out->length, out->capacity, 1);
        out->marks = iso_jinja_enlarge(j, out->marks, out->length, out->capacity, sizeof(jinja_mark));
    }
    for (size_t i = 0; i < text.length; i++) {
        const jinja_mark mark = (text.marks ? text.marks[i] : 0) | added;
        out->bytes[out->length] = text.bytes[i];
        out->marks[out->length++] = mark & JINJA_TURN ? mark : mark | j->turn;
    }
}

void iso_jinja_write(jinja *j, jinja_writer *out, jinja_text text)
{
    write_marked(j, out, text, 0);
}

void iso_jinja_write_string(jinja *j, jinja_writer *out, const char *string)
{
    iso_jinja_write(j, out, iso_jinja_text(string));
}

void iso_jinja_write_for(jinja *j, jinja_writer *out, jinja_text text, jinja_text origin, size_t at)
{
    write_marked(j, out, text, origin.marks ? origin.marks[at] : 0);
}

void iso_jinja_write_character(jinja *j, jinja_writer *out, int32_t character, jinja_text origin, size_t at)
{
    utf8proc_uint8_t bytes[4];
    const size_t length = utf8proc_encode_char(character, bytes);
    iso_jinja_write_for(j, out, (jinja_text){(const char *)bytes, NULL, length}, origin, at);
}

jinja_text iso_jinja_written(const jinja_writer *out)
{
    return (jinja_text){out->length ? out->bytes : "", out->marks, out->length};
}
