/* Putting a LoRA adapter on a model: its factors join the parameters, and its tensors are matched with them.
 */
#include <stdio.h>
#include <stdlib.h>

#include "models/model.h"

#define PREFIX "base_model.model."

typedef struct {
    char name[96]; /* a tensor's name without its last part */
    int layer;
} module;

static module module_of(const iso_slice *slice)
{
    static const char LAYERS[] = "model.layers.";
    module m = {.layer = -1};
    memcpy(m.name, slice->name, strrchr(slice->name, '.') - slice->name);
    if (!strncmp(m.name, LAYERS, strlen(LAYERS)))
        m.layer = (int)strtol(m.name + strlen(LAYERS), NULL, 10);
    return m;
}

/* PEFT adapts the embedding and the head apart, even where the base ties them. That costs no memory: frozen,
 * one is held as a table and the other as a pack in any case. */
static void untie_head(iso_model *model)
{
    model->embedding->roles = ISO_LOOKED_UP;
    model->head = &model->parameters[model->parameter_count++];
    *model->head = *model->embedding;
    model->head->roles = ISO_MULTIPLIED;
    snprintf(model->head->slices[0].name, sizeof model->head->slices[0].name, "lm_head.weight");
}

static void add_factor(iso_parameter *factor, const iso_slice *base, const char *suffix, iso_slice slice)
{
    const module m = module_of(base);
    snprintf(slice.name, sizeof slice.name, "%.60s.%s", m.name, suffix);
    snprintf(slice.adapter_name, sizeof slice.adapter_name, PREFIX "%.60s.%s", m.name, suffix);
    slice.rank = 2;
    slice.stream = base->stream;
    factor->slices[factor->slice_count++] = slice;
}

/* Projections that form one product share a pair: their A's are stacked, and their B's lie along a diagonal.
 */
static void add_factors(iso_model *model, iso_parameter *p, int count)
{
    const int rank = model->adapter.rank, width = count * rank;
    const bool table = p == model->embedding;
    p->a = table ? iso_declare(model, ISO_FACTOR_A | ISO_LOOKED_UP, p->rows, rank)
                 : iso_declare(model, ISO_FACTOR_A | ISO_MULTIPLIED, width, p->cols);
    p->b = iso_declare(model, ISO_FACTOR_B | ISO_MULTIPLIED, table ? p->cols : p->rows, width);
    p->a->learns = p->b->learns = true;
    for (const iso_slice *s = p->slices; s < p->slices + p->slice_count; s++) {
        const size_t first = (size_t)p->a->slice_count * rank;
        if (table) {
            add_factor(p->a, s, "lora_embedding_A",
                       (iso_slice){.shape = {rank, p->rows}, .transposed = true});
            add_factor(p->b, s, "lora_embedding_B", (iso_slice){.shape = {p->cols, rank}});
        } else if (s->targeted) {
            add_factor(p->a, s, "lora_A.weight",
                       (iso_slice){.offset = first * p->cols, .shape = {rank, p->cols}});
            add_factor(
                p->b, s, "lora_B.weight",
                (iso_slice){.offset = s->offset / p->cols * width + first, .shape = {s->shape[0], rank}});
        }
    }
}

/* Beside the modules that it trains whole, PEFT may store frozen tensors, which replace the base's. */
static iso_status adapt_slice(iso_model *model, iso_parameter *p, iso_slice *s)
{
    const module m = module_of(s);
    ISO_TRY(iso_adapter_targets(&model->adapter, m.name, m.layer, &s->targeted));
    if (s->targeted && p->roles & ISO_NORM)
        return iso_fail(ISO_INVALID,
                        "the target modules include %s, which is a norm; list it among the modules to save",
                        m.name);
    snprintf(s->adapter_name, sizeof s->adapter_name, PREFIX "%.60s%s%.8s", m.name,
             s->targeted ? ".base_layer" : "", strrchr(s->name, '.'));
    s->saved_whole = iso_adapter_saves(&model->adapter, m.name);
    p->learns |= s->saved_whole;
    if (!s->saved_whole &&
        !(model->adapter_file && iso_safetensors_find(model->adapter_file, s->adapter_name)))
        *s->adapter_name = '\0';
    return ISO_OK;
}

static iso_status adapt_parameters(iso_model *model)
{
    if (model->head == model->embedding)
        untie_head(model);
    const int base_count = model->parameter_count;
    for (iso_parameter *p = model->parameters; p < model->parameters + base_count; p++) {
        int count = 0;
        for (iso_slice *s = p->slices; s < p->slices + p->slice_count; s++) {
            ISO_TRY(adapt_slice(model, p, s));
            count += s->targeted;
        }
        if (count && p->roles != ISO_BIAS)
            add_factors(model, p, count);
    }
    if (model->parameter_count == base_count)
        return iso_fail(ISO_INVALID, "the target modules select no part of %s that can take factors",
                        model->folder);
    return ISO_OK;
}

