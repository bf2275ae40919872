/* isobit tokenize: the token ids of standard input. */
#include <stdio.h>
#include <stdlib.h>

#include "commands.h"
#include "isobit/tokenizer.h"
#include "output.h"
#include "shared.h"

typedef struct {
    cli_shared shared;
    bool json, no_add_special, literal;
} settings;

static int read_input(char **text, size_t *length)
{
    FILE *copy = open_memstream(text, length);
    if (!copy)
        return cli_no_memory();
    char piece[1 << 16];
    bool copied = true;
    for (size_t size = sizeof piece; copied && size == sizeof piece;) {
        size = fread(piece, 1, sizeof piece, stdin);
        copied = fwrite(piece, 1, size, copy) == size;
    }
    if (fclose(copy) || !copied)
        return cli_no_memory();
    return ferror(stdin) ? cli_error("cannot read standard input") : 0;
}

static void print_array(const iso_ids *ids)
{
    putchar('[');
    for (size_t i = 0; i < ids->count; i++)
        printf(i ? ", %d" : "%d", ids->items[i]);
    puts("]");
}

static void print_table(const iso_tokenizer *tokenizer, const iso_ids *ids)
{
    for (size_t i = 0; i < ids->count; i++) {
        printf("%d\t", ids->items[i]);
        for (const char *at = iso_token_spelling(tokenizer, ids->items[i]); *at; at++)
            printf((unsigned char)*at < ' ' ? "\\x%02X" : "%c", *at);
        putchar('\n');
    }
}

static int tokenize(const settings *chosen, const iso_tokenizer *tokenizer)
{
    char *text = NULL;
    size_t length = 0;
    iso_ids ids = {0};
    const int flags =
        (chosen->no_add_special ? 0 : ISO_ADD_SPECIAL) | (chosen->literal ? 0 : ISO_PARSE_SPECIAL);
    int code = read_input(&text, &length);
    if (!code)
        code = cli_check(iso_encode(tokenizer, text, length, flags, &ids));
    if (!code && chosen->json)
        print_array(&ids);
    else if (!code)
        print_table(tokenizer, &ids);
    free(text);
    free(ids.items);
    return code;
}

int cli_tokenize(int argc, const char **argv)
{
    settings chosen = {0};
    const cli_option options[] = {
        CLI_MODEL_OPTION(&chosen.shared),
        {"json", CLI_FLAG, &chosen.json, NULL, "print one array of ids, not a line for each token"},
        {"no-add-special", CLI_FLAG, &chosen.no_add_special, NULL,
         "leave out what goes around a text, such as BOS"},
        {"literal", CLI_FLAG, &chosen.literal, NULL,
         "keep the spellings of special tokens as text, as training does"},
        CLI_MATH_OPTION(&chosen.shared),
        CLI_MACHINE_OPTIONS(&chosen.shared),
        {0},
    };
    CLI_TRY(cli_parse(argc, argv, "--model MODEL [OPTION...] < FILE", options));
    iso_model_source source;
    iso_tokenizer *tokenizer;
    CLI_TRY(cli_resolve(&chosen.shared, true, &source));
    CLI_TRY(cli_check(iso_tokenizer_open(source.text_folder, &tokenizer)));
    const int code = tokenize(&chosen, tokenizer);
    iso_tokenizer_close(tokenizer);
    return code;
}
