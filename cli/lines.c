#include "lines.h"

#include <errno.h>
#include <locale.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "output.h"

enum { REMEMBERED_LINES = 1000 };

static char *prompt(EditLine *editor)
{
    const cli_lines *lines;
    el_get(editor, EL_CLIENTDATA, &lines);
    return lines->length ? ". " : "> ";
}

int cli_open_lines(cli_lines *lines)
{
    if (!isatty(STDIN_FILENO) || !isatty(STDOUT_FILENO))
        return 0;
    /* Models read UTF-8, and in the C locale libedit drops all but ASCII. */
    setlocale(LC_CTYPE, "C.UTF-8");
    lines->history = history_init();
    lines->editor = el_init("isobit", stdin, stdout, stderr);
    if (!lines->history || !lines->editor)
        return cli_no_memory();
    history(lines->history, &(HistEvent){0}, H_SETSIZE, REMEMBERED_LINES);
    el_set(lines->editor, EL_CLIENTDATA, lines);
    el_set(lines->editor, EL_PROMPT, prompt);
    el_set(lines->editor, EL_EDITOR, "emacs");
    el_set(lines->editor, EL_HIST, history, lines->history);
    el_set(lines->editor, EL_SIGNAL, 1);
    el_source(lines->editor, NULL);
    return 0;
}

/* Ctrl-C drops what was typed. */
static const char *read_typed(cli_lines *lines)
{
    const char *line;
    int count;
    while (!(line = el_gets(lines->editor, &count)) && count < 0 && errno == EINTR) {
        lines->length = 0;
        putchar('\n');
    }
    if (!line)
        putchar('\n');
    else if (count > 1)
        history(lines->history, &(HistEvent){0}, H_ENTER, line);
    return line;
}

static int read_piped(cli_lines *lines, const char **line)
{
    const ssize_t length = getline(&lines->line, &lines->line_size, stdin);
    *line = length < 0 ? NULL : lines->line;
    if (!*line)
        return ferror(stdin) ? cli_error("cannot read standard input: %s", strerror(errno)) : 0;
    if (strlen(*line) != (size_t)length)
        return cli_error("line %d holds zero bytes, as UTF-16 does; send UTF-8 text", lines->number);
    if (lines->number == 1 && strncmp(*line, "\xEF\xBB\xBF", 3) == 0)
        *line += 3;
    return 0;
}

/* Appends the line without its end. */
static int append(cli_lines *lines, const char *line, bool *goes_on)
{
    size_t length = strcspn(line, "\n");
    length -= length && line[length - 1] == '\r';
    char *grown = realloc(lines->message, lines->length + length + 1);
    if (!grown)
        return cli_no_memory();
    lines->message = grown;
    memcpy(grown + lines->length, line, length);
    lines->length += length;
    grown[lines->length] = '\0';
    *goes_on = length && line[length - 1] == '\\';
    if (*goes_on)
        grown[lines->length - 1] = '\n';
    else if (!grown[strspn(grown, " \t\n")])
        lines->length = 0;
    return 0;
}

int cli_read_message(cli_lines *lines, const char **message)
{
    lines->length = 0;
    for (bool goes_on = true; goes_on || !lines->length;) {
        const char *line;
        lines->number++;
        if (lines->editor)
            line = read_typed(lines);
        else
            CLI_TRY(read_piped(lines, &line));
        if (!line)
            break;
        CLI_TRY(append(lines, line, &goes_on));
    }
    *message = lines->length ? lines->message : NULL;
    return 0;
}

void cli_close_lines(cli_lines *lines)
{
    if (lines->editor)
        el_end(lines->editor);
    if (lines->history)
        history_end(lines->history);
    free(lines->line);
    free(lines->message);
}
