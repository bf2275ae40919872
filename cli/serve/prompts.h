/* A request's prompts or conversation, as token ids. */
#ifndef SERVE_PROMPTS_H
#define SERVE_PROMPTS_H

#include "request.h"

/* Fills in the request's prompts and tools, once its other parameters are read. */
bool serve_read_prompts(const serve_model *model, json_t *body, serve_request *request, serve_error *error);

bool serve_need_tokenizer(const serve_model *model, const char *param, serve_error *error);

/* Refuses a text that is far too long for the context, which spares tokenizing it. */
bool serve_check_text_size(const serve_model *model, const char *param, size_t bytes, serve_error *error);

/* How many characters start in these bytes of UTF-8. */
size_t serve_count_characters(const char *text, size_t begin, size_t end);

#endif
