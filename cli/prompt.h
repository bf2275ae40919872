/* The prompt of `isobit generate`, from its options to token ids. */
#ifndef CLI_PROMPT_H
#define CLI_PROMPT_H

#include "inference.h"
#include "isobit/chat.h"

typedef struct {
    const char *text, *file, *ids; /* exactly one of these */
    bool raw, chat;
    const char *system;
    iso_chat_options template;
} cli_prompt;

bool cli_is_chat(const cli_prompt *prompt);

/* Refuses options that do not go together, before anything is downloaded or opened. */
int cli_check_prompt(const cli_prompt *prompt);

/* Appends the ids, which are at least one and all in the model's vocabulary. */
int cli_encode_prompt(const cli_prompt *prompt, const cli_inference *inference, iso_ids *ids);

#endif