/* PEFT passes over a name that matches nothing, so a slip would train less than was asked. */
static iso_status check_names(const iso_model *model, const char *key, bool inside)
{
    const json_t *names = json_object_get(model->adapter.json, key);
    for (size_t i = 0; i < json_array_size(names); i++) {
        const char *name = json_string_value(json_array_get(names, i));
        bool found = false;
        for (const iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++)
            for (int s = 0; s < p->slice_count && !(p->roles & (ISO_FACTOR_A | ISO_FACTOR_B)); s++)
                found |= iso_names_module(name, module_of(&p->slices[s]).name, inside);
        if (!found)
            return iso_fail(
                ISO_INVALID,
                "%s: the model has no module \"%.80s\"; it has q_proj, k_proj, v_proj, o_proj, gate_proj, "
                "up_proj, down_proj, embed_tokens, lm_head and its norms",
                key, name);
    }
    return ISO_OK;
}

static iso_status match_adapter_file(iso_model *model)
{
    for (iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++)
        for (iso_slice *s = p->slices; s < p->slices + p->slice_count; s++)
            if (*s->adapter_name)
                ISO_TRY(iso_safetensors_require(model->adapter_file, s->adapter_name, s->rank, s->shape,
                                                &s->stored));
    for (size_t i = 0; i < iso_safetensors_count(model->adapter_file); i++) {
        const iso_stored_tensor *t = iso_safetensors_at(model->adapter_file, i);
        if (!iso_model_uses(model, t))
            return iso_fail(ISO_INVALID,
                            "%s: tensor \"%s\" has no place in this model under " ISO_ADAPTER_CONFIG, t->path,
                            t->name);
    }
    return ISO_OK;
}

static iso_status read_adapter(iso_model *model, const char *folder)
{
    char path[PATH_MAX];
    if (model->options.lora.rank > 0)
        return iso_fail(ISO_INVALID, "%s sets its own rank, alpha and modules; leave out --lora-rank",
                        folder);
    if (!(model->adapter_folder = strdup(folder)))
        return iso_no_memory();
    ISO_TRY(iso_adapter_config_read(folder, &model->adapter));
    if (!iso_folder_has(folder, ISO_ADAPTER_WEIGHTS))
        return iso_fail(ISO_INVALID,
                        "%s has no " ISO_ADAPTER_WEIGHTS ", and other formats of weights are not read",
                        folder);
    ISO_TRY(iso_path_join(path, folder, ISO_ADAPTER_WEIGHTS));
    ISO_TRY(iso_safetensors_open(path, &model->adapter_file));
    ISO_TRY(adapt_parameters(model));
    return match_adapter_file(model);
}

static iso_status make_adapter(iso_model *model)
{
    ISO_TRY(iso_adapter_config_make(&model->options.lora, &model->adapter));
    const iso_status status = adapt_parameters(model);
    ISO_TRY(check_names(model, "target_modules", false));
    ISO_TRY(check_names(model, "modules_to_save", true));
    return status;
}

iso_status iso_attach_adapter(iso_model *model)
{
    const iso_model_options *options = &model->options;
    ISO_TRY(options->adapter ? read_adapter(model, options->adapter) : make_adapter(model));
    if (options->lora.without_dropout) {
        model->adapter.dropout = 0;
        if (json_object_set_new(model->adapter.json, "lora_dropout", json_real(0)))
            return iso_no_memory();
    }
    /* Seeded weights are in no file, so the adapter must not lead to one. */
    return options->init ? iso_adapter_set_base(&model->adapter, NULL, NULL)
                         : iso_adapter_set_base(&model->adapter, options->hub_name, model->folder);
}

iso_status iso_check_trainable(const iso_model *model)
{
    if (model->adapter.dropout != 0)
        return iso_fail(ISO_UNSUPPORTED,
                        "%s/" ISO_ADAPTER_CONFIG ": training with \"lora_dropout\" is not implemented; pass "
                        "--lora-dropout 0 to go on without it",
                        model->adapter_folder);
    for (const iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++)
        for (int s = 1; s < p->slice_count; s++)
            if (p->slices[s].saved_whole != p->slices[0].saved_whole)
                return iso_fail(ISO_UNSUPPORTED,
                                "modules_to_save: %s and %s are held as one tensor; list both or neither",
                                module_of(&p->slices[0]).name, module_of(&p->slices[s]).name);
    return ISO_OK;
}

iso_status iso_check_adapter_switch(const iso_model *model)
{
    if (!model->adapter.rank)
        return iso_fail(ISO_INVALID, "the model has no adapter to switch off");
    for (const iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++)
        for (int s = 0; s < p->slice_count; s++)
            if (p->slices[s].saved_whole)
                return iso_fail(ISO_UNSUPPORTED,
                                "modules_to_save: the adapter replaces %s, so it cannot be switched off",
                                module_of(&p->slices[s]).name);
    return ISO_OK;
}
