/* Template source to tokens, with Jinja's trim_blocks and lstrip_blocks on. */
#include <string.h>
#include <utf8proc.h>

#include "base/array.h"
#include "formats/template/syntax.h"

#define DIGITS "0123456789"
#define LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ_"

typedef struct {
    jinja *j;
    const char *start, *at, *end; /* a NUL follows the source */
    jinja_token *tokens;
    size_t count, capacity;
} lexer;

static jinja_text between(const char *begin, const char *end)
{
    return (jinja_text){begin, NULL, end - begin};
}

static void advance(lexer *l, const char *to)
{
    for (; l->at < to; l->at++)
        l->j->line += *l->at == '\n';
}

static jinja_token *emit(lexer *l, jinja_token_kind kind, const char *end)
{
    if (l->count == l->capacity) {
        l->capacity = ISO_MAX(64, 2 * l->capacity);
        l->tokens = iso_jinja_enlarge(l->j, l->tokens, l->count, l->capacity, sizeof *l->tokens);
    }
    l->tokens[l->count] = (jinja_token){kind, l->j->line, between(l->at, end)};
    advance(l, end);
    return &l->tokens[l->count++];
}

static void skip_space(lexer *l)
{
    advance(l, iso_jinja_strip(l->j, between(l->at, l->end), NULL, JINJA_LEFT).bytes);
}

/* Lines end in LF, and the last line's end is dropped. */
static void copy_source(lexer *l, jinja_text source)
{
    char *copy = iso_jinja_allocate(l->j, source.length + 1, 1);
    size_t length = 0;
    for (size_t at = 0, end = 0; at < source.length; at = end) {
        const int32_t character = iso_jinja_next_character(source, &end);
        if (character <= 0)
            iso_jinja_fail(l->j, "the template is not UTF-8 text; save it as UTF-8");
        if (character == '\r' && end < source.length && source.bytes[end] == '\n')
            continue;
        memcpy(copy + length, character == '\r' ? "\n" : source.bytes + at, end - at);
        length += end - at;
        l->j->line += copy[length - 1] == '\n';
    }
    if (length && copy[length - 1] == '\n')
        copy[--length] = '\0';
    l->j->line = 1;
    l->start = l->at = copy;
    l->end = copy + length;
}

static int32_t read_code(lexer *l, const char **at, int base, int fewest, int most)
{
    uint32_t code = 0;
    int count = 0;
    for (const char *digit;
         count < most && (digit = memchr(DIGITS "abcdef", **at | (**at > '9' ? 0x20 : 0), base));
         count++, ++*at)
        code = code * base + (*digit <= '9' ? *digit - '0' : *digit - 'a' + 10);
    if (count < fewest || !utf8proc_codepoint_valid((int32_t)code))
        iso_jinja_fail(l->j, "a string has an escape that is no character");
    return (int32_t)code;
}

/* Python's escapes. `at` follows the backslash, and the result follows the escape. */
static const char *read_escape(lexer *l, const char *at, jinja_writer *out)
{
    static const char letters[] = "ntrabfv\\'\"", meanings[] = "\n\t\r\a\b\f\v\\'\"";
    const char *letter = *at ? strchr(letters, *at) : NULL;
    const int hex_digits = *at == 'x' ? 2 : *at == 'u' ? 4 : *at == 'U' ? 8 : 0;
    int32_t character = '\\';
    if (*at == '\n')
        return at + 1;
    if (*at == 'N')
        iso_jinja_refuse(l->j, "the escape \\%c", *at);
    at += letter || hex_digits;
    if (letter)
        character = (unsigned char)meanings[letter - letters];
    else if (hex_digits)
        character = read_code(l, &at, 16, hex_digits, hex_digits);
    else if (*at >= '0' && *at <= '7')
        character = read_code(l, &at, 8, 1, 3);
    iso_jinja_write_character(l->j, out, character, iso_jinja_text(""), 0);
    return at;
}

static void lex_string(lexer *l)
{
    jinja_writer out = {0};
    const char *at = l->at + 1;
    while (*at != *l->at) {
        if (!*at)
            iso_jinja_fail(l->j, "a string is never closed");
        if (*at++ == '\\')
            at = read_escape(l, at, &out);
        else
            iso_jinja_write(l->j, &out, between(at - 1, at));
    }
    emit(l, TOKEN_CONSTANT, at + 1)->constant = jinja_string(iso_jinja_written(&out));
}

