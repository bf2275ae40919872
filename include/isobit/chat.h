/* Conversations to text and token ids, as a model's chat template lays them out. */
#ifndef ISOBIT_CHAT_H
#define ISOBIT_CHAT_H

#include <stdbool.h>

#include "isobit/status.h"
#include "isobit/tokenizer.h"

/* Zeroed options give the model's own template, with the arguments and date saved beside it. */
typedef struct {
    const char *template_file; /* a Jinja file to use instead of the model's template */
    const char *arguments;     /* a JSON object of template variables: {"enable_thinking": false} */
    const char *date;          /* YYYY-MM-DD, for strftime_now(); 2024-07-26 if none is given or saved */
} iso_chat_options;

typedef struct {
    const char *role; /* system, user, assistant or tool */
    const char *content;
} iso_message;

typedef struct iso_chat iso_chat;

/* Succeeds for a model without a template too; rendering then fails, and says so. `options` may be NULL. */
ISO_API iso_status iso_chat_open(const char *folder, const iso_chat_options *options, iso_chat **chat);
ISO_API void iso_chat_close(iso_chat *chat);

ISO_API bool iso_chat_has_template(const iso_chat *chat);

/* Writes the template, its arguments and the date into a model's folder, where iso_chat_open finds them. */
ISO_API iso_status iso_chat_save(const iso_chat *chat, const char *folder);

/* Appends the ids of the conversation and of the opening of the assistant's next turn. Spellings of special
 * tokens in the messages stay text. Safe to call from several threads at once. */
ISO_API iso_status iso_chat_prompt(const iso_chat *chat, const iso_tokenizer *tokenizer,
                                   const iso_message *messages, size_t count, iso_ids *ids);

/* The same for a JSON array of messages, or an object with "messages" and perhaps "tools" and
 * "chat_template_kwargs". */
ISO_API iso_status iso_chat_prompt_json(const iso_chat *chat, const iso_tokenizer *tokenizer,
                                        const char *json, size_t length, iso_ids *ids);

#endif
