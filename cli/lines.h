/* A user's messages: typed with line editing, or piped in, one on each line. */
#ifndef CLI_LINES_H
#define CLI_LINES_H

#include <histedit.h>
#include <stdbool.h>
#include <stddef.h>

/* Starts zeroed, and stays at one address. */
typedef struct {
    EditLine *editor; /* NULL unless a terminal is both input and output */
    History *history;
    char *line, *message;
    size_t line_size, length; /* of the buffer `line`; of the message */
    int number;               /* of the last line read */
} cli_lines;

/* These return 0 or an exit code. */
int cli_open_lines(cli_lines *lines);

/* Gives the next message that is not blank, which lasts until the next call, or NULL at the end.
 * A line that ends in a backslash goes on in the next. */
int cli_read_message(cli_lines *lines, const char **message);

void cli_close_lines(cli_lines *lines);

#endif
