/* Reads tokenizer.json. Jansson parses all of it but the vocabulary and the merges, which go straight into
 * tables: a tree of them takes several times as long, and Jansson refuses the key "\u0000". */
#include "formats/tokenizer/internal.h"

#include <string.h>

#include "base/error.h"
#include "base/file.h"
#include "formats/json.h"
#include "formats/tokenizer/unicode.h"

typedef struct {
    const char *at, *end;
} cursor;

static bool is_key(const char *quote, const char *after, const char *key)
{
    return (size_t)(after - quote) == strlen(key) + 2 && memcmp(quote + 1, key, strlen(key)) == 0;
}

/* Finds the brackets of "vocab" and "merges" in "model". A table that is absent or cut off keeps a NULL end.
 */
static void find_tables(cursor file, cursor *vocab, cursor *merges)
{
    ptrdiff_t depth = 0;
    bool in_model = false;
    cursor *table = NULL;
    for (const char *at = file.at, *next; at && at < file.end; at = next) {
        next = *at == '"' ? iso_json_skip_string(at, file.end) : at + 1;
        if (*at == '"' && next && depth == 1) {
            in_model = is_key(at, next, "model");
            table = NULL;
        } else if (*at == '"' && next && depth == 2 && in_model) {
            table = is_key(at, next, "vocab") ? vocab : is_key(at, next, "merges") ? merges : NULL;
        } else if (*at == '{' || *at == '[') {
            if (depth++ == 2 && table)
                *table = (cursor){at};
        } else if (*at == '}' || *at == ']') {
            if (--depth == 2 && table)
                table->end = next;
        }
    }
}

/* Parses the file with each table replaced by its line breaks, or by nothing, in brackets. */
static iso_status parse_around(cursor file, const cursor tables[2], bool keep_lines, const char *path,
                               json_t **document)
{
    iso_text rest = {0};
    iso_status status = ISO_OK;
    for (int i = 0; i < 2 && !status; i++) {
        if (!tables[i].end)
            continue;
        status = iso_extend(&rest, file.at, tables[i].at + 1 - file.at);
        for (const char *at = tables[i].at; keep_lines && !status && at < tables[i].end; at++)
            status = *at == '\n' ? iso_push(&rest, '\n') : ISO_OK;
        file.at = tables[i].end - 1;
    }
    if (!status)
        status = iso_extend(&rest, file.at, file.end - file.at);
    if (!status)
        status = iso_json_parse(rest.count ? rest.items : "", rest.count, path, 1, document);
    free(rest.items);
    return status;
}

static char peek(cursor *from)
{
    while (from->at < from->end &&
           (*from->at == ' ' || *from->at == '\n' || *from->at == '\r' || *from->at == '\t'))
        from->at++;
    return from->at < from->end ? *from->at : '\0';
}

static bool accept(cursor *from, char expected)
{
    const bool found = peek(from) == expected;
    from->at += found;
    return found;
}

static iso_status expect(cursor *from, char expected)
{
    return accept(from, expected) ? ISO_OK : iso_fail(ISO_INVALID, "expected '%c'", expected);
}

static iso_status append_string(cursor *from, iso_text *text)
{
    const char *after = peek(from) == '"' ? iso_json_skip_string(from->at, from->end) : NULL;
    if (!after)
        return iso_fail(ISO_INVALID, "expected a string");
    const char *quote = from->at;
    const size_t length = after - quote - 2;
    from->at = after;
    if (!memchr(quote + 1, '\\', length))
        return iso_extend(text, quote + 1, length);
    json_t *string = iso_json_read(quote, after - quote, JSON_DECODE_ANY | JSON_ALLOW_NUL, NULL);
    const iso_status status = string ? iso_extend(text, json_string_value(string), json_string_length(string))
                                     : iso_fail(ISO_INVALID, "a string has a wrong escape");
    json_decref(string);
    return status;
}

static iso_status read_token(iso_tokenizer *tokenizer, cursor *from, iso_text *spelling)
{
    ISO_TRY(append_string(from, spelling));
    ISO_TRY(expect(from, ':'));
    if (iso_valid_length(spelling->items, spelling->count) < spelling->count)
        return iso_fail(ISO_INVALID, "a token is not UTF-8");
    if (peek(from) < '0' || *from->at > '9')
        return iso_fail(ISO_INVALID, "expected a token's id");
    /* The table's closing bracket stops strtoll inside the file. */
    char *after;
    const int64_t id = strtoll(from->at, &after, 10);
    from->at = after;
    return iso_vocabulary_add(&tokenizer->vocabulary, spelling->items, spelling->count, id);
}

