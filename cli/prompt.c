#include "prompt.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#include "output.h"

enum { LARGEST_PROMPT_FILE = 16 << 20 };

bool cli_is_chat(const cli_prompt *prompt)
{
    const iso_chat_options *template = &prompt->template;
    return prompt->chat || prompt->system || template->template_file || template->arguments || template->date;
}

int cli_check_prompt(const cli_prompt *prompt)
{
    if (!!prompt->text + !!prompt->file + !!prompt->ids != 1)
        return cli_usage_error("generate needs exactly one of --prompt, --prompt-file and --prompt-ids");
    if (cli_is_chat(prompt) && (prompt->ids || prompt->raw))
        return cli_usage_error("%s is used as it is, so it cannot go through a chat template",
                               prompt->ids ? "--prompt-ids" : "a --raw prompt");
    return 0;
}

static int parse_ids(const char *list, iso_ids *ids)
{
    static const char SEPARATORS[] = "[], \t\r\n";
    ids->capacity = strlen(list) / 2 + 1;
    if (!(ids->items = malloc(ids->capacity * sizeof *ids->items)))
        return cli_no_memory();
    for (const char *word = list; *(word += strspn(word, SEPARATORS));) {
        const int length = (int)strcspn(word, SEPARATORS);
        char digits[24];
        uint64_t id;
        if (snprintf(digits, sizeof digits, "%.*s", length, word) >= (int)sizeof digits ||
            !cli_parse_digits(digits, &id) || id > INT32_MAX)
            return cli_usage_error("--prompt-ids takes token ids such as 1,504,88, and \"%s\" is not one",
                                   digits);
        ids->items[ids->count++] = (int32_t)id;
        word += length;
    }
    return 0;
}

/* A byte-order mark and CRLF line ends are how an editor saved the prompt, and no part of it. */
static void drop_editor_marks(char *text)
{
    const char *from = strncmp(text, "\xEF\xBB\xBF", 3) == 0 ? text + 3 : text;
    for (; *from; from++)
        if (from[0] != '\r' || from[1] != '\n')
            *text++ = *from;
    *text = '\0';
}

/* `text` has room for LARGEST_PROMPT_FILE + 1 bytes. */
static int read_prompt_file(const char *path, char *text)
{
    FILE *file = strcmp(path, "-") == 0 ? stdin : fopen(path, "rb");
    if (!file)
        return cli_error("%s: %s", path, strerror(errno));
    const size_t length = fread(text, 1, LARGEST_PROMPT_FILE + 1, file);
    const int error = ferror(file) ? errno : 0;
    if (file != stdin)
        fclose(file);
    if (error)
        return cli_error("%s: %s", path, strerror(error));
    if (length > LARGEST_PROMPT_FILE)
        return cli_error("%s: a prompt can be at most %d MiB", path, LARGEST_PROMPT_FILE >> 20);
    if (memchr(text, 0, length))
        return cli_error("%s: holds zero bytes, as UTF-16 does; save it as UTF-8 text", path);
    text[length] = '\0';
    drop_editor_marks(text);
    return 0;
}

static iso_status encode_text(const cli_prompt *prompt, const cli_inference *inference, const char *text,
                              iso_ids *ids)
{
    if (!cli_is_chat(prompt))
        return iso_encode(inference->tokenizer, text, strlen(text),
                          prompt->raw ? ISO_PARSE_SPECIAL : ISO_ADD_SPECIAL, ids);
    const iso_message messages[] = {{"system", prompt->system}, {"user", text}};
    const int first = prompt->system ? 0 : 1;
    iso_chat *chat = NULL;
    iso_status status = iso_chat_open(inference->source.text_folder, &prompt->template, &chat);
    if (!status)
        status = iso_chat_prompt(chat, inference->tokenizer, messages + first, 2 - first, ids);
    iso_chat_close(chat);
    return status;
}

static int encode_file(const cli_prompt *prompt, const cli_inference *inference, iso_ids *ids)
{
    char *text = malloc(LARGEST_PROMPT_FILE + 1);
    int code = text ? read_prompt_file(prompt->file, text) : cli_no_memory();
    if (!code && encode_text(prompt, inference, text, ids))
        code = cli_error("%s: %s", prompt->file, iso_error_message());
    free(text);
    return code;
}

int cli_encode_prompt(const cli_prompt *prompt, const cli_inference *inference, iso_ids *ids)
{
    if (prompt->ids)
        CLI_TRY(parse_ids(prompt->ids, ids));
    else if (prompt->file)
        CLI_TRY(encode_file(prompt, inference, ids));
    else
        CLI_TRY(cli_check(encode_text(prompt, inference, prompt->text, ids)));
    if (!ids->count)
        return cli_error("the prompt is empty, and the model needs at least one token to go on from");
    for (size_t i = 0; i < ids->count; i++)
        if (ids->items[i] >= inference->info.vocabulary)
            return cli_error("the prompt holds id %d, but the model's vocabulary has %d tokens",
                             ids->items[i], inference->info.vocabulary);
    return 0;
}
