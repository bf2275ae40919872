/* Telling a report from a file of the user's. */
#ifndef ISO_RUN_REPORT_H
#define ISO_RUN_REPORT_H

#include <stdbool.h>

#define ISO_REPORT_FILE "report.html"

/* Whether `path` is a page that iso_report wrote, or an empty file. */
bool iso_is_report(const char *path);

#endif