static void lex_number(lexer *l)
{
    const char *end = l->at + strspn(l->at, DIGITS);
    /* In calls.0.1 the digits are two indices. */
    const bool is_index = l->at[-1] == '.';
    if (!is_index && *end == '.' && strspn(end + 1, DIGITS))
        end += 1 + strspn(end + 1, DIGITS);
    if ((*end == 'e' || *end == 'E') && strspn(end + 1, "+-" DIGITS))
        end += 2 + strspn(end + 2, DIGITS);
    jinja_token *token = emit(l, TOKEN_CONSTANT, end);
    token->constant = iso_jinja_parse_number(l->j, token->spelling);
    if (token->constant.kind == JINJA_NONE)
        iso_jinja_refuse(l->j, "the number %.*s", JINJA_SHOW(token->spelling));
}

static size_t symbol_length(const char *at)
{
    static const char *const pairs[] = {"==", "!=", "<=", ">=", "//", "**"};
    for (size_t i = 0; i < ISO_COUNT(pairs); i++)
        if (!strncmp(at, pairs[i], 2))
            return 2;
    return strchr("+-*/%~<>=()[]{}.,:|", *at) != NULL;
}

/* After a tag, a minus drops all white space, and a plus keeps the line break that is otherwise dropped. */
static void trim_after(lexer *l, char sign, bool is_print)
{
    if (sign == '-')
        skip_space(l);
    else if (sign != '+' && !is_print && *l->at == '\n')
        advance(l, l->at + 1);
}

static void lex_inside(lexer *l, bool is_print)
{
    const char *close = is_print ? "}}" : "%}";
    for (int open_braces = 0;;) {
        skip_space(l);
        const char c = *l->at;
        const bool has_sign = c == '-' || (c == '+' && !is_print);
        if (!c)
            iso_jinja_fail(l->j, "the template ends before %s", close);
        if (open_braces <= 0 && !strncmp(l->at + has_sign, close, 2)) {
            emit(l, TOKEN_CLOSE, l->at + has_sign + 2);
            trim_after(l, c, is_print);
            return;
        }
        open_braces += (c == '{') - (c == '}');
        if (c == '"' || c == '\'')
            lex_string(l);
        else if (strchr(DIGITS, c))
            lex_number(l);
        else if (strchr(LETTERS, c))
            emit(l, TOKEN_NAME, l->at + strspn(l->at, LETTERS DIGITS));
        else if (symbol_length(l->at))
            emit(l, TOKEN_SYMBOL, l->at + symbol_length(l->at));
        else
            iso_jinja_fail(l->j, "unexpected byte 0x%02X", (unsigned char)c);
    }
}

/* Where the text before the tag at `open` ends, once the tag has taken its white space. */
static const char *text_end(lexer *l, const char *open)
{
    if (!*open || open[2] == '+' || (open[1] == '{' && open[2] != '-'))
        return open;
    const char *stripped = l->at + iso_jinja_strip(l->j, between(l->at, open), NULL, JINJA_RIGHT).length;
    if (open[2] == '-')
        return stripped;
    const char *line = open;
    while (line > stripped && line[-1] != '\n')
        line--;
    return line == l->start || line[-1] == '\n' ? line : open;
}

static void skip_comment(lexer *l)
{
    const char *close = strstr(l->at, "#}");
    if (!close)
        iso_jinja_fail(l->j, "a comment is never closed");
    const char *sign = close > l->at ? close - 1 : close;
    advance(l, close + 2);
    trim_after(l, *sign, false);
}

const jinja_token *iso_jinja_lex(jinja *j, jinja_text source)
{
    lexer l = {.j = j};
    copy_source(&l, source);
    while (l.at < l.end) {
        const char *open = l.at;
        while (*open && !(open[0] == '{' && open[1] && strchr("{%#", open[1])))
            open++;
        const char *end = text_end(&l, open);
        if (end > l.at)
            emit(&l, TOKEN_TEXT, end);
        advance(&l, open);
        if (!*open)
            break;
        const char *inside = open + 2 + (open[2] == '-' || open[2] == '+');
        if (open[1] == '#') {
            advance(&l, inside);
            skip_comment(&l);
        } else {
            emit(&l, open[1] == '{' ? TOKEN_OPEN_PRINT : TOKEN_OPEN_TAG, inside);
            lex_inside(&l, open[1] == '{');
        }
    }
    emit(&l, TOKEN_END, l.end);
    return l.tokens;
}
