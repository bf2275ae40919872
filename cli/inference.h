/* What the commands that run a model open and print. Functions return 0 or an exit code. */
#ifndef CLI_INFERENCE_H
#define CLI_INFERENCE_H

#include <jansson.h>

#include "isobit/engine.h"
#include "isobit/tokenizer.h"
#include "shared.h"

/* Starts zeroed. The command opens `engine` once it knows the longest sequence. */
typedef struct {
    iso_model_source source;
    iso_runtime *runtime;
    iso_model *model, *draft;
    iso_model_info info;
    iso_tokenizer *tokenizer;
    iso_engine *engine;
} cli_inference;

/* Without `needs_tokenizer`, a model that has no tokenizer.json leaves `tokenizer` NULL. */
int cli_open_inference(const cli_shared *shared, bool needs_tokenizer, cli_inference *inference);

/* Also closes what a failed cli_open_inference left open. */
void cli_close_inference(cli_inference *inference);

/* Fails on a log-probability that is not finite, which JSON cannot hold and only a broken model gives. */
int cli_check_logprobs(const float *logprobs, size_t count);

/* These give NULL when memory runs out. */
json_t *cli_json_ids(const int32_t *ids, size_t count);
json_t *cli_json_floats(const float *values, size_t count);

/* Prints one line, with digits enough to give back every f32. Takes over `value`, which may be NULL. */
int cli_print_json(json_t *value);

#endif
