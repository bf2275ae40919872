#include "formats/tokenizer/pattern.h"

#include <string.h>

#include "base/array.h"
#include "base/error.h"

/* PCRE2's own \s also takes U+180E, which Unicode no longer counts as a space. */
#define SPACES "\\t-\\r\\x{85}\\p{Z}"

static const char *respell_escape(char letter, bool in_class)
{
    if (letter == 's')
        return in_class ? SPACES : "[" SPACES "]";
    if (letter == 'S')
        return in_class ? "\\P{White_Space}" : "[^" SPACES "]";
    return NULL;
}

static iso_status translate(const char *source, iso_text *translated)
{
    bool in_class = false;
    for (const char *at = source; *at;) {
        const size_t size = at[0] == '\\' && at[1] ? 2 : 1;
        const char *respelled = size == 2 ? respell_escape(at[1], in_class) : NULL;
        /* PCRE2 would accept these and give them another meaning. */
        if ((size == 2 && strchr("wWbBhH", at[1])) ||
            (in_class && (*at == '[' || (at[0] == '&' && at[1] == '&'))))
            return iso_fail(ISO_UNSUPPORTED, "\"%.2s\" is not implemented in the pattern \"%s\"", at, source);
        ISO_TRY(iso_extend(translated, respelled ? respelled : at, respelled ? strlen(respelled) : size));
        in_class = *at == '[' || (in_class && *at != ']');
        at += size;
    }
    return ISO_OK;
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
        status = iso_push(&translated, '\0');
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
