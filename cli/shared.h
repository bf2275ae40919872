/* The options that commands share, and opening what they name. Functions return 0 or an exit code. */
#ifndef CLI_SHARED_H
#define CLI_SHARED_H

#include "isobit/hub.h"
#include "isobit/model.h"
#include "isobit/tokenizer.h"
#include "options.h"

/* Zeroed, it holds the defaults. */
typedef struct {
    const char *model, *adapter;
    bool init;
    uint64_t seed;
    iso_math math;
    int lora_rank; /* of a new adapter */
    const char *device, *helper;
    iso_runtime_options runtime; /* cli_runtime_options adds those two */
} cli_shared;

/* Rows for a command's table. `shared` points to a cli_shared. */
/* clang-format off */
#define CLI_MODEL_OPTION(shared) \
    {"model", CLI_STRING, &(shared)->model, "MODEL", "a folder, or a hub name such as HuggingFaceTB/SmolLM2-135M", \
     .required = true}

#define CLI_ADAPTER_OPTION(shared) \
    {"adapter", CLI_STRING, &(shared)->adapter, "ADAPTER", "a LoRA adapter, which --model may also name alone"}

#define CLI_SEED_OPTIONS(shared) \
    {"init", CLI_FLAG, &(shared)->init, NULL, "start from seeded random weights"}, \
    {"seed", CLI_UINT64, &(shared)->seed, "N", "the seed of every random choice (default 0)"}

#define CLI_MATH_OPTION(shared) \
    {"math", CLI_CHOICE, &(shared)->math, "x16|f32|x8", "the arithmetic, which is part of the recipe (default x16)"}

#define CLI_MACHINE_OPTIONS(shared) \
    {"Options that change no bit:", CLI_GROUP, (cli_option[]){ \
        {"threads", CLI_INT, &(shared)->runtime.threads, "N", "CPU threads (default: every core)", 1, 1024}, \
        {"device", CLI_STRING, &(shared)->device, "DEVICE", "auto, cpu, cuda or cuda:N (default auto)"}, \
        {"isa", CLI_CHOICE, &(shared)->runtime.isa, "auto|reference|avx2|avx512|neon", "the CPU kernels to use"}, \
        {"dispatch", CLI_CHOICE, &(shared)->runtime.dispatch, "single|separate|reference|compare", \
         "run all ops at once, time each, use the reference kernels, or check against those"}, \
        {0}}}

#define CLI_HELPER_OPTIONS(shared) \
    {"A second accelerator beside the CPU, which changes no bit:", CLI_GROUP, (cli_option[]){ \
        {"helper", CLI_STRING, &(shared)->helper, "DEVICE", "none, auto, cuda:N or opencl:N (default none)"}, \
        {"helper-share", CLI_DOUBLE, &(shared)->runtime.helper_share, "SHARE", \
         "its share of the output channels, up to 1 (default: measured)", 0.001, 1}, \
        {"helper-memory", CLI_INT, &(shared)->runtime.helper_mib, "MIB", \
         "the most of its memory that weights may take", 1}, \
        {0}}}
/* clang-format on */

iso_download_progress cli_show_download;

/* Finds --model and --adapter, and shows the progress of any download. */
int cli_resolve(const cli_shared *shared, bool skip_weights, iso_model_source *source);

int cli_runtime_options(const cli_shared *shared, iso_runtime_options *options);
int cli_open_runtime(const cli_shared *shared, iso_runtime **runtime);

/* Prints what --dispatch separate has measured and what a helper did, if anything, then closes. Accepts NULL.
 */
void cli_close_runtime(iso_runtime *runtime);

/* Opens the model and its adapter with --math, --init and --seed. */
int cli_open_model(const cli_shared *shared, iso_runtime *runtime, const iso_model_source *source,
                   iso_model **model);

/* Unless it is `needed`, a folder without tokenizer.json gives NULL. */
int cli_open_tokenizer(const char *folder, bool needed, iso_tokenizer **tokenizer);

#endif
