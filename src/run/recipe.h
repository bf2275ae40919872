/* Every setting of a run, typed, and the one table that describes them. */
#ifndef ISO_RUN_RECIPE_H
#define ISO_RUN_RECIPE_H

#include "formats/json.h"
#include "isobit/data.h"
#include "isobit/optimizer.h"
#include "isobit/train.h"
#include "isobit/trainer.h"

/* A number that is neither given nor has a fixed default is ISO_UNSET, until a job settles it. */
enum { ISO_UNSET = -1 };

typedef struct {
    const char *model_name, *adapter_name, *eval_data;
    iso_model_options model;
    iso_data_options data;
    iso_trainer_options trainer;
    iso_save_dtype save_dtype;
    double lora_dropout;

    int steps, accumulation;
    double epochs;
    bool no_shuffle;

    double learning_rate, warmup_steps, warmup_ratio;
    iso_schedule schedule;

    double beta; /* set for DPO alone */
    const char *loss_type;

    double eval_split;
    int eval_every;

    const char *out;
    bool resume, overwrite;
    int save_every, keep_checkpoints;
    double save_minutes;
} iso_recipe;

typedef enum {
    ISO_FIELD_FLAG,   /* bool */
    ISO_FIELD_INT,    /* int */
    ISO_FIELD_SEED,   /* uint64_t */
    ISO_FIELD_REAL,   /* double */
    ISO_FIELD_CHOICE, /* an enum: the place of the word in `info.value` */
    ISO_FIELD_TEXT,   /* const char * */
    ISO_FIELD_OBJECT, /* const char *: a JSON object's text */
} iso_field_type;

typedef struct {
    iso_field_type type;
    size_t offset; /* in iso_recipe */
    double min, max;
    iso_setting_info info;
    const char *rival; /* a setting that says the same thing in another way */
} iso_field;

extern const iso_field iso_fields[];
extern const size_t iso_field_count;

/* Names match whatever their case, with dashes or underscores. NULL if there is no such setting. */
const iso_field *iso_find_field(const char *name);

/* Checks a value and stores it. The recipe points into `text` from then on. */
iso_status iso_field_read(const iso_field *field, const char *text, iso_recipe *recipe);

/* The fields of ISO_ROLE_RECIPE that have a value, as run.json holds them. */
iso_status iso_recipe_to_json(const iso_recipe *recipe, json_t **object);

/* ---- Settings: the text given for each field ---- */

/* NULL if the field is not set. */
const char *iso_settings_get(const iso_settings *settings, const iso_field *field);

/* Fills what is not yet set from the members of an object. Errors name `where`. */
iso_status iso_settings_fill(iso_settings *settings, json_t *object, const char *where);

/* What is set, and the defaults of the rest. The recipe's strings last as long as the settings. */
iso_status iso_settings_recipe(const iso_settings *settings, iso_recipe *recipe);

#endif
