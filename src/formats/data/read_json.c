/* Finds where each JSON row starts and ends. Jansson parses the rows one by one, so no file is held whole. */
#include <inttypes.h>

#include "base/array.h"
#include "base/error.h"
#include "formats/data/reader.h"

/* Searches stop just past the longest row that is allowed. */
static const char *search_end(const iso_reader *reader)
{
    return reader->at + ISO_MIN(reader->end - reader->at, ISO_MAX_ROW_BYTES + 1);
}

static iso_status take_row(iso_reader *reader, const char *end, iso_record *record)
{
    ISO_TRY(iso_check_row_size(reader, reader->line, end - reader->at));
    ISO_TRY(iso_check_text(reader, end));
    *record = (iso_record){.bytes = reader->at, .size = end - reader->at, .line = reader->line};
    iso_reader_advance(reader, end);
    return ISO_OK;
}

bool iso_has_row_per_line(const iso_reader *reader)
{
    const char *first = iso_skip_blanks(reader->at, reader->end);
    if (first == reader->end || *first != '{')
        return first == reader->end || *first != '[';
    const char *second = iso_skip_blanks(first + 1, reader->end);
    return iso_line_end(first, second) == second;
}

iso_status iso_next_json_line(iso_reader *reader, iso_record *record)
{
    iso_reader_advance(reader, iso_skip_blanks(reader->at, reader->end));
    if (reader->at == reader->end)
        return ISO_OK;
    return take_row(reader, iso_line_end(reader->at, search_end(reader)), record);
}

/* A line break inside a string also ends the object, so that the parser reports that line. */
static const char *object_end(const char *at, const char *end)
{
    size_t depth = 0;
    for (bool in_string = false; at < end;) {
        const char c = *at++;
        if (c == '"')
            in_string = !in_string;
        else if (in_string && c == '\\')
            at += at < end;
        else if (in_string ? c == '\n' : c == '}' && !--depth)
            break;
        else if (!in_string && c == '{')
            depth++;
    }
    return at;
}

static iso_status expected(const iso_reader *reader, const char *what)
{
    ISO_TRY(iso_check_text(reader, iso_line_end(reader->at, search_end(reader))));
    return iso_fail(ISO_INVALID, "%s:%" PRId64 ": expected %s", reader->path, reader->line, what);
}

iso_status iso_next_json_value(iso_reader *reader, iso_record *record)
{
    for (;; reader->at++) {
        iso_reader_advance(reader, iso_skip_blanks(reader->at, reader->end));
        const bool outside = reader->json_place == ISO_OUTSIDE_ARRAY;
        const bool after_element = reader->json_place == ISO_AFTER_ELEMENT;
        if (reader->at == reader->end)
            return outside ? ISO_OK : expected(reader, "the array's closing ]; the file may be cut short");
        const char c = *reader->at;
        if (outside ? c == '[' : after_element && c == ',')
            reader->json_place = ISO_BEFORE_ELEMENT;
        else if (!outside && c == ']')
            reader->json_place = ISO_OUTSIDE_ARRAY;
        else if (after_element)
            return expected(reader, "a comma or ] after the row");
        else if (c != '{')
            return expected(reader, "a row, which is an object such as {\"text\": \"...\"}");
        else
            break;
    }
    if (reader->json_place == ISO_BEFORE_ELEMENT)
        reader->json_place = ISO_AFTER_ELEMENT;
    return take_row(reader, object_end(reader->at, search_end(reader)), record);
}
