#include "formats/tokenizer/unicode.h"

#include <utf8proc.h>

int32_t iso_character_at(const char *text)
{
    int32_t character = (unsigned char)*text;
    if (character >= 0x80)
        utf8proc_iterate((const uint8_t *)text, (utf8proc_ssize_t)iso_character_size(*text), &character);
    return character;
}

size_t iso_character_before(const char *text, size_t end)
{
    do
        end--;
    while ((text[end] & 0xC0) == 0x80);
    return end;
}

bool iso_is_space(int32_t character)
{
    const utf8proc_category_t category = utf8proc_category(character);
    return (character >= '\t' && character <= '\r') || character == 0x85 ||
           (category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP);
}

bool iso_is_mark(int32_t character)
{
    const utf8proc_category_t category = utf8proc_category(character);
    return category >= UTF8PROC_CATEGORY_MN && category <= UTF8PROC_CATEGORY_ME;
}

bool iso_is_word_character(int32_t character)
{
    const utf8proc_category_t category = utf8proc_category(character);
    const bool joiner = character == 0x200C || character == 0x200D;
    /* Letters, marks, decimal digits and letter-like numbers are neighbours in the enumeration. */
    return joiner || category == UTF8PROC_CATEGORY_PC ||
           (category >= UTF8PROC_CATEGORY_LU && category <= UTF8PROC_CATEGORY_NL);
}

size_t iso_valid_length(const char *text, size_t length)
{
    size_t at = 0;
    while (at < length) {
        int32_t character;
        const uint8_t *bytes = (const uint8_t *)text + at;
        const utf8proc_ssize_t size =
            *bytes < 0x80 ? 1 : utf8proc_iterate(bytes, (utf8proc_ssize_t)(length - at), &character);
        if (size < 0)
            break;
        at += size;
    }
    return at;
}

size_t iso_line_at(const char *text, size_t offset)
{
    size_t line = 1;
    for (size_t at = 0; at < offset; at++)
        line += text[at] == '\n';
    return line;
}

int iso_character_to_byte(int32_t character)
{
    int byte = character;
    if (character == 0x143)
        byte = 0xAD;
    else if (character >= 0x121)
        byte = character - 0x121 + 0x7F;
    else if (character >= 0x100)
        byte = character - 0x100;
    return byte <= UINT8_MAX && iso_byte_to_character(byte) == character ? byte : -1;
}
