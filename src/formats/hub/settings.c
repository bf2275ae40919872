#include "formats/hub/internal.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "base/array.h"
#include "base/error.h"

/* An empty variable counts as unset. */
static const char *variable(const char *name, const char *fallback)
{
    const char *value = getenv(name);
    return value && *value ? value : fallback;
}

static bool is_on(const char *name)
{
    static const char *const spellings[] = {"1", "on", "yes", "true"};
    for (size_t i = 0; i < ISO_COUNT(spellings); i++)
        if (strcasecmp(variable(name, ""), spellings[i]) == 0)
            return true;
    return false;
}

static iso_status expand(char path[PATH_MAX], const char *start, const char *rest)
{
    if (start[0] != '~' || (start[1] && start[1] != '/'))
        return iso_path_format(path, "%s%s", start, rest);
    const char *home = variable("HOME", NULL);
    if (!home)
        return iso_fail(ISO_INVALID, "HOME is not set; set HF_HOME to a folder for downloaded models");
    return iso_path_format(path, "%s%s%s", home, start + 1, rest);
}

/* `chosen` if it is set, or else `name` in the Hugging Face folder. */
static iso_status locate(char path[PATH_MAX], const char *chosen, const char *name)
{
    char home[PATH_MAX];
    if (chosen)
        return expand(path, chosen, "");
    const char *own = variable("HF_HOME", NULL);
    ISO_TRY(own ? expand(home, own, "")
                : expand(home, variable("XDG_CACHE_HOME", "~/.cache"), "/huggingface"));
    return iso_path_join(path, home, name);
}

iso_status iso_hub_cache_folder(char folder[PATH_MAX])
{
    return locate(folder, variable("HF_HUB_CACHE", variable("HUGGINGFACE_HUB_CACHE", NULL)), "hub");
}

iso_status iso_hub_endpoint(char url[PATH_MAX])
{
    ISO_TRY(iso_path_format(url, "%s", variable("HF_ENDPOINT", "https://huggingface.co")));
    if (strncasecmp(url, "https://", strlen("https://")) != 0 &&
        strncasecmp(url, "http://", strlen("http://")) != 0)
        return iso_fail(ISO_INVALID, "HF_ENDPOINT must start with https:// or http://");
    for (size_t length = strlen(url); url[length - 1] == '/'; length--)
        url[length - 1] = '\0';
    return ISO_OK;
}

bool iso_hub_offline(void)
{
    return is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE");
}

long iso_hub_timeout(bool for_content)
{
    const long seconds =
        strtol(variable(for_content ? "HF_HUB_DOWNLOAD_TIMEOUT" : "HF_HUB_ETAG_TIMEOUT", "10"), NULL, 10);
    return ISO_MIN(ISO_MAX(seconds, 1), 3600);
}

static iso_status copy_word(const char *text, size_t length, const char *where, char word[PATH_MAX])
{
    while (length && isspace((unsigned char)text[length - 1]))
        length--;
    for (; length && isspace((unsigned char)*text); length--)
        text++;
    bool plain = length < PATH_MAX;
    for (size_t i = 0; plain && i < length; i++)
        plain = text[i] > ' ' && text[i] <= '~';
    if (!plain)
        return iso_fail(ISO_INVALID, "%s: must hold one word of ASCII and nothing else", where);
    return iso_path_format(word, "%.*s", (int)length, text);
}

iso_status iso_hub_read_word(const char *path, char word[PATH_MAX])
{
    iso_mapping file;
    *word = '\0';
    if (!iso_is_file(path))
        return ISO_OK;
    ISO_TRY(iso_map_file(path, &file));
    const iso_status status = copy_word(file.data, file.size, path, word);
    iso_unmap_file(&file);
    return status;
}

iso_status iso_hub_token(char token[PATH_MAX])
{
    char path[PATH_MAX];
    *token = '\0';
    if (is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
        return ISO_OK;
    const char *given = variable("HF_TOKEN", variable("HUGGING_FACE_HUB_TOKEN", NULL));
    if (given)
        return copy_word(given, strlen(given), "HF_TOKEN", token);
    /* With no home folder there is no token file, and a cache may still be named. */
    return locate(path, variable("HF_TOKEN_PATH", NULL), "token") ? ISO_OK : iso_hub_read_word(path, token);
}
