/* Values as text: Python's str() and repr(), and json.dumps(). */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <utf8proc.h>

#include "formats/template/value.h"

/* Python's spelling if `json` is NULL. */
typedef struct {
    jinja *j;
    jinja_writer out;
    const jinja_json_style *json;
    int level;
} printer;

static void put(printer *p, const char *string)
{
    iso_jinja_write_string(p->j, &p->out, string);
}

/* The fewest digits that read back as `real`, and the power of ten of the first. */
static int shortest_digits(double real, char digits[20])
{
    char text[40];
    int decimals = 0;
    do
        snprintf(text, sizeof text, "%.*e", decimals, real);
    while (strtod(text, NULL) != real && ++decimals < 17);
    const char *at = text;
    for (; *at != 'e'; at++)
        if (*at >= '0' && *at <= '9')
            *digits++ = *at;
    *digits = '\0';
    return (int)strtol(at + 1, NULL, 10);
}

static void print_real(printer *p, double real)
{
    static const char zeros[] = "0000000000000000";
    if (!isfinite(real))
        iso_jinja_fail(p->j, "a number is too large to print");
    char digits[20], text[64];
    const int power = shortest_digits(real, digits), count = (int)strlen(digits);
    if (power < -4 || power >= 16)
        snprintf(text, sizeof text, "%c%s%se%+03d", digits[0], count > 1 ? "." : "", digits + 1, power);
    else if (power < 0)
        snprintf(text, sizeof text, "0.%.*s%s", -power - 1, zeros, digits);
    else if (count <= power + 1)
        snprintf(text, sizeof text, "%s%.*s.0", digits, power + 1 - count, zeros);
    else
        snprintf(text, sizeof text, "%.*s.%s", power + 1, digits, digits + power + 1);
    put(p, signbit(real) ? "-" : "");
    put(p, text);
}

static bool is_printable(int32_t character)
{
    const utf8proc_category_t category = utf8proc_category(character);
    return character == ' ' || (category != UTF8PROC_CATEGORY_CN && category < UTF8PROC_CATEGORY_ZS);
}

/* Leaves `escape` empty for a character that stands for itself. */
static void escape_character(const printer *p, int32_t c, char quote, char escape[32])
{
    const char *controls = p->json ? "\n\r\t\b\f" : "\n\r\t";
    const char *control = c > 0 && c < ' ' ? strchr(controls, c) : NULL;
    *escape = '\0';
    if (c == quote || c == '\\' || control)
        snprintf(escape, 32, "\\%c", control ? "nrtbf"[control - controls] : c);
    else if (!p->json && !is_printable(c))
        snprintf(escape, 32, c < 0x100 ? "\\x%02x" : c < 0x10000 ? "\\u%04x" : "\\U%08x", c);
    else if (p->json && p->json->ensure_ascii && c >= 0x10000)
        snprintf(escape, 32, "\\u%04x\\u%04x", 0xD7C0 + (c >> 10), 0xDC00 + (c & 0x3FF));
    else if (p->json && (c < ' ' || (p->json->ensure_ascii && c > '~')))
        snprintf(escape, 32, "\\u%04x", c);
}

static void print_quoted(printer *p, jinja_text text)
{
    const bool double_quotes =
        p->json || (memchr(text.bytes, '\'', text.length) && !memchr(text.bytes, '"', text.length));
    const char *quote = double_quotes ? "\"" : "'";
    put(p, quote);
    for (size_t at = 0, end = 0; at < text.length; at = end) {
        char escape[32];
        escape_character(p, iso_jinja_next_character(text, &end), *quote, escape);
        if (*escape)
            iso_jinja_write_for(p->j, &p->out, iso_jinja_text(escape), text, at);
        else
            iso_jinja_write(p->j, &p->out, iso_jinja_part(text, at, end));
    }
    put(p, quote);
}

static void break_line(printer *p)
{
    if (!p->json || !p->json->indent)
        return;
    put(p, "\n");
    for (int i = 0; i < p->level; i++)
        iso_jinja_write(p->j, &p->out, *p->json->indent);
}

static void print_value(printer *p, jinja_value value);

static void print_key(printer *p, jinja_value key)
{
    const bool needs_quotes = p->json && key.kind != JINJA_STRING;
    put(p, needs_quotes ? "\"" : "");
    print_value(p, key);
    put(p, needs_quotes ? "\"" : "");
    iso_jinja_write(p->j, &p->out, p->json ? p->json->colon : iso_jinja_text(": "));
}

static void print_container(printer *p, jinja_value value)
{
    const bool keyed = value.kind == JINJA_DICT, round = value.kind == JINJA_TUPLE && !p->json;
    const size_t count = value.list->count / (keyed ? 2 : 1);
    const size_t *places = keyed && p->json && p->json->sort_keys
                               ? iso_jinja_sorted_places(p->j, iso_jinja_iterate(p->j, value), false)
                               : NULL;
    iso_jinja_enter(p->j);
    put(p, keyed ? "{" : round ? "(" : "[");
    p->level++;
    for (size_t i = 0; i < count; i++) {
        const size_t place = places ? places[i] : i;
        if (i)
            iso_jinja_write(p->j, &p->out, p->json ? p->json->comma : iso_jinja_text(", "));
        break_line(p);
        if (keyed)
            print_key(p, value.list->items[2 * place]);
        print_value(p, value.list->items[keyed ? 2 * place + 1 : place]);
    }
    p->level--;
    if (count)
        break_line(p);
    put(p, keyed ? "}" : !round ? "]" : count == 1 ? ",)" : ")");
    iso_jinja_leave(p->j);
}

static void print_value(printer *p, jinja_value value)
{
    static const char *const booleans[2][2] = {{"False", "True"}, {"false", "true"}};
    char digits[24];
    switch (value.kind) {
    case JINJA_NONE:
        put(p, p->json ? "null" : "None");
        break;
    case JINJA_BOOLEAN:
        put(p, booleans[p->json != NULL][value.integer]);
        break;
    case JINJA_INTEGER:
        snprintf(digits, sizeof digits, "%" PRId64, value.integer);
        put(p, digits);
        break;
    case JINJA_REAL:
        iso_jinja_charge(p->j, 100);
        print_real(p, value.real);
        break;
    case JINJA_STRING:
        print_quoted(p, value.text);
        break;
    case JINJA_LIST:
    case JINJA_TUPLE:
    case JINJA_DICT:
        print_container(p, value);
        break;
    default:
        iso_jinja_wrong_kind(p->j, p->json ? "tojson" : "printing", value);
    }
}

jinja_text iso_jinja_to_text(jinja *j, jinja_value value)
{
    if (value.kind == JINJA_UNDEFINED)
        return iso_jinja_text("");
    return value.kind == JINJA_STRING ? value.text : iso_jinja_to_json(j, value, NULL);
}

jinja_text iso_jinja_to_json(jinja *j, jinja_value value, const jinja_json_style *style)
{
    printer p = {.j = j, .json = style};
    print_value(&p, value);
    return iso_jinja_written(&p.out);
}
