/* The commands. Each takes its own name in `argv[0]` and returns the exit code. */
#ifndef CLI_COMMANDS_H
#define CLI_COMMANDS_H

typedef int cli_command(int argc, const char **argv);

/* Declare each as `cli_command cli_name;` and give it a row in main.c. */

cli_command cli_tokenize;
cli_command cli_data;
cli_command cli_train;
cli_command cli_generate;
cli_command cli_chat;
cli_command cli_serve;
cli_command cli_score;
cli_command cli_merge;
cli_command cli_verify;
cli_command cli_diff;
cli_command cli_report;

#endif
