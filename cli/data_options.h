/* The options that say how to read a data set, and the notes that reading one can give. */
#ifndef CLI_DATA_OPTIONS_H
#define CLI_DATA_OPTIONS_H

#include "isobit/data.h"
#include "options.h"

/* Rows for a command's table. --data and --seq-len are each command's own. */
/* clang-format off */

/* `chat` points to an iso_chat_options. */
#define CLI_CHAT_OPTIONS(chat) \
    {"chat-template", CLI_STRING, &(chat)->template_file, "FILE", "a Jinja template to use instead of the model's"}, \
    {"chat-template-kwargs", CLI_STRING, &(chat)->arguments, "JSON", \
     "variables for the template, such as '{\"enable_thinking\": false}'"}, \
    {"date", CLI_STRING, &(chat)->date, "YYYY-MM-DD", "the date that the template sees (default 2024-07-26)"}

/* `data` points to an iso_data_options. */
#define CLI_DATA_OPTIONS(data) \
    {"How to read the data:", CLI_GROUP, (cli_option[]){ \
        {"data-format", CLI_STRING, &(data)->format, "text|jsonl|json|csv|tsv", "(default: by the file's name)"}, \
        {"text-column", CLI_STRING, &(data)->text_column, "NAME", "the column that holds each document"}, \
        {"dataset-text-field", CLI_STRING, &(data)->text_column}, \
        {"prompt-column", CLI_STRING, &(data)->prompt_column, "NAME", "the column that holds each prompt"}, \
        {"completion-column", CLI_STRING, &(data)->completion_column, "NAME", "the column that holds each answer"}, \
        {"objective", CLI_STRING, &(data)->objective, "sft|dpo", \
         "read pairs of chosen and rejected answers, or not (default: by the columns)"}, \
        {"prompt-style", CLI_STRING, &(data)->prompt_style, "plain|chat", \
         "join a prompt and its completion as they are (the default), or through the chat template"}, \
        {"loss-on", CLI_STRING, &(data)->loss_on, "answers|last-answer|all", \
         "the tokens that carry loss (default answers)"}, \
        {"parse-special", CLI_FLAG, &(data)->parse_special, NULL, \
         "read spellings of special tokens in the data as those tokens, not as text"}, \
        CLI_CHAT_OPTIONS(&(data)->chat), \
        {0}}}
/* clang-format on */

/* Tells of rows that were truncated or skipped, or read in a way that their author may not expect. */
void cli_data_notes(const iso_data_stats *stats, int seq_len);

#endif
