#include "options.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <popt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "output.h"

enum { MOST_OPTIONS = 192, LONGEST_NAME = 64, HELP = INT_MAX };

/* A copy of a value. The list keeps every copy reachable for as long as the program runs. */
typedef struct kept {
    struct kept *next;
    char text[];
} kept;

static kept *kept_values;

static int keep(const char *text, const char **target)
{
    const size_t size = strlen(text) + 1;
    kept *copy = malloc(sizeof *copy + size);
    if (!copy)
        return cli_no_memory();
    memcpy(copy->text, text, size);
    copy->next = kept_values;
    kept_values = copy;
    *target = copy->text;
    return 0;
}

static int add_string(const cli_option *option, const char *text)
{
    cli_strings *strings = option->target;
    if (strings->count == CLI_MOST_STRINGS)
        return cli_usage_error("--%s can be given at most %d times", option->name, CLI_MOST_STRINGS);
    return keep(text, &strings->items[strings->count++]);
}

bool cli_parse_digits(const char *text, uint64_t *value)
{
    if (!*text || text[strspn(text, "0123456789")])
        return false;
    errno = 0;
    *value = strtoull(text, NULL, 10);
    return !errno;
}

static int out_of_range(const cli_option *option, const char *what, double max, const char *text)
{
    if (isinf(max))
        return cli_usage_error("--%s takes %s of at least %.10g, not \"%s\"", option->name, what, option->min,
                               text);
    return cli_usage_error("--%s takes %s from %.10g to %.10g, not \"%s\"", option->name, what, option->min,
                           max, text);
}

static int set_int(const cli_option *option, const char *text)
{
    const double max = option->max ? option->max : INT_MAX;
    const bool negative = *text == '-';
    uint64_t digits = 0;
    const bool valid = cli_parse_digits(text + negative, &digits);
    const double value = negative ? -(double)digits : (double)digits;
    if (!valid || value < option->min || value > max)
        return out_of_range(option, "a whole number", max, text);
    *(int *)option->target = (int)value;
    return 0;
}

static int set_uint64(const cli_option *option, const char *text)
{
    if (!cli_parse_digits(text, option->target))
        return cli_usage_error("--%s takes a whole number from 0 to 2^64 - 1, not \"%s\"", option->name,
                               text);
    return 0;
}

static int set_double(const cli_option *option, const char *text)
{
    const double max = option->max ? option->max : INFINITY;
    char *end;
    const double value = strtod(text, &end);
    if (end == text || *end || !isfinite(value) || value < option->min || value > max)
        return out_of_range(option, "a number", max, text);
    *(double *)option->target = value;
    return 0;
}

static int set_choice(const cli_option *option, const char *text)
{
    const char *word = option->value;
    for (int index = 0; *word; index++) {
        const size_t length = strcspn(word, "|");
        if (length == strlen(text) && strncasecmp(word, text, length) == 0) {
            *(int *)option->target = index;
            return 0;
        }
        word += length + (word[length] == '|');
    }
    return cli_usage_error("--%s takes %s, not \"%s\"", option->name, option->value, text);
}

static int set_option(const cli_option *option, const char *text)
{
    if (option->given)
        *option->given = true;
    if (option->kind == CLI_FLAG) {
        *(bool *)option->target = true;
        return 0;
    }
    if (!text)
        return cli_usage_error("--%s needs a value", option->name);
    switch (option->kind) {
    case CLI_INT:
        return set_int(option, text);
    case CLI_UINT64:
        return set_uint64(option, text);
    case CLI_DOUBLE:
        return set_double(option, text);
    case CLI_CHOICE:
        return set_choice(option, text);
    case CLI_STRINGS:
        return add_string(option, text);
    default:
        return keep(text, option->target);
    }
}

static void with_underscores(char name[LONGEST_NAME], const char *dashed)
{
    snprintf(name, LONGEST_NAME, "%s", dashed);
    for (char *c = name; (c = strchr(c, '-'));)
        *c = '_';
}

/* The options in popt's form. A row's `val` is one more than its option's place in `options`. */
typedef struct {
    const cli_option *options[MOST_OPTIONS];
    char underscored[MOST_OPTIONS][LONGEST_NAME];
    int count;
    struct poptOption rows[4 * MOST_OPTIONS];
    int row_count;
} popt_tables;

