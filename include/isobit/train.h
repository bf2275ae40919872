/* Whole training runs: from settings to a folder that holds the model, its log and its record. */
#ifndef ISOBIT_TRAIN_H
#define ISOBIT_TRAIN_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#include "isobit/data.h"
#include "isobit/hub.h"
#include "isobit/runtime.h"

/* ---- Settings, under the names of the flags of `isobit train` ---- */

typedef enum {
    ISO_ROLE_INPUT,     /* where to find something whose content is part of the recipe */
    ISO_ROLE_RECIPE,    /* changes the weights or the log */
    ISO_ROLE_SHORTHAND, /* another way to give a part of the recipe */
    ISO_ROLE_MEMORY,    /* trades memory for time, and changes no bit */
    ISO_ROLE_FOLDER,    /* where and when things are saved */
} iso_setting_role;

typedef struct {
    const char *name; /* with dashes */
    iso_setting_role role;
    const char *value;    /* such as "N" or "x16|f32"; NULL for a setting that is true or false */
    const char *fallback; /* the default; NULL if there is none, or if it depends on the model and the data */
    const char *help;
    const char *aliases[3]; /* the names that TRL and transformers use; a NULL ends them */
} iso_setting_info;

/* NULL past the last. */
ISO_API const iso_setting_info *iso_setting_at(size_t index);

typedef struct iso_settings iso_settings;

ISO_API iso_status iso_settings_open(iso_settings **settings);
ISO_API void iso_settings_close(iso_settings *settings);

/* Checks and copies a value. `name` may be an alias, and may have underscores for dashes. */
ISO_API iso_status iso_settings_set(iso_settings *settings, const char *name, const char *value);

/* Fills what is not yet set from a file: a JSON object of settings, or the run.json of a run. */
ISO_API iso_status iso_settings_load(iso_settings *settings, const char *path);

/* ---- Following a run ---- */

typedef struct {
    int64_t steps;                          /* of the whole run */
    int64_t first_step, last_step;          /* that this call is to take */
    int64_t parameters, adapter_parameters; /* the second is 0 if the whole model is trained */
    int64_t examples, held_out;             /* the first does not include the second; a pair is one */
    const iso_data_stats *data;             /* of the files that the examples come from */
    int64_t steps_per_epoch;
    int batch_size, seq_len;
    double learning_rate; /* at its peak */
} iso_run_plan;

/* Means over preference pairs. A reward is beta times an answer's log-probability less the reference's. */
typedef struct {
    double chosen, rejected;
    double accuracy; /* the share of pairs whose chosen answer has the higher reward */
} iso_rewards;

/* One line of log.jsonl, and the time that it took. */
typedef struct {
    int64_t step; /* counted from 1 */
    double loss, learning_rate;
    float grad_norm;
    int64_t tokens, targets;
    bool evaluated;
    double eval_loss; /* on the held-out examples after this step, if `evaluated` */
    char digest[65];
    double seconds; /* of the update alone; never stored */
    bool paired;    /* the run is DPO, and has rewards */
    iso_rewards rewards, eval_rewards;
} iso_run_step;

/* Any of these may be NULL. All are called on the caller's thread. */
typedef struct {
    iso_download_progress *download;
    void (*start)(void *context, const iso_run_plan *plan);
    void (*step)(void *context, const iso_run_step *step);
    void (*evaluate)(void *context, int64_t examples_done, int64_t examples);
    void (*save)(void *context, int64_t step, const char *checkpoint);
    void (*notice)(void *context, const char *text); /* worth telling the user, but no failure */
    bool (*stop)(void *context);                     /* asked between steps and between held-out batches */
    void *context;
} iso_run_callbacks;

/* ---- Training ---- */

typedef struct {
    char weights_file[64]; /* its name in the run's folder */
    char sha256[65];
} iso_train_result;

/* Needs the settings "model", "data" and "out". ISO_STOPPED comes after a checkpoint has been saved.
 * `callbacks` may be NULL. Of several ranks, the first gives the outcome. The others call only `start` and
 * `stop`, leave `result` alone, and fail only for a cause that the first does not learn of. */
ISO_API iso_status iso_train(iso_runtime *runtime, const iso_settings *settings,
                             const iso_run_callbacks *callbacks, iso_train_result *result);

/* ---- Replaying ---- */

typedef struct {
    int64_t from, to; /* the steps to check; 0 for the first and for the last */
    /* NULL, or inputs that have moved and settings of ISO_ROLE_MEMORY. */
    const iso_settings *settings;
} iso_verify_options;

typedef struct {
    int64_t steps, logged_steps;   /* of the recipe and in the log; 0 if they could not be read */
    int64_t first_step, last_step; /* replayed and found equal; none if last_step < first_step */
    int64_t checkpoints;           /* passed on the way and found equal */
    bool weights;                  /* the folder's final weights equal the replayed ones */
} iso_verify_result;

/* Writes nothing to `folder`. ISO_MISMATCH names the input that changed or the first step that differs.
 * `result` is filled on failure too. */
ISO_API iso_status iso_verify(iso_runtime *runtime, const char *folder, const iso_verify_options *options,
                              const iso_run_callbacks *callbacks, iso_verify_result *result);

/* ---- Comparing and showing ---- */

typedef struct {
    bool same;          /* equal recipes, inputs, logs and weights */
    int64_t first_step; /* the first that both runs logged differently, or 0 */
    char *text;         /* where the runs part and why, as lines for a person; the caller frees it */
} iso_diff_result;

ISO_API iso_status iso_diff(const char *folder_a, const char *folder_b, iso_diff_result *result);

/* Writes one self-contained HTML page. It replaces an earlier report at `path`, and no other file. */
ISO_API iso_status iso_report(const char *folder, const char *path);

#endif
