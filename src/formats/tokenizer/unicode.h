/* Characters, and the alphabet in which byte-level tokenizers spell bytes. Text here is valid UTF-8. */
#ifndef ISO_TOKENIZER_UNICODE_H
#define ISO_TOKENIZER_UNICODE_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

static inline size_t iso_character_size(char first_byte)
{
    const unsigned char byte = first_byte;
    return 1 + (byte >= 0xC0) + (byte >= 0xE0) + (byte >= 0xF0);
}

int32_t iso_character_at(const char *text);

/* Where the character that ends at `end` starts. */
size_t iso_character_before(const char *text, size_t end);

bool iso_is_space(int32_t character);
bool iso_is_mark(int32_t character);
bool iso_is_word_character(int32_t character);

/* The length of the longest start of any bytes that is valid UTF-8. */
size_t iso_valid_length(const char *text, size_t length);

/* The number, from 1, of the line that holds a byte. */
size_t iso_line_at(const char *text, size_t offset);

/* A visible Latin-1 character stands for itself, and the other 68 bytes follow from U+0100, in order. */
static inline int32_t iso_byte_to_character(unsigned char byte)
{
    if (byte <= ' ')
        return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0)
        return 0x121 + (byte - 0x7F);
    return byte == 0xAD ? 0x143 : byte;
}

/* The inverse, or -1 for a character outside the alphabet. */
int iso_character_to_byte(int32_t character);

#endif
