/* A recipe at work: its inputs, opened, and its steps. Training and replaying share it. */
#ifndef ISO_RUN_JOB_H
#define ISO_RUN_JOB_H

#include "run/order.h"
#include "run/recipe.h"

typedef struct iso_dpo iso_dpo;

enum { ISO_PINS = 2 }; /* the model and the adapter */

typedef struct {
    iso_recipe recipe; /* settled */
    iso_run_callbacks callbacks;
    iso_runtime *runtime;
    bool together, stopping; /* all ranks are carrying out an order; one was asked to stop in the last step */
    iso_hub_pin pins[ISO_PINS]; /* the commits that an earlier record gives its inputs; zeros for none */
    iso_model_source source;
    iso_model *model;
    iso_chat *chat;
    iso_tokenizer *tokenizer;   /* NULL if the model has none */
    iso_data *data, *eval_data; /* the second is NULL unless the held-out examples have their own files */
    iso_order order;
    int64_t held_out;
    iso_trainer *trainer;
    iso_document *documents;
    iso_dpo *dpo;      /* NULL unless the examples are pairs */
    int64_t last_step; /* 0, or where a replay ends */
} iso_job;

/* Reads the settings and nothing else. Close `job` on failure too. `callbacks` may be NULL. */
iso_status iso_job_open(iso_job *job, const iso_settings *settings, const iso_run_callbacks *callbacks);
void iso_job_close(iso_job *job);

/* Finds and checks the model and the data, and settles the recipe. */
iso_status iso_job_read_inputs(iso_job *job, iso_runtime *runtime);

/* Loads the starting weights. */
iso_status iso_job_open_trainer(iso_job *job);

/* Tells the callbacks which steps are about to be taken. */
void iso_job_announce(const iso_job *job, int64_t first_step, int64_t last_step);

__attribute__((format(printf, 2, 3))) void iso_job_notice(const iso_job *job, const char *format, ...);
/* While the ranks work together, all ask, and get the same answer. */
bool iso_job_should_stop(const iso_job *job);

iso_status iso_job_step(iso_job *job, int64_t step, iso_run_step *row);

bool iso_job_evaluates(const iso_job *job, int64_t step);

/* The place of a held-out example in its data set. */
int64_t iso_job_held_out(const iso_job *job, int64_t index);
/* Asks the callbacks before a held-out batch. */
iso_status iso_job_may_evaluate(const iso_job *job, int64_t step);

/* Adds the held-out loss to `row`. Returns ISO_STOPPED, without it, if the callbacks ask. */
iso_status iso_job_evaluate(iso_job *job, iso_run_step *row);

/* Fills an empty folder with a model that loads as it is. ISO_DIVERGED if a weight is not finite. */
iso_status iso_job_save_model(iso_job *job, const char *folder, iso_save_dtype dtype,
                              iso_train_result *saved);

#endif
