/* Command-line options: a typed table for each command, parsed by popt. */
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

#include <stdbool.h>
#include <stdint.h>

/* What an option's `target` points to. */
typedef enum {
    CLI_FLAG,     /* bool */
    CLI_STRING,   /* const char *, which lasts until the program ends */
    CLI_STRINGS,  /* cli_strings: each time that the option is given adds one */
    CLI_INT,      /* int */
    CLI_UINT64,   /* uint64_t */
    CLI_DOUBLE,   /* double, finite */
    CLI_CHOICE,   /* int or enum: the place of the word in `value`, such as "x16|f32" */
    CLI_ARGUMENT, /* const char *: the next word that is not an option; `name` is like "RUN" */
    CLI_GROUP,    /* another table, with `name` as its heading in the help */
} cli_kind;

enum { CLI_MOST_STRINGS = 64 };

typedef struct {
    const char *items[CLI_MOST_STRINGS];
    int count;
} cli_strings;

/* A table ends with {0}. A target keeps its value, the default, unless the option is given. */
typedef struct {
    const char *name; /* without the leading dashes; it may be typed with underscores too */
    cli_kind kind;
    void *target;
    const char *value; /* what the help calls the value */
    const char *help;  /* NULL hides the option, which suits a second name for the same target */
    double min, max;   /* for CLI_INT and CLI_DOUBLE; a `max` of 0 sets no upper limit */
    bool required;     /* for CLI_STRING and CLI_ARGUMENT */
    bool *given;       /* if not NULL, set when the option is given */
} cli_option;

/* `argv[0]` is the command's name. Returns 0, or an exit code after printing what is wrong.
 * On --help it prints `usage` (such as "--model MODEL [OPTION...]") and the table, and exits. */
int cli_parse(int argc, const char **argv, const char *usage, const cli_option *options);

/* Decimal digits alone, so that "010", "-1", "1e3" and "" cannot pass for something else. */
bool cli_parse_digits(const char *text, uint64_t *value);

#endif
