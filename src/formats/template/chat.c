/* Finds a model's chat template and the variables that it sees, and saves them. */
#include "isobit/chat.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "base/output.h"
#include "formats/json.h"
#include "formats/side_files.h"
#include "formats/template/conversation.h"

#define SETTINGS_FILE "chat_settings.json"

/* Llama 3's templates print this date when they are given none. */
#define DEFAULT_DATE "2024-07-26"

/* A model may have a second template for conversations with tools. */
enum { DEFAULT, TOOL_USE, VARIANTS };
static const char *const variant_names[] = {"default", "tool_use"};
static const char *const variant_files[] = {"chat_template.jinja", ISO_TOOL_TEMPLATE};

typedef struct {
    iso_text source;
    iso_template *parsed;
    /* A template that does not parse matters only to those who render it. */
    iso_status status;
    char *failure;
} variant;

struct iso_chat {
    variant variants[VARIANTS];
    json_t *special_tokens, *arguments;
    struct tm date;
};

static iso_status take_source(variant *v, const char *name, const char *source, size_t length)
{
    v->status = iso_template_parse(name, source, length, &v->parsed);
    if (length > ISO_MAX_TEMPLATE_BYTES)
        return v->status;
    ISO_TRY(iso_reserve(&v->source, length + 1));
    ISO_TRY(iso_extend(&v->source, source, length));
    return v->status && !(v->failure = strdup(iso_error_message())) ? iso_no_memory() : ISO_OK;
}

static iso_status read_file(variant *v, const char *path)
{
    iso_mapping file;
    ISO_TRY(iso_map_file(path, &file));
    const size_t skipped = iso_byte_order_mark(file.data, file.size);
    const iso_status status = take_source(v, path, file.data + skipped, file.size - skipped);
    iso_unmap_file(&file);
    return status;
}

/* "chat_template" is one template, or a list of named ones. */
static const json_t *configured_source(const json_t *config, int which)
{
    const json_t *entry = json_object_get(config, "chat_template");
    for (size_t i = 0; i < json_array_size(entry); i++)
        if (!strcmp(iso_json_string(json_array_get(entry, i), "name", ""), variant_names[which]))
            return json_object_get(json_array_get(entry, i), "template");
    return which == DEFAULT ? entry : NULL;
}

/* As in transformers, template files win over tokenizer_config.json. */
static iso_status read_own_templates(iso_chat *chat, const char *folder, const json_t *config)
{
    const bool has_files = iso_folder_has(folder, variant_files[DEFAULT]);
    for (int which = 0; which < VARIANTS; which++) {
        char path[PATH_MAX];
        const json_t *source = configured_source(config, which);
        ISO_TRY(iso_path_join(path, folder,
                              has_files ? variant_files[which] : "tokenizer_config.json: chat_template"));
        if (has_files && iso_is_file(path))
            ISO_TRY(read_file(&chat->variants[which], path));
        else if (!has_files && json_string_length(source))
            ISO_TRY(take_source(&chat->variants[which], path, json_string_value(source),
                                json_string_length(source)));
    }
    return ISO_OK;
}

static iso_status read_given_template(variant *v, const char *path)
{
    ISO_TRY(read_file(v, path));
    if (v->status)
        return iso_fail(v->status, "%s", v->failure);
    if (!memmem(v->source.items, v->source.count, "{{", 2))
        return iso_fail(ISO_INVALID, "%s prints no {{ value }}, so it is not a chat template", path);
    json_t *json = iso_json_read(v->source.items, v->source.count, 0, NULL);
    const bool is_json = json;
    json_decref(json);
    return is_json ? iso_fail(ISO_INVALID,
                              "%s is JSON; --chat-template takes a file with just the Jinja text", path)
                   : ISO_OK;
}

/* A token is a string, or an object that holds one. */
static iso_status add_special_tokens(iso_chat *chat, const json_t *config)
{
    static const char *const names[] = {"bos_token", "eos_token", "unk_token", "sep_token",
                                        "pad_token", "cls_token", "mask_token"};
    for (size_t i = 0; i < ISO_COUNT(names); i++) {
        json_t *token = json_object_get(config, names[i]);
        token = json_is_object(token) ? json_object_get(token, "content") : token;
        if (json_is_string(token) && json_object_set(chat->special_tokens, names[i], token))
            return iso_no_memory();
    }
    return ISO_OK;
}

static iso_status add_arguments(iso_chat *chat, json_t *arguments, const char *where)
{
    if (arguments && !json_is_object(arguments))
        return iso_fail(
            ISO_INVALID,
            "%s: the template's arguments must be a JSON object, such as {\"enable_thinking\": false}",
            where);
    if (json_object_get(arguments, "messages") || json_object_get(arguments, "add_generation_prompt"))
        return iso_fail(ISO_INVALID, "%s: \"messages\" and \"add_generation_prompt\" cannot be set", where);
    return arguments && json_object_update(chat->arguments, arguments) ? iso_no_memory() : ISO_OK;
}

static void format_date(const struct tm *date, char text[32])
{
    strftime(text, 32, "%Y-%m-%d", date);
}

