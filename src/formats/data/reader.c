/* What the readers of all formats share: lines and encodings. */
#include "formats/data/reader.h"

#include <inttypes.h>
#include <utf8proc.h>

#include "base/error.h"

const char *iso_line_end(const char *at, const char *end)
{
    while (at < end && *at != '\n' && *at != '\r')
        at++;
    return at;
}

const char *iso_next_line(const char *line_end, const char *end)
{
    if (line_end < end && *line_end == '\r')
        line_end++;
    return line_end + (line_end < end && *line_end == '\n');
}

const char *iso_skip_blanks(const char *at, const char *end)
{
    while (at < end && (*at == ' ' || *at == '\t' || *at == '\n' || *at == '\r'))
        at++;
    return at;
}

void iso_reader_advance(iso_reader *reader, const char *to)
{
    for (const char *at = reader->at; at < to; at++)
        reader->line += *at == '\n' || (*at == '\r' && iso_next_line(at, reader->end) == at + 1);
    reader->at = to;
}

iso_status iso_check_text(const iso_reader *reader, const char *to)
{
    for (const char *at = reader->at; at < to;) {
        utf8proc_int32_t character = (unsigned char)*at;
        const utf8proc_ssize_t size =
            character < 0x80 ? 1 : utf8proc_iterate((const utf8proc_uint8_t *)at, to - at, &character);
        /* No text holds NUL, and UTF-16 is full of it. */
        if (size < 0 || !character) {
            iso_reader place = *reader;
            iso_reader_advance(&place, at);
            return iso_fail(ISO_INVALID,
                            "%s:%" PRId64 ": byte 0x%02X is not UTF-8 text; save the file as UTF-8",
                            reader->path, place.line, (unsigned char)*at);
        }
        at += size;
    }
    return ISO_OK;
}

iso_status iso_check_row_size(const iso_reader *reader, int64_t line, size_t size)
{
    if (size <= ISO_MAX_ROW_BYTES)
        return ISO_OK;
    return iso_fail(ISO_INVALID,
                    "%s:%" PRId64 ": the row is over %d MiB, or never ends; split it, or check its "
                    "quotes and brackets",
                    reader->path, line, ISO_MAX_ROW_BYTES >> 20);
}
