/* Conversations as token ids, with the tokens of the answers told apart. */
#ifndef ISO_FORMATS_TEMPLATE_CONVERSATION_H
#define ISO_FORMATS_TEMPLATE_CONVERSATION_H

#include "base/array.h"
#include "formats/template/jinja.h"
#include "isobit/chat.h"

typedef ISO_ARRAY(uint8_t) iso_flags;

typedef struct {
    json_t *messages;  /* as iso_clean_messages gives them */
    json_t *tools;     /* an array, or NULL */
    json_t *arguments; /* this conversation's own template variables, or NULL */
    bool parse_special;
} iso_conversation;

/* Checks an array of messages, and gives a new one in which each has a standard "role" and a "content". It
 * reads ShareGPT's "from" and "value" too. */
iso_status iso_clean_messages(json_t *messages, json_t **clean);

bool iso_is_answer(const json_t *clean_message);
bool iso_opens_with_system(const json_t *messages);

/* The rendering needs freeing after a failure too. */
iso_status iso_chat_render(const iso_chat *chat, const iso_conversation *conversation,
                           bool add_generation_prompt, iso_rendering *rendering);

/* Fills empty arrays with the ids, and a flag for each that is set in the answers that `trained` picks. */
iso_status iso_chat_example(const iso_chat *chat, const iso_tokenizer *tokenizer,
                            const iso_conversation *conversation, const bool *trained, iso_ids *ids,
                            iso_flags *is_target);

/* Sets a flag for each byte of the conversation's rendering. */
iso_status iso_mark_answers(const iso_chat *chat, const iso_conversation *conversation,
                            const iso_rendering *rendering, const bool *trained, uint8_t *is_target);

/* A new object with the arguments and the date that the template sees; NULL if memory runs out. */
json_t *iso_chat_settings(const iso_chat *chat);

#endif
