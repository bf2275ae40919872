/* Checks a data set's options, and prepares what its rows share. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "formats/data/row.h"
#include "formats/json.h"

static int read_size(const json_t *config, const char *key, int otherwise)
{
    const json_int_t size = json_integer_value(json_object_get(config, key));
    return size > 0 && size <= INT32_MAX ? (int)size : otherwise;
}

iso_status iso_data_fit_model(iso_data_options *options)
{
    json_t *config;
    ISO_TRY(iso_json_load_optional(options->model_folder, "config.json", &config));
    const int positions = read_size(config, "max_position_embeddings", ISO_DEFAULT_SEQ_LEN);
    options->vocab_size = read_size(config, "vocab_size", 0);
    if (!options->seq_len)
        options->seq_len = ISO_MIN(positions, ISO_DEFAULT_SEQ_LEN);
    json_decref(config);
    return ISO_OK;
}

static iso_status read_choices(iso_row_context *context, const char *loss_on, const char *style)
{
    if (!loss_on || !strcmp(loss_on, "answers"))
        context->loss_on = ISO_LOSS_ANSWERS;
    else if (!strcmp(loss_on, "last-answer"))
        context->loss_on = ISO_LOSS_LAST_ANSWER;
    else if (!strcmp(loss_on, "all"))
        context->loss_on = ISO_LOSS_ALL;
    else
        return iso_fail(ISO_INVALID, "--loss-on is \"%s\"; use answers, last-answer or all", loss_on);
    if (style && strcmp(style, "plain") != 0 && strcmp(style, "chat") != 0)
        return iso_fail(ISO_INVALID, "--prompt-style is \"%s\"; use plain or chat", style);
    if (style)
        context->style = strcmp(style, "chat") ? ISO_STYLE_PLAIN : ISO_STYLE_CHAT;
    return ISO_OK;
}

static iso_status check_objective(const iso_data_options *options)
{
    if (!options->objective || !strcmp(options->objective, "sft"))
        return ISO_OK;
    if (strcmp(options->objective, "dpo") != 0)
        return iso_fail(ISO_INVALID, "--objective is \"%s\"; use sft or dpo", options->objective);
    if (options->text_column || options->completion_column || options->whole_rows)
        return iso_fail(ISO_INVALID,
                        "--objective dpo reads the columns \"chosen\" and \"rejected\", for training alone");
    return ISO_OK;
}

static iso_status list_specials(iso_row_context *context)
{
    for (int32_t id = 0; id < iso_tokenizer_size(context->tokenizer); id++) {
        if (iso_token_is_special(context->tokenizer, id)) {
            const char *spelling = iso_token_spelling(context->tokenizer, id);
            ISO_TRY(iso_push(&context->specials, spelling));
            context->starts_special[(unsigned char)*spelling] = true;
        }
    }
    return ISO_OK;
}

iso_status iso_row_context_open(iso_row_context *context, const iso_data_options *options,
                                const iso_tokenizer *tokenizer)
{
    *context = (iso_row_context){.options = options, .tokenizer = tokenizer};
    context->encode_flags = options->parse_special ? ISO_PARSE_SPECIAL : 0;
    if (!options->path)
        return iso_fail(ISO_INVALID, "no data was given; pass --data FILE");
    if (options->seq_len < 2)
        return iso_fail(ISO_INVALID, "--seq-len is %d, but an example needs 2 tokens or more",
                        options->seq_len);
    if (options->text_column && (options->prompt_column || options->completion_column))
        return iso_fail(ISO_INVALID, "pass either --text-column, or --prompt-column and --completion-column");
    ISO_TRY(check_objective(options));
    ISO_TRY(read_choices(context, options->loss_on, options->prompt_style));
    if (tokenizer && !options->parse_special)
        ISO_TRY(list_specials(context));
    return iso_chat_open(options->model_folder, &options->chat, &context->chat);
}

void iso_row_context_close(iso_row_context *context)
{
    iso_chat_close(context->chat);
    free(context->specials.items);
}

bool iso_spells_special(const iso_row_context *context, const char *text, size_t length)
{
    for (size_t at = 0; at < length; at++) {
        if (!context->starts_special[(unsigned char)text[at]])
            continue;
        for (size_t i = 0; i < context->specials.count; i++) {
            const char *spelling = context->specials.items[i];
            size_t same = 0;
            while (spelling[same] && at + same < length && spelling[same] == text[at + same])
                same++;
            if (!spelling[same])
                return true;
        }
    }
    return false;
}
