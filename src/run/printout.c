#include "run/printout.h"

#include <stdlib.h>

#include "base/error.h"
#include "run/number.h"

iso_status iso_printout_open(iso_printout *printout)
{
    *printout = (iso_printout){.json_failures = iso_json_failures()};
    printout->stream = open_memstream(&printout->text, &printout->size);
    return printout->stream ? ISO_OK : iso_no_memory();
}

iso_status iso_printout_finish(iso_printout *printout, iso_status status)
{
    const bool lost = ferror(printout->stream) || iso_json_failures() != printout->json_failures;
    if ((fclose(printout->stream) || !printout->text || lost) && !status)
        status = iso_no_memory();
    if (status) {
        free(printout->text);
        printout->text = NULL;
    }
    return status;
}

void iso_print_value(FILE *stream, const json_t *value)
{
    char number[ISO_NUMBER_TEXT];
    if (!value)
        fputs("not set", stream);
    else if (json_is_string(value))
        fputs(json_string_value(value), stream);
    else if (json_is_real(value))
        fputs(iso_double_text(number, json_real_value(value)), stream);
    else
        json_dumpf(value, stream, JSON_ENCODE_ANY);
}