/* A merge is "left right" in older files, and ["left", "right"] in newer ones. */
static iso_status read_pair(cursor *from, iso_text *joined, size_t *left_length)
{
    const bool is_list = accept(from, '[');
    ISO_TRY(append_string(from, joined));
    if (is_list) {
        *left_length = joined->count;
        ISO_TRY(expect(from, ','));
        ISO_TRY(append_string(from, joined));
        return expect(from, ']');
    }
    char *space = memchr(joined->items, ' ', joined->count);
    if (!space)
        return iso_fail(ISO_INVALID, "a merge must be two tokens with a space between them");
    *left_length = space - joined->items;
    memmove(space, space + 1, --joined->count - *left_length);
    return ISO_OK;
}

static iso_status read_merge(iso_tokenizer *tokenizer, cursor *from, iso_text *joined)
{
    size_t left;
    ISO_TRY(read_pair(from, joined, &left));
    const iso_vocabulary *vocabulary = &tokenizer->vocabulary;
    const iso_merge merge = {
        iso_vocabulary_find(vocabulary, joined->items, left),
        iso_vocabulary_find(vocabulary, joined->items + left, joined->count - left),
        iso_vocabulary_find(vocabulary, joined->items, joined->count),
    };
    if (merge.left == ISO_NO_TOKEN || merge.right == ISO_NO_TOKEN || merge.merged == ISO_NO_TOKEN)
        return iso_fail(ISO_INVALID, "a merge uses or makes a token that the vocabulary lacks");
    return iso_push(&tokenizer->bpe.merges, merge);
}

typedef iso_status entry_reader(iso_tokenizer *tokenizer, cursor *from, iso_text *scratch);

static iso_status read_entries(iso_tokenizer *tokenizer, cursor *from, const char brackets[2],
                               entry_reader *read, iso_text *scratch)
{
    ISO_TRY(iso_reserve(scratch, 1));
    ISO_TRY(expect(from, brackets[0]));
    if (accept(from, brackets[1]))
        return ISO_OK;
    do {
        scratch->count = 0;
        ISO_TRY(read(tokenizer, from, scratch));
    } while (accept(from, ','));
    return expect(from, brackets[1]);
}

static iso_status read_table(iso_tokenizer *tokenizer, const char *path, cursor file, cursor table,
                             const char brackets[2], entry_reader *read)
{
    iso_text scratch = {0};
    const iso_status status = read_entries(tokenizer, &table, brackets, read, &scratch);
    free(scratch.items);
    return status ? iso_fail(status, "%s:%zu: %s", path, iso_line_at(file.at, table.at - file.at),
                             iso_error_message())
                  : ISO_OK;
}

static iso_status read_mapped(iso_tokenizer *tokenizer, const char *path, cursor file)
{
    cursor vocab = {0}, merges = {0};
    find_tables(file, &vocab, &merges);
    const bool swapped = vocab.end && merges.end && merges.at < vocab.at;
    const cursor in_order[2] = {swapped ? merges : vocab, swapped ? vocab : merges};
    /* Only an error message needs the line breaks. */
    if (parse_around(file, in_order, false, path, &tokenizer->document))
        ISO_TRY(parse_around(file, in_order, true, path, &tokenizer->document));
    const char *type = iso_json_string(json_object_get(tokenizer->document, "model"), "type", "BPE");
    if (strcmp(type, "BPE") != 0)
        return iso_fail(ISO_UNSUPPORTED, "%s: the model \"%s\" is not implemented; only BPE is", path, type);
    if (!vocab.end || !merges.end)
        return iso_fail(ISO_INVALID, "%s: \"model\" must have a \"vocab\" and \"merges\", as BPE does", path);
    ISO_TRY(read_table(tokenizer, path, file, vocab, "{}", read_token));
    return read_table(tokenizer, path, file, merges, "[]", read_merge);
}

iso_status iso_tokenizer_read_file(iso_tokenizer *tokenizer, const char *path)
{
    iso_mapping file;
    ISO_TRY(iso_map_file(path, &file));
    iso_status status = iso_json_check_size(file.size, path);
    if (!status)
        status = read_mapped(tokenizer, path, (cursor){file.data, file.data + file.size});
    iso_unmap_file(&file);
    return status;
}
