/* isobit data: a data set as the model will see it. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "commands.h"
#include "data_options.h"
#include "output.h"
#include "shared.h"

enum { NO_LOSS = -100 };

typedef struct {
    cli_shared shared;
    iso_data_options data;
    int show;
    bool json;
} settings;

static void print_ids(const char *key, const iso_example *example, bool targets_only)
{
    printf("\"%s\": [", key);
    for (int i = 0; i < example->length; i++)
        printf(i ? ", %d" : "%d", targets_only && !example->is_target[i] ? NO_LOSS : example->ids[i]);
    fputs("], ", stdout);
}

static void print_json(const iso_data *data)
{
    for (int64_t i = 0; i < iso_data_count(data) && !ferror(stdout); i++) {
        const iso_example example = iso_data_example(data, i);
        putchar('{');
        print_ids("input_ids", &example, false);
        print_ids("labels", &example, true);
        printf("\"line\": %" PRId64 "}\n", example.line);
    }
}

/* Control characters in the data must not reach the terminal as commands. */
static void print_text(iso_text *text)
{
    for (size_t i = 0; i < text->count; i++) {
        const unsigned char byte = text->items[i];
        const bool is_wide_control = byte == 0xC2 && (unsigned char)text->items[i + 1] < 0xA0;
        if (is_wide_control)
            printf("\\u%04X", (unsigned char)text->items[++i]);
        else
            printf((byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7F ? "\\x%02X" : "%c", byte);
    }
    text->count = 0;
}

static void print_mark(bool opens)
{
    const char *no_color = getenv("NO_COLOR");
    const bool colored = isatty(STDOUT_FILENO) && !(no_color && *no_color);
    printf(opens ? "%s⟦" : "⟧%s", !colored ? "" : opens ? "\033[32m" : "\033[0m");
}

/* Without a decoder, the ids are shown. */
static iso_status print_tokens(iso_decoder *decoder, const iso_example *example)
{
    iso_text text = {0};
    iso_status status = ISO_OK;
    for (int i = 0; !status && i < example->length; i++) {
        const bool is_last = i + 1 == example->length;
        fputs(!decoder && i ? " " : "", stdout);
        if (i && example->is_target[i] && !example->is_target[i - 1])
            print_mark(true);
        if (!decoder)
            printf("%d", example->ids[i]);
        else if (!(status = iso_decoder_push(decoder, example->ids[i], &text)) && is_last)
            status = iso_decoder_flush(decoder, &text);
        print_text(&text);
        if (example->is_target[i] && (is_last || !example->is_target[i + 1]))
            print_mark(false);
    }
    free(text.items);
    return status;
}

static int print_example(const iso_tokenizer *tokenizer, const iso_example *example)
{
    iso_decoder *decoder = NULL;
    if (tokenizer)
        CLI_TRY(cli_check(iso_decoder_open(tokenizer, NULL, 0, false, &decoder)));
    printf("%s:%" PRId64 ": %d tokens, of which the %d in ⟦ ⟧ carry loss\n", example->file, example->line,
           example->length, example->targets);
    const iso_status status = print_tokens(decoder, example);
    fputs("\n\n", stdout);
    iso_decoder_close(decoder);
    return cli_check(status);
}

static void print_statistics(const iso_data_stats *stats, int seq_len)
{
    printf("rows       %" PRId64 " (the longest has %" PRId64 " tokens)\n", stats->rows, stats->longest_row);
    printf("examples   %" PRId64 "\n", stats->examples);
    if (stats->pairs)
        printf("pairs      %" PRId64 " (each a chosen example and then a rejected one)\n", stats->pairs);
    printf("tokens     %" PRId64 "\n", stats->tokens);
    printf("targets    %" PRId64 " (%.1f%%)\n", stats->targets,
           100.0 * (double)stats->targets / (double)stats->tokens);
    printf("lengths    median %d, 90%% %d, 99%% %d, longest %d, limit %d\n", stats->median, stats->p90,
           stats->p99, stats->longest, seq_len);
    printf("split      %" PRId64 " (documents cut into several examples)\n", stats->split);
    printf("truncated  %" PRId64 " (rows that lose their end)\n", stats->truncated);
    printf("skipped    %" PRId64 " (rows without targets)\n", stats->skipped);
    printf("sha256     %s (of the examples)\n", stats->examples_sha256);
}

static int describe(const settings *chosen, const iso_tokenizer *tokenizer)
{
    iso_data *data;
    CLI_TRY(cli_check(iso_data_open(&chosen->data, tokenizer, &data)));
    int code = 0;
    if (chosen->json) {
        print_json(data);
    } else {
        for (int i = 0; !code && i < chosen->show && i < iso_data_count(data); i++) {
            const iso_example example = iso_data_example(data, i);
            code = print_example(tokenizer, &example);
        }
        print_statistics(iso_data_statistics(data), chosen->data.seq_len);
    }
    fflush(stdout);
    cli_data_notes(iso_data_statistics(data), chosen->data.seq_len);
    iso_data_close(data);
    return code;
}

int cli_data(int argc, const char **argv)
{
    settings chosen = {.show = 3};
    const cli_option options[] = {
        CLI_MODEL_OPTION(&chosen.shared),
        {"data", CLI_STRING, &chosen.data.path, "PATH", "a file, or a folder with train and valid files",
         .required = true},
        {"split", CLI_CHOICE, &chosen.data.split, "train|valid",
         "which files of a folder to read (default train)"},
        {"seq-len", CLI_INT, &chosen.data.seq_len, "N",
         "the most tokens in an example (default: as in train)", 2},
        {"max-length", CLI_INT, &chosen.data.seq_len, .min = 2},
        {"show", CLI_INT, &chosen.show, "N", "how many examples to show (default 3)"},
        {"json", CLI_FLAG, &chosen.json, NULL,
         "print every example's input_ids and labels as a line of JSON"},
        CLI_MATH_OPTION(&chosen.shared),
        CLI_DATA_OPTIONS(&chosen.data),
        CLI_MACHINE_OPTIONS(&chosen.shared),
        {0},
    };
    CLI_TRY(cli_parse(argc, argv, "--model MODEL --data PATH [OPTION...]", options));
    iso_model_source source;
    CLI_TRY(cli_resolve(&chosen.shared, true, &source));
    chosen.data.model_folder = source.base.folder;
    chosen.data.threads = chosen.shared.runtime.threads;
    CLI_TRY(cli_check(iso_data_fit_model(&chosen.data)));
    chosen.data.model_folder = source.text_folder;
    iso_tokenizer *tokenizer;
    CLI_TRY(cli_open_tokenizer(source.text_folder, false, &tokenizer));
    const int code = describe(&chosen, tokenizer);
    iso_tokenizer_close(tokenizer);
    return code;
}
