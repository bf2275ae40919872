/* Puts a tokenizer together from its files, and looks up its tokens. */
#include "formats/tokenizer/internal.h"

#include <string.h>

#include "base/error.h"
#include "base/file.h"
#include "formats/json.h"

static iso_status read_bpe_settings(iso_tokenizer *tokenizer)
{
    const json_t *model = json_object_get(tokenizer->document, "model");
    static const char *const affixes[] = {"continuing_subword_prefix", "end_of_word_suffix"};
    for (size_t i = 0; i < ISO_COUNT(affixes); i++)
        if (*iso_json_string(model, affixes[i], ""))
            return iso_fail(ISO_UNSUPPORTED, "\"%s\" is not implemented", affixes[i]);
    if (json_number_value(json_object_get(model, "dropout")) != 0)
        return iso_fail(ISO_UNSUPPORTED, "BPE \"dropout\" is not implemented; set it to null");
    iso_bpe *bpe = &tokenizer->bpe;
    const char *unknown = iso_json_string(model, "unk_token", NULL);
    bpe->unknown = unknown ? iso_token_id(tokenizer, unknown) : ISO_NO_TOKEN;
    bpe->fuse_unknown = iso_json_flag(model, "fuse_unk", false);
    bpe->byte_fallback = iso_json_flag(model, "byte_fallback", false);
    bpe->ignore_merges = iso_json_flag(model, "ignore_merges", false);
    return iso_bpe_prepare(bpe, &tokenizer->vocabulary);
}

static iso_status read_steps(iso_tokenizer *tokenizer)
{
    iso_steps *steps = &tokenizer->steps;
    ISO_TRY(iso_steps_add(steps, (iso_step){ISO_STEP_ADDED, &tokenizer->raw_tokens}));
    ISO_TRY(iso_steps_add_normalizer(steps, iso_json_get(tokenizer->document, "normalizer")));
    ISO_TRY(iso_steps_add(steps, (iso_step){ISO_STEP_ADDED, &tokenizer->normalized_tokens}));
    return iso_steps_add_pre_tokenizer(steps, iso_json_get(tokenizer->document, "pre_tokenizer"));
}

static iso_status add_token(iso_tokenizer *tokenizer, const json_t *description, int64_t listed_id)
{
    iso_vocabulary *vocabulary = &tokenizer->vocabulary;
    const char *content = iso_json_string(description, "content", "");
    const size_t length = json_string_length(json_object_get(description, "content"));
    if (!length)
        return ISO_OK;
    iso_added_token token = {
        .id = iso_vocabulary_find(vocabulary, content, length),
        .single_word = iso_json_flag(description, "single_word", false),
        .strips_left = iso_json_flag(description, "lstrip", false),
        .strips_right = iso_json_flag(description, "rstrip", false),
    };
    if (token.id == ISO_NO_TOKEN) {
        ISO_TRY(iso_vocabulary_add(vocabulary, content, length, listed_id));
        token.id = (int32_t)listed_id;
        vocabulary->tokens.items[token.id].only_added = true;
    }
    const bool special = iso_json_flag(description, "special", false);
    iso_token *entry = &vocabulary->tokens.items[token.id];
    entry->special = special;
    entry->normalized = iso_json_flag(description, "normalized", !special);
    if (!entry->normalized)
        return iso_added_insert(&tokenizer->raw_tokens, content, length, token);
    iso_text normalized = {0};
    iso_status status = iso_tokenizer_normalize(tokenizer, content, length, &normalized);
    if (!status)
        status = iso_added_insert(&tokenizer->normalized_tokens, normalized.items, normalized.count, token);
    free(normalized.items);
    return status;
}

static iso_status read_added_tokens(iso_tokenizer *tokenizer, const json_t *settings)
{
    size_t index;
    const char *id;
    json_t *token;
    json_array_foreach (json_object_get(tokenizer->document, "added_tokens"), index, token)
        ISO_TRY(add_token(tokenizer, token, json_integer_value(json_object_get(token, "id"))));
    /* Some models list their newest tokens in tokenizer_config.json alone. */
    json_object_foreach (json_object_get(settings, "added_tokens_decoder"), id, token) {
        const int64_t number = strtoll(id, NULL, 10);
        if (!iso_vocabulary_has(&tokenizer->vocabulary, number))
            ISO_TRY(add_token(tokenizer, token, number));
    }
    return ISO_OK;
}

static iso_status add_template_token(iso_tokenizer *tokenizer, const json_t *processor, const json_t *item,
                                     iso_ids *side)
{
    const char *name = iso_json_string(json_object_get(item, "SpecialToken"), "id", "");
    const json_t *ids =
        json_object_get(json_object_get(json_object_get(processor, "special_tokens"), name), "ids");
    if (!json_is_array(ids))
        return iso_fail(ISO_INVALID, "the post-processor has no ids for \"%s\"", name);
    for (size_t i = 0; i < json_array_size(ids); i++) {
        const json_int_t id = json_integer_value(json_array_get(ids, i));
        if (!iso_vocabulary_has(&tokenizer->vocabulary, id))
            return iso_fail(ISO_INVALID, "the post-processor's \"%s\" is not in the vocabulary", name);
        ISO_TRY(iso_push(side, (int32_t)id));
    }
    return ISO_OK;
}

