#include "formats/tokenizer/pattern.h"

#include <string.h>

#include "base/array.h"
#include "base/error.h"

/* PCRE2's own \s also takes U+180E, which Unicode no longer counts as a space. */
#define SPACES "\\t-\\r\\x{85}\\p{Z}"

/* Hugging Face's tokenizers knows Unicode 16, and PCRE2 may know only 14. Naming what came in between keeps
 * ids from depending on which PCRE2 is installed. */
#define LETTERS                                                                                      \
    "\\p{L}\\x{1C89}-\\x{1C8A}\\x{A7CB}-\\x{A7CD}\\x{A7DA}-\\x{A7DC}\\x{105C0}-\\x{105F3}"           \
    "\\x{10D4A}-\\x{10D65}\\x{10D6F}-\\x{10D85}\\x{10EC2}-\\x{10EC4}\\x{1123F}-\\x{11240}"           \
    "\\x{11380}-\\x{11389}\\x{1138B}\\x{1138E}\\x{11390}-\\x{113B5}\\x{113B7}\\x{113D1}\\x{113D3}"   \
    "\\x{11BC0}-\\x{11BE0}\\x{11F02}\\x{11F04}-\\x{11F10}\\x{11F12}-\\x{11F33}\\x{1342F}"            \
    "\\x{13441}-\\x{13446}\\x{13460}-\\x{143FA}\\x{16100}-\\x{1611D}\\x{16D40}-\\x{16D6C}\\x{18CFF}" \
    "\\x{1B132}\\x{1B155}\\x{1DF25}-\\x{1DF2A}\\x{1E030}-\\x{1E06D}\\x{1E4D0}-\\x{1E4EB}"            \
    "\\x{1E5D0}-\\x{1E5ED}\\x{1E5F0}\\x{2B739}\\x{2EBF0}-\\x{2EE5D}\\x{31350}-\\x{323AF}"
#define NUMBERS                                                                                  \
    "\\p{N}\\x{10D40}-\\x{10D49}\\x{116D0}-\\x{116E3}\\x{11BF0}-\\x{11BF9}\\x{11F50}-\\x{11F59}" \
    "\\x{16130}-\\x{16139}\\x{16D70}-\\x{16D79}\\x{1CCF0}-\\x{1CCF9}\\x{1D2C0}-\\x{1D2D3}"       \
    "\\x{1E4F0}-\\x{1E4F9}\\x{1E5F1}-\\x{1E5FA}"

static const struct {
    const char *escape, *alone, *in_class;
} respellings[] = {
    {"\\s", "[" SPACES "]", SPACES},
    {"\\S", "[^" SPACES "]", "\\P{White_Space}"},
    {"\\p{L}", "[" LETTERS "]", LETTERS},
    {"\\p{N}", "[" NUMBERS "]", NUMBERS},
};

/* Appends what starts at `*at`, and moves past it. */
static iso_status translate_item(const char **at, bool in_class, iso_text *translated)
{
    const char *item = *at;
    for (size_t i = 0; i < ISO_COUNT(respellings); i++)
        if (strncmp(item, respellings[i].escape, strlen(respellings[i].escape)) == 0) {
            const char *respelled = in_class ? respellings[i].in_class : respellings[i].alone;
            *at += strlen(respellings[i].escape);
            return iso_extend(translated, respelled, strlen(respelled));
        }
    const bool escaped = item[0] == '\\' && item[1];
    /* PCRE2 would accept these and give them another meaning. */
    if ((escaped && strchr("wWbBhH", item[1])) || (in_class && (*item == '[' || strncmp(item, "&&", 2) == 0)))
        return iso_fail(ISO_UNSUPPORTED, "\"%.2s\" is not implemented in a pattern", item);
    *at += escaped ? 2 : 1;
    return iso_extend(translated, item, *at - item);
}

static iso_status translate(const char *source, iso_text *translated)
{
    for (bool in_class = false; *source;) {
        const char first = *source;
        ISO_TRY(translate_item(&source, in_class, translated));
        in_class = first == '[' || (in_class && first != ']');
    }
    return iso_push(translated, '\0');
}

static iso_status pcre_failure(const char *what, const char *source, int code)
{
    PCRE2_UCHAR reason[200];
    pcre2_get_error_message(code, reason, sizeof reason);
    return iso_fail(ISO_UNSUPPORTED, "%s%s: %s", what, source, (const char *)reason);
}

static iso_status compile(const char *source, const char *text, uint32_t options, pcre2_code **pattern)
{
    int code;
    PCRE2_SIZE offset;
    *pattern =
        pcre2_compile((PCRE2_SPTR)text, PCRE2_ZERO_TERMINATED, options | PCRE2_UTF, &code, &offset, NULL);
    if (!*pattern)
        return pcre_failure("cannot compile the pattern ", source, code);
    uint32_t matches_nothing = 0;
    pcre2_pattern_info(*pattern, PCRE2_INFO_MATCHEMPTY, &matches_nothing);
    if (matches_nothing)
        return iso_fail(ISO_UNSUPPORTED, "the pattern \"%s\" can match no text, which is not implemented",
                        source);
    /* Where there is no JIT, the same calls interpret the pattern. */
    pcre2_jit_compile(*pattern, PCRE2_JIT_COMPLETE);
    return ISO_OK;
}

iso_status iso_pattern_compile(const char *source, bool literal, pcre2_code **pattern)
{
    if (literal)
        return compile(source, source, PCRE2_LITERAL, pattern);
    iso_text translated = {0};
    iso_status status = translate(source, &translated);
    if (!status)
        status =
            compile(source, translated.items, PCRE2_UCP | PCRE2_MULTILINE | PCRE2_NEVER_BACKSLASH_C, pattern);
    free(translated.items);
    return status;
}

iso_status iso_pattern_find(const pcre2_code *pattern, pcre2_match_data *work, const char *text,
                            size_t length, size_t from, iso_span *match)
{
    const int result =
        pcre2_match(pattern, (PCRE2_SPTR)text, length, from, PCRE2_NO_UTF_CHECK | PCRE2_NOTEMPTY, work, NULL);
    if (result < 0 && result != PCRE2_ERROR_NOMATCH)
        return pcre_failure("the tokenizer's pattern cannot split this text", "", result);
    const PCRE2_SIZE *bounds = pcre2_get_ovector_pointer(work);
    *match = result < 0 ? (iso_span){length, length} : (iso_span){bounds[0], bounds[1]};
    return ISO_OK;
}
