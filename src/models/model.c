/* Opening a model: listing its parameters and matching them with the file's tensors. */
#include "models/model.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "arith/control.h"
#include "models/rope.h"

/* Norms, then weights, each with a bias or a pair of factors or both. */
enum { PARAMETERS_PER_LAYER = 3 + 4 * 4, OTHER_PARAMETERS = 1 + 2 * 3 };

iso_parameter *iso_declare(iso_model *model, int roles, int rows, int cols)
{
    iso_parameter *p = &model->parameters[model->parameter_count++];
    *p = (iso_parameter){roles, rows, cols};
    for (size_t s = 0; s < ISO_COUNT(p->slices); s++)
        p->slices[s].stream = (uint32_t)((p - model->parameters) * ISO_COUNT(p->slices) + s);
    return p;
}

/* Rows of a matrix, or a range of a vector. */
__attribute__((format(printf, 4, 5))) static void name_slice(iso_parameter *p, int first, int count,
                                                             const char *format, ...)
{
    const bool vector = p->roles & (ISO_NORM | ISO_BIAS);
    iso_slice *slice = &p->slices[p->slice_count++];
    *slice = (iso_slice){.offset = (size_t)first * (vector ? 1 : p->cols),
                         .rank = vector ? 1 : 2,
                         .shape = {count, p->cols},
                         .stream = slice->stream};
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(slice->name, sizeof slice->name, format, arguments);
    va_end(arguments);
}

static iso_parameter *declare_norm(iso_model *model, int layer, const char *name)
{
    iso_parameter *p = iso_declare(model, ISO_NORM, 1, model->config.width);
    name_slice(p, 0, p->cols, "model.layers.%d.%s.weight", layer, name);
    return p;
}

typedef struct {
    const char *name;
    int rows, padding;
} part;

static iso_projection declare_projection(iso_model *model, int layer, int cols, bool bias, int count,
                                         const part *parts)
{
    int rows = 0;
    for (int i = 0; i < count; i++)
        rows += parts[i].rows + parts[i].padding;
    iso_projection p = {iso_declare(model, ISO_MULTIPLIED, rows, cols)};
    p.bias = bias ? iso_declare(model, ISO_BIAS, 1, rows) : NULL;
    for (int i = 0, first = 0; i < count; first += parts[i].rows + parts[i].padding, i++) {
        name_slice(p.weight, first, parts[i].rows, "model.layers.%d.%s.weight", layer, parts[i].name);
        if (bias)
            name_slice(p.bias, first, parts[i].rows, "model.layers.%d.%s.bias", layer, parts[i].name);
    }
    return p;
}