static iso_status read_template(iso_tokenizer *tokenizer, const json_t *processor)
{
    if (tokenizer->before.count || tokenizer->after.count)
        return iso_fail(ISO_UNSUPPORTED, "more than one \"TemplateProcessing\" is not implemented");
    size_t index, texts = 0;
    const json_t *item;
    json_array_foreach (json_object_get(processor, "single"), index, item) {
        if (json_object_get(item, "Sequence"))
            texts++;
        else
            ISO_TRY(add_template_token(tokenizer, processor, item,
                                       texts ? &tokenizer->after : &tokenizer->before));
    }
    return texts == 1 ? ISO_OK
                      : iso_fail(ISO_UNSUPPORTED, "the post-processor's template must hold the text once");
}

static iso_status read_post_processor(iso_tokenizer *tokenizer, const json_t *processor)
{
    if (!processor || iso_json_has_type(processor, "ByteLevel"))
        return ISO_OK;
    if (iso_json_has_type(processor, "TemplateProcessing"))
        return read_template(tokenizer, processor);
    if (!iso_json_has_type(processor, "Sequence"))
        return iso_json_refuse_type(processor, "post-processor");
    const json_t *parts = json_object_get(processor, "processors");
    for (size_t i = 0; i < json_array_size(parts); i++)
        ISO_TRY(read_post_processor(tokenizer, json_array_get(parts, i)));
    return ISO_OK;
}

/* A token is named by its spelling, or by an object with the spelling as "content". */
static int32_t named_token(const iso_tokenizer *tokenizer, const json_t *settings, const char *key)
{
    const json_t *token = json_object_get(settings, key);
    const char *spelling = iso_json_string(token, "content", json_string_value(token));
    return spelling ? iso_token_id(tokenizer, spelling) : ISO_NO_TOKEN;
}

static iso_status assemble(iso_tokenizer *tokenizer, const json_t *settings)
{
    ISO_TRY(read_steps(tokenizer));
    ISO_TRY(read_added_tokens(tokenizer, settings));
    ISO_TRY(read_bpe_settings(tokenizer));
    ISO_TRY(read_post_processor(tokenizer, iso_json_get(tokenizer->document, "post_processor")));
    tokenizer->bos = named_token(tokenizer, settings, "bos_token");
    tokenizer->eos = named_token(tokenizer, settings, "eos_token");
    return iso_tokenizer_read_decoder(tokenizer);
}

/* tokenizer_config.json, with what only the older special_tokens_map.json says. */
static iso_status read_settings(const char *folder, json_t **settings)
{
    json_t *newer;
    ISO_TRY(iso_json_load_optional(folder, "special_tokens_map.json", settings));
    ISO_TRY(iso_json_load_optional(folder, "tokenizer_config.json", &newer));
    if (!*settings)
        *settings = newer;
    else if (newer && json_object_update_new(*settings, newer))
        return iso_no_memory();
    return ISO_OK;
}

static iso_status load(iso_tokenizer *tokenizer, const char *folder, json_t **settings)
{
    char path[PATH_MAX];
    ISO_TRY(iso_path_join(path, folder, "tokenizer.json"));
    if (!iso_is_file(path) &&
        (iso_folder_has(folder, "tokenizer.model") || iso_folder_has(folder, "vocab.json")))
        return iso_fail(ISO_UNSUPPORTED,
                        "%s: has no tokenizer.json; save the tokenizer again with transformers", folder);
    ISO_TRY(iso_tokenizer_read_file(tokenizer, path));
    ISO_TRY(read_settings(folder, settings));
    const iso_status status = assemble(tokenizer, *settings);
    return status ? iso_fail(status, "%s: %s", path, iso_error_message()) : ISO_OK;
}

iso_status iso_tokenizer_open(const char *folder, iso_tokenizer **tokenizer)
{
    json_t *settings = NULL;
    *tokenizer = calloc(1, sizeof **tokenizer);
    const iso_status status = *tokenizer ? load(*tokenizer, folder, &settings) : iso_no_memory();
    json_decref(settings);
    if (status) {
        iso_tokenizer_close(*tokenizer);
        *tokenizer = NULL;
    }
    return status;
}

void iso_tokenizer_close(iso_tokenizer *tokenizer)
{
    if (!tokenizer)
        return;
    json_decref(tokenizer->document);
    iso_vocabulary_free(&tokenizer->vocabulary);
    iso_steps_free(&tokenizer->steps);
    free(tokenizer->bpe.merges.items);
    free(tokenizer->bpe.ranks);
    free(tokenizer->raw_tokens.nodes.items);
    free(tokenizer->normalized_tokens.nodes.items);
    free(tokenizer->before.items);
    free(tokenizer->after.items);
    free(tokenizer->decoding.bytes.items);
    free(tokenizer->decoding.ends.items);
    free(tokenizer);
}

int32_t iso_tokenizer_size(const iso_tokenizer *tokenizer)
{
    return (int32_t)tokenizer->vocabulary.tokens.count;
}

int32_t iso_tokenizer_bos(const iso_tokenizer *tokenizer)
{
    return tokenizer->bos;
}

int32_t iso_tokenizer_eos(const iso_tokenizer *tokenizer)
{
    return tokenizer->eos;
}

int32_t iso_token_id(const iso_tokenizer *tokenizer, const char *spelling)
{
    return iso_vocabulary_find(&tokenizer->vocabulary, spelling, strlen(spelling));
}

const char *iso_token_spelling(const iso_tokenizer *tokenizer, int32_t id)
{
    return iso_vocabulary_has(&tokenizer->vocabulary, id)
               ? iso_vocabulary_spelling(&tokenizer->vocabulary, id)
               : NULL;
}

bool iso_token_is_special(const iso_tokenizer *tokenizer, int32_t id)
{
    return iso_vocabulary_has(&tokenizer->vocabulary, id) && tokenizer->vocabulary.tokens.items[id].special;
}
