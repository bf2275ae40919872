/* From OpenAI's messages and tools to what chat templates expect. */
#ifndef SERVE_CONVERSATION_H
#define SERVE_CONVERSATION_H

#include "request.h"

/* Changes `body`. `names` is left NULL unless the model is offered tools. */
bool serve_read_conversation(const serve_model *model, json_t *body, json_t **names, iso_ids *ids,
                             serve_error *error);

/* False for a template that gives the same prompt with tools as without. */
bool serve_template_shows_tools(const iso_chat *chat, const iso_tokenizer *tokenizer);

#endif