/* timegm fills in the weekday, and moves a day that does not exist, which then reads back differently. */
static iso_status set_date(iso_chat *chat, const char *text)
{
    char again[32] = "";
    chat->date = (struct tm){0};
    if (strptime(text, "%Y-%m-%d", &chat->date)) {
        timegm(&chat->date);
        format_date(&chat->date, again);
    }
    if (strlen(again) != strlen(DEFAULT_DATE) || strcmp(again, text) != 0)
        return iso_fail(ISO_INVALID, "\"%.40s\" is not a date; write it like " DEFAULT_DATE, text);
    return ISO_OK;
}

enum { TOKEN_MAP, CONFIG, SAVED, GIVEN, SOURCES };

static iso_status load(iso_chat *chat, const char *folder, const iso_chat_options *options,
                       json_t *sources[SOURCES])
{
    if (folder) {
        ISO_TRY(iso_json_load_optional(folder, "special_tokens_map.json", &sources[TOKEN_MAP]));
        ISO_TRY(iso_json_load_optional(folder, "tokenizer_config.json", &sources[CONFIG]));
        ISO_TRY(iso_json_load_optional(folder, SETTINGS_FILE, &sources[SAVED]));
    }
    if (options->arguments)
        ISO_TRY(iso_json_parse(options->arguments, strlen(options->arguments), "--chat-template-kwargs", 1,
                               &sources[GIVEN]));
    ISO_TRY(add_special_tokens(chat, sources[TOKEN_MAP]));
    ISO_TRY(add_special_tokens(chat, sources[CONFIG]));
    ISO_TRY(add_arguments(chat, iso_json_get(sources[SAVED], "chat_template_kwargs"), SETTINGS_FILE));
    ISO_TRY(add_arguments(chat, sources[GIVEN], "--chat-template-kwargs"));
    ISO_TRY(set_date(chat,
                     options->date ? options->date : iso_json_string(sources[SAVED], "date", DEFAULT_DATE)));
    if (options->template_file)
        return read_given_template(&chat->variants[DEFAULT], options->template_file);
    return folder ? read_own_templates(chat, folder, sources[CONFIG]) : ISO_OK;
}

iso_status iso_chat_open(const char *folder, const iso_chat_options *options, iso_chat **chat)
{
    iso_chat *opened = calloc(1, sizeof *opened);
    json_t *sources[SOURCES] = {0};
    iso_status status =
        opened && (opened->special_tokens = json_object()) && (opened->arguments = json_object())
            ? load(opened, folder, options ? options : &(iso_chat_options){0}, sources)
            : iso_no_memory();
    for (int i = 0; i < SOURCES; i++)
        json_decref(sources[i]);
    if (status)
        iso_chat_close(opened);
    *chat = status ? NULL : opened;
    return status;
}

void iso_chat_close(iso_chat *chat)
{
    if (!chat)
        return;
    for (variant *v = chat->variants; v < chat->variants + VARIANTS; v++) {
        free(v->source.items);
        free(v->failure);
        iso_template_free(v->parsed);
    }
    json_decref(chat->special_tokens);
    json_decref(chat->arguments);
    free(chat);
}

bool iso_chat_has_template(const iso_chat *chat)
{
    return chat->variants[DEFAULT].source.items;
}

json_t *iso_chat_settings(const iso_chat *chat)
{
    char date[32];
    format_date(&chat->date, date);
    return json_pack("{sO ss}", "chat_template_kwargs", chat->arguments, "date", date);
}

static iso_status save_template(const iso_text *source, const char *folder, const char *name)
{
    char path[PATH_MAX];
    if (!source->items)
        return iso_remove_inside(folder, name);
    ISO_TRY(iso_path_join(path, folder, name));
    ISO_TRY(iso_make_parents(path));
    return iso_write_file(path, source->items, source->count);
}

iso_status iso_chat_save(const iso_chat *chat, const char *folder)
{
    if (!iso_chat_has_template(chat))
        return ISO_OK;
    char path[PATH_MAX];
    for (int which = 0; which < VARIANTS; which++)
        ISO_TRY(save_template(&chat->variants[which].source, folder, variant_files[which]));
    ISO_TRY(iso_path_join(path, folder, SETTINGS_FILE));
    json_t *settings = iso_chat_settings(chat);
    const iso_status status = settings ? iso_json_save(path, settings) : iso_no_memory();
    json_decref(settings);
    return status;
}

iso_status iso_chat_render(const iso_chat *chat, const iso_conversation *conversation,
                           bool add_generation_prompt, iso_rendering *rendering)
{
    *rendering = (iso_rendering){0};
    if (conversation->tools && !json_is_array(conversation->tools))
        return iso_fail(ISO_INVALID, "\"tools\" must be a JSON array");
    if (conversation->arguments && !json_is_object(conversation->arguments))
        return iso_fail(ISO_INVALID, "\"chat_template_kwargs\" must be a JSON object");
    /* Llama's templates would announce tools for an empty list of them. */
    json_t *tools = json_array_size(conversation->tools) ? conversation->tools : NULL;
    const variant *v = &chat->variants[tools && chat->variants[TOOL_USE].source.items ? TOOL_USE : DEFAULT];
    if (v->status)
        return iso_fail(v->status, "%s; pass another template with --chat-template FILE", v->failure);
    if (!v->parsed)
        return iso_fail(
            ISO_INVALID,
            "the model has no chat template; use its instruct version, or pass --chat-template FILE");
    const iso_template_input input = {
        chat->special_tokens,  chat->arguments, conversation->arguments, tools, conversation->messages,
        add_generation_prompt, chat->date};
    return iso_template_render(v->parsed, &input, rendering);
}
