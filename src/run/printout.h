/* Text for a person, printed into memory. */
#ifndef ISO_RUN_PRINTOUT_H
#define ISO_RUN_PRINTOUT_H

#include <stdio.h>

#include "formats/json.h"

/* Stays at one address while it is open. */
typedef struct {
    FILE *stream;
    char *text;
    size_t size;
    unsigned json_failures;
} iso_printout;

iso_status iso_printout_open(iso_printout *printout);

/* Returns `status`, or ISO_NO_MEMORY if any of the text was lost. On success, the caller frees `text`. */
iso_status iso_printout_finish(iso_printout *printout, iso_status status);

/* Prints a setting's value for a person: a string without quotes, and "not set" for NULL. */
void iso_print_value(FILE *stream, const json_t *value);

#endif
