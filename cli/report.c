#include <limits.h>
#include <stdio.h>

#include "commands.h"
#include "isobit/train.h"
#include "options.h"
#include "output.h"

int cli_report(int argc, const char **argv)
{
    const char *folder = NULL, *out = NULL;
    const cli_option options[] = {
        {"RUN", CLI_ARGUMENT, &folder, .required = true},
        {"out", CLI_STRING, &out, "FILE", "where the page goes (default RUN/report.html)"},
        {0},
    };
    CLI_TRY(cli_parse(argc, argv, "RUN [OPTION...]", options));
    char path[PATH_MAX];
    if (!out && snprintf(path, sizeof path, "%s/report.html", folder) >= PATH_MAX)
        return cli_usage_error("the run's path is too long");
    out = out ? out : path;
    CLI_TRY(cli_check(iso_report(folder, out)));
    puts(out);
    return 0;
}
