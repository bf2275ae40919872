/* Reals as text, the same whatever locale the host program has set. */
#ifndef ISO_RUN_NUMBER_H
#define ISO_RUN_NUMBER_H

#include <locale.h>
#include <stdbool.h>

enum { ISO_NUMBER_TEXT = 40 };

/* Gives this thread the C locale, until its result is passed to iso_leave_c_locale. */
locale_t iso_enter_c_locale(void);
void iso_leave_c_locale(locale_t before);

/* Accepts a finite number with nothing after it. */
bool iso_parse_real(const char *text, double *value);

/* The fewest digits that read back as the same double, or float. Both return `text`. */
const char *iso_double_text(char text[ISO_NUMBER_TEXT], double value);
const char *iso_float_text(char text[ISO_NUMBER_TEXT], float value);

#endif