static void declare_layer(iso_model *model, int n)
{
    const iso_model_config *c = &model->config;
    const int queries = c->heads * c->head_size, keys = c->kv_heads * c->head_size;
    const int padding = ISO_ROUND_UP(c->ffn_width, ISO_BLOCK) - c->ffn_width;
    const part qkv[] = {
        {"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}};
    const part gate_up[] = {{"mlp.gate_proj", c->ffn_width, padding}, {"mlp.up_proj", c->ffn_width, padding}};
    iso_layer *layer = &model->layers[n];
    layer->attention_norm = declare_norm(model, n, "input_layernorm");
    layer->qkv = declare_projection(model, n, c->width, c->qkv_bias, 3, qkv);
    if (c->qk_norm) {
        iso_parameter *p = layer->head_norm = iso_declare(model, ISO_NORM, 1, 2 * c->head_size);
        name_slice(p, 0, c->head_size, "model.layers.%d.self_attn.q_norm.weight", n);
        name_slice(p, c->head_size, c->head_size, "model.layers.%d.self_attn.k_norm.weight", n);
    }
    layer->out = declare_projection(model, n, queries, c->out_bias, 1, &(part){"self_attn.o_proj", c->width});
    layer->ffn_norm = declare_norm(model, n, "post_attention_layernorm");
    layer->gate_up = declare_projection(model, n, c->width, c->mlp_bias, 2, gate_up);
    layer->down =
        declare_projection(model, n, c->ffn_width, c->mlp_bias, 1, &(part){"mlp.down_proj", c->width});
}

static iso_status declare_parameters(iso_model *model)
{
    const iso_model_config *c = &model->config;
    model->parameters =
        calloc(OTHER_PARAMETERS + PARAMETERS_PER_LAYER * c->layers, sizeof *model->parameters);
    model->layers = calloc(c->layers, sizeof *model->layers);
    if (!model->parameters || !model->layers)
        return iso_no_memory();
    model->head = model->embedding =
        iso_declare(model, ISO_LOOKED_UP | (c->tied ? ISO_MULTIPLIED : 0), c->vocab, c->width);
    name_slice(model->embedding, 0, c->vocab, "model.embed_tokens.weight");
    for (int n = 0; n < c->layers; n++)
        declare_layer(model, n);
    model->final_norm = iso_declare(model, ISO_NORM, 1, c->width);
    name_slice(model->final_norm, 0, c->width, "model.norm.weight");
    if (!c->tied) {
        model->head = iso_declare(model, ISO_MULTIPLIED, c->vocab, c->width);
        name_slice(model->head, 0, c->vocab, "lm_head.weight");
    }
    return ISO_OK;
}

/* Older files also hold the RoPE frequencies, and a copy of a tied head. */
static iso_status check_unused(const iso_model *model, const iso_stored_tensor *t)
{
    const iso_stored_tensor *embedding = model->embedding->slices[0].stored;
    if (strstr(t->name, "rotary_emb.inv_freq"))
        return ISO_OK;
    if (strcmp(t->name, "lm_head.weight") != 0)
        return iso_fail(ISO_INVALID, "%s: tensor \"%s\" has no place in the model that config.json describes",
                        t->path, t->name);
    const bool copy = t->type == embedding->type && t->size == embedding->size &&
                      !memcmp(t->data, embedding->data, t->size);
    iso_release_pages(t->data, t->size);
    if (!copy)
        return iso_fail(ISO_INVALID,
                        "%s: \"lm_head.weight\" differs from the embedding, but config.json sets "
                        "tie_word_embeddings; set that to false",
                        t->path);
    return ISO_OK;
}

bool iso_model_uses(const iso_model *model, const iso_stored_tensor *t)
{
    for (const iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++)
        for (int s = 0; s < p->slice_count; s++)
            if (p->slices[s].stored == t)
                return true;
    return false;
}

static iso_status match_file(iso_model *model)
{
    if (!iso_has_weights(model->folder))
        return iso_fail(ISO_INVALID,
                        "%s has no " ISO_WEIGHTS_FILE "; pass --init to start from seeded random weights",
                        model->folder);
    ISO_TRY(iso_safetensors_open(model->folder, &model->file));
    const size_t count = iso_safetensors_count(model->file);
    for (iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++)
        for (iso_slice *s = p->slices; s < p->slices + p->slice_count; s++)
            ISO_TRY(iso_safetensors_require(model->file, s->name, s->rank, s->shape, &s->stored));
    for (size_t i = 0; i < count; i++) {
        const iso_stored_tensor *t = iso_safetensors_at(model->file, i);
        if (!iso_model_uses(model, t))
            ISO_TRY(check_unused(model, t));
    }
    return ISO_OK;
}

static iso_status read_model(iso_model *model, const char *folder)
{
    if (!(model->folder = strdup(folder)))
        return iso_no_memory();
    ISO_TRY(iso_config_read(folder, &model->config));
    ISO_TRY(declare_parameters(model));
    if (!model->options.init)
        ISO_TRY(match_file(model));
    if (model->options.adapter || model->options.lora.rank > 0)
        return iso_attach_adapter(model);
    for (int i = 0; i < model->parameter_count; i++)
        model->parameters[i].learns = true;
    return ISO_OK;
}

iso_status iso_model_open(iso_runtime *runtime, const char *folder, const iso_model_options *options,
                          iso_model **model)
{
    ISO_DEFAULT_FLOATS;
    iso_model *opened = calloc(1, sizeof *opened);
    if (!opened)
        return iso_no_memory();
    opened->runtime = runtime;
    opened->options = *options;
    const iso_status status = read_model(opened, folder);
    if (status)
        iso_model_close(opened);
    *model = status ? NULL : opened;
    return status;
}

void iso_model_close(iso_model *model)
{
    if (!model)
        return;
    iso_model_unload(model);
    iso_safetensors_close(model->file);
    iso_safetensors_close(model->adapter_file);
    json_decref(model->adapter.json);
    free(model->adapter_folder);
    free(model->parameters);
    free(model->layers);
    free(model->folder);
    free(model);
}

iso_model_info iso_model_describe(const iso_model *model)
{
    const iso_model_config *c = &model->config;
    iso_model_info info = {c->vocab, c->max_positions, 0, c->eos, c->eos_count};
    for (const iso_parameter *p = model->parameters; p < model->parameters + model->parameter_count; p++)
        for (int s = 0; s < p->slice_count; s++) {
            const int64_t count = (int64_t)iso_slice_count(&p->slices[s]);
            info.parameters += iso_is_in_base(model, p) ? count : 0;
            info.adapter_parameters += model->adapter.rank && p->learns ? count : 0;
        }
    return info;
}

void iso_model_architecture(const iso_model *model, iso_architecture *architecture)
{
    const iso_model_config *c = &model->config;
    int window = 0;
    for (int i = 0; i < c->layers; i++)
        if (c->window[i] && (!window || c->window[i] < window))
            window = c->window[i];
    *architecture = (iso_architecture){c->family,   c->width,     c->ffn_width, c->layers,  c->heads,
                                       c->kv_heads, c->head_size, window,       c->norm_eps};
    iso_rope_describe(c, architecture);
}
