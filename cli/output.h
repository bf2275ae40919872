/* Errors, exit codes and progress. Results go to standard output; everything here goes to standard error. */
#ifndef CLI_OUTPUT_H
#define CLI_OUTPUT_H

#include <stdbool.h>
#include <stddef.h>

#include "isobit/status.h"

enum { CLI_EXIT_FAILURE = 1, CLI_EXIT_USAGE = 2, CLI_EXIT_MISMATCH = 3, CLI_EXIT_STOPPED = 130 };

/* Passes on an exit code: CLI_TRY(cli_check(iso_call(...))). */
#define CLI_TRY(call)                  \
    do {                               \
        const int exit_code_ = (call); \
        if (exit_code_)                \
            return exit_code_;         \
    } while (0)

/* Prints "isobit: ", the text and a newline, clear of any progress line. */
__attribute__((format(printf, 1, 2))) void cli_note(const char *format, ...);

/* These print and yield an exit code. They are macros, so that static analysis sees the value. */
#define cli_error(...) (cli_note(__VA_ARGS__), CLI_EXIT_FAILURE)
#define cli_usage_error(...) (cli_note(__VA_ARGS__), CLI_EXIT_USAGE)
#define cli_no_memory() cli_error("out of memory")

/* Returns 0 for ISO_OK. Otherwise prints the library's message and returns the exit code. */
static inline int cli_check(iso_status status)
{
    if (!status)
        return 0;
    cli_note("%s", iso_error_message());
    if (status == ISO_MISMATCH)
        return CLI_EXIT_MISMATCH;
    return status == ISO_STOPPED ? CLI_EXIT_STOPPED : CLI_EXIT_FAILURE;
}

/* Flushes standard output, and turns a `code` of 0 into a failure if any of it was lost. */
int cli_finish_output(int code);

/* Call as often as you like. A terminal shows one line that changes in place; a log gets the first line,
 * then one every few seconds. */
__attribute__((format(printf, 1, 2))) void cli_progress(const char *format, ...);

/* Leaves the latest progress line showing, and ends it. */
void cli_progress_done(void);

/* Takes the progress line off a terminal, so that something else can be printed. */
void cli_progress_clear(void);

/* Seconds on a clock that never goes back. */
double cli_now(void);

/* Such as "42s", "3m05s" or "2h10m". Returns `text`. */
const char *cli_duration(char text[16], double seconds);

#endif
