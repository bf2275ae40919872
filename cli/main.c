#include <stdio.h>
#include <string.h>

#include "commands.h"
#include "isobit/runtime.h"
#include "output.h"

static const struct {
    const char *name;
    cli_command *run;
    const char *summary;
} COMMANDS[] = {
    {"train", cli_train, "train or fine-tune a model"},
    {"generate", cli_generate, "continue a prompt"},
    {"chat", cli_chat, "talk with a model in the terminal"},
    {"serve", cli_serve, "serve a model over HTTP, with OpenAI's API"},
    {"score", cli_score, "measure a model's loss on data, token by token"},
    {"data", cli_data, "show a data set as the model will see it"},
    {"tokenize", cli_tokenize, "print the token ids of a text"},
    {"merge", cli_merge, "add a LoRA adapter into its model's weights"},
    {"verify", cli_verify, "replay a run and check it bit for bit"},
    {"diff", cli_diff, "say where two runs part, and why"},
    {"report", cli_report, "write a page with a run's curves"},
    {0},
};

static void print_help(FILE *stream)
{
    fputs("Usage: isobit COMMAND [OPTION...]\n\n"
          "Trains and runs Llama-family models, with the same bits on every machine.\n\n",
          stream);
    for (int i = 0; COMMANDS[i].name; i++)
        fprintf(stream, "  %-10s %s\n", COMMANDS[i].name, COMMANDS[i].summary);
    fputs("\nThe isobit that pip installs also has export, which writes GGUF.\n", stream);
    fputs("isobit COMMAND --help lists a command's options; isobit --version shows the version.\n", stream);
}

static int run(int argc, const char **argv)
{
    if (argc < 1) {
        print_help(stderr);
        return CLI_EXIT_USAGE;
    }
    const char *name = argv[0];
    if (strcmp(name, "help") == 0 && argc > 1)
        return run(2, (const char *[]){argv[1], "--help", NULL});
    if (strcmp(name, "help") == 0 || strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0) {
        print_help(stdout);
        return 0;
    }
    if (strcmp(name, "--version") == 0) {
        printf("isobit %s, arithmetic version %d\n", iso_version(), iso_arithmetic_version());
        return 0;
    }
    for (int i = 0; COMMANDS[i].name; i++)
        if (strcmp(name, COMMANDS[i].name) == 0)
            return COMMANDS[i].run(argc, argv);
    if (strcmp(name, "export") == 0)
        return cli_usage_error("export is in the isobit that pip installs, with its gguf extra");
    return cli_usage_error("there is no command \"%s\"; isobit --help lists them", name);
}

int main(int argc, const char **argv)
{
    return cli_finish_output(run(argc - 1, argv + 1));
}
