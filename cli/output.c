#include "output.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <time.h>
#include <unistd.h>

static const double TERMINAL_INTERVAL = 0.1, LOG_INTERVAL = 5;

static struct {
    char line[512];
    double printed_at;
    bool started;   /* since the last cli_progress_done */
    bool unprinted; /* `line` is newer than what shows */
    bool on_screen; /* the terminal's cursor is at the end of a progress line */
} progress;

static bool is_terminal(void)
{
    const char *name = getenv("TERM");
    return isatty(STDERR_FILENO) && !(name && strcmp(name, "dumb") == 0);
}

static void print_progress(void)
{
    progress.on_screen = is_terminal();
    progress.unprinted = false;
    progress.printed_at = cli_now();
    if (!progress.on_screen) {
        fprintf(stderr, "%s\n", progress.line);
        return;
    }
    /* A line that wraps cannot be drawn over. */
    struct winsize size = {0};
    const int width = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
    fprintf(stderr, "\r%.*s\033[K", width - 1, progress.line);
}

void cli_progress(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(progress.line, sizeof progress.line, format, arguments);
    va_end(arguments);
    progress.unprinted = true;
    const double interval = is_terminal() ? TERMINAL_INTERVAL : LOG_INTERVAL;
    if (!progress.started || cli_now() - progress.printed_at >= interval)
        print_progress();
    progress.started = true;
}

void cli_progress_done(void)
{
    if (progress.unprinted)
        print_progress();
    if (progress.on_screen)
        fputc('\n', stderr);
    progress.started = progress.on_screen = false;
}

void cli_progress_clear(void)
{
    if (!progress.on_screen)
        return;
    fputs("\r\033[K", stderr);
    progress.on_screen = false;
    progress.unprinted = true;
}

void cli_note(const char *format, ...)
{
    cli_progress_clear();
    fflush(stdout);
    fputs("isobit: ", stderr);
    va_list arguments;
    va_start(arguments, format);
    vfprintf(stderr, format, arguments);
    va_end(arguments);
    fputc('\n', stderr);
}

int cli_finish_output(int code)
{
    if ((fflush(stdout) || ferror(stdout)) && !code)
        return cli_error("cannot write to standard output");
    return code;
}

double cli_now(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

const char *cli_duration(char text[16], double seconds)
{
    if (!(seconds >= 0 && seconds < 1e9)) {
        snprintf(text, 16, "?");
        return text;
    }
    const unsigned whole = (unsigned)seconds;
    if (whole < 60)
        snprintf(text, 16, "%us", whole);
    else if (whole < 3600)
        snprintf(text, 16, "%um%02us", whole / 60, whole % 60);
    else
        snprintf(text, 16, "%uh%02um", whole / 3600, whole / 60 % 60);
    return text;
}
