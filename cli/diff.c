#include <stdio.h>
#include <stdlib.h>

#include "commands.h"
#include "isobit/train.h"
#include "options.h"
#include "output.h"

int cli_diff(int argc, const char **argv)
{
    const char *a = NULL, *b = NULL;
    const cli_option options[] = {
        {"RUN_A", CLI_ARGUMENT, &a, .required = true},
        {"RUN_B", CLI_ARGUMENT, &b, .required = true},
        {0},
    };
    CLI_TRY(cli_parse(argc, argv, "RUN_A RUN_B", options));
    iso_diff_result result;
    CLI_TRY(cli_check(iso_diff(a, b, &result)));
    fputs(result.text, stdout);
    free(result.text);
    return result.same ? 0 : CLI_EXIT_MISMATCH;
}
