#include "run/number.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

locale_t iso_enter_c_locale(void)
{
    const locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    return plain ? uselocale(plain) : (locale_t)0;
}

void iso_leave_c_locale(locale_t before)
{
    if (before)
        freelocale(uselocale(before));
}

bool iso_parse_real(const char *text, double *value)
{
    char *end;
    const locale_t before = iso_enter_c_locale();
    *value = strtod(text, &end);
    iso_leave_c_locale(before);
    return end != text && !*end && isfinite(*value);
}

static const char *shortest(char text[ISO_NUMBER_TEXT], double value, bool single)
{
    const locale_t before = iso_enter_c_locale();
    for (int digits = single ? FLT_DIG : DBL_DIG; digits <= DBL_DECIMAL_DIG; digits++) {
        snprintf(text, ISO_NUMBER_TEXT, "%.*g", digits, value);
        /* Readers of JSON get to a float through a double. */
        const double read = strtod(text, NULL);
        if (single ? (float)read == (float)value : read == value)
            break;
    }
    iso_leave_c_locale(before);
    return text;
}

const char *iso_double_text(char text[ISO_NUMBER_TEXT], double value)
{
    return shortest(text, value, false);
}

const char *iso_float_text(char text[ISO_NUMBER_TEXT], float value)
{
    return shortest(text, value, true);
}