/* Returns the first row of the new table, or NULL if there is no room for it. */
static struct poptOption *add_table(popt_tables *tables, const cli_option *options)
{
    int length = 0;
    while (options[length].name)
        length++;
    struct poptOption *const first = tables->rows + tables->row_count, *row = first;
    tables->row_count += 2 * length + 1;
    if (tables->row_count > 4 * MOST_OPTIONS)
        return NULL;
    for (const cli_option *option = options; option->name; option++) {
        if (option->kind == CLI_GROUP) {
            *row = (struct poptOption){.argInfo = POPT_ARG_INCLUDE_TABLE, .descrip = option->name};
            row->arg = add_table(tables, option->target);
            if (!row++->arg)
                return NULL;
            continue;
        }
        if (tables->count == MOST_OPTIONS)
            return NULL;
        char *underscored = tables->underscored[tables->count];
        tables->options[tables->count++] = option;
        if (option->kind == CLI_ARGUMENT)
            continue;
        const unsigned type = option->kind == CLI_FLAG ? POPT_ARG_NONE : POPT_ARG_STRING;
        const unsigned hidden = type | POPT_ARGFLAG_DOC_HIDDEN;
        with_underscores(underscored, option->name);
        *row++ = (struct poptOption){
            option->name, 0, option->help ? type : hidden, NULL, tables->count, option->help, option->value};
        *row++ = (struct poptOption){underscored, 0, hidden, NULL, tables->count};
    }
    return first;
}

static int read_options(poptContext context, const popt_tables *tables, const char *command)
{
    int found;
    while ((found = poptGetNextOpt(context)) > 0) {
        if (found == HELP) {
            poptPrintHelp(context, stdout, 0);
            exit(cli_finish_output(0));
        }
        char *text = poptGetOptArg(context);
        const int failed = set_option(tables->options[found - 1], text);
        free(text);
        if (failed)
            return failed;
    }
    if (found != -1)
        return cli_usage_error("%s: %s; see isobit %s --help", poptBadOption(context, 0), poptStrerror(found),
                               command);
    return 0;
}

static int read_arguments(poptContext context, const popt_tables *tables, const char *command)
{
    for (int i = 0; i < tables->count; i++) {
        const cli_option *option = tables->options[i];
        const bool argument = option->kind == CLI_ARGUMENT;
        if (argument && poptPeekArg(context))
            CLI_TRY(set_option(option, poptGetArg(context)));
        if (option->required && !*(const char **)option->target)
            return cli_usage_error("%s needs %s%s; see isobit %s --help", command, argument ? "" : "--",
                                   option->name, command);
    }
    if (poptPeekArg(context))
        return cli_usage_error("unexpected \"%s\"; quote a value that has spaces, or see isobit %s --help",
                               poptPeekArg(context), command);
    return 0;
}

int cli_parse(int argc, const char **argv, const char *usage, const cli_option *options)
{
    const char *command = argv[0];
    /* popt would silently replace this sequence with a later word of the command line. */
    for (int i = 1; i < argc; i++)
        if (strstr(argv[i], "!#:+"))
            return cli_usage_error("a value cannot hold \"!#:+\"; put such text in a file");

    popt_tables tables = {0};
    const struct poptOption top[] = {
        {NULL, 0, POPT_ARG_INCLUDE_TABLE, add_table(&tables, options)},
        {"help", 'h', POPT_ARG_NONE, NULL, HELP, "show this help"},
        POPT_TABLEEND,
    };
    if (!top[0].arg)
        return cli_error("%s has more than %d options", command, MOST_OPTIONS);

    char title[LONGEST_NAME];
    snprintf(title, sizeof title, "isobit %s", command);
    argv[0] = title;
    poptContext context = poptGetContext("isobit", argc, argv, top, POPT_CONTEXT_NO_EXEC);
    int code = context ? 0 : cli_no_memory();
    if (context) {
        poptSetOtherOptionHelp(context, usage);
        code = read_options(context, &tables, command);
        if (!code)
            code = read_arguments(context, &tables, command);
        poptFreeContext(context);
    }
    argv[0] = command;
    return code;
}
