#include "settings.h"

#include <stdio.h>
#include <string.h>

#include "output.h"

static const iso_setting_info *setting_at(size_t index)
{
    return index < CLI_MOST_SETTINGS ? iso_setting_at(index) : NULL;
}

cli_option *cli_settings_table(cli_settings *flags, unsigned roles)
{
    cli_option *const first = flags->rows + flags->row_count, *row = first;
    const iso_setting_info *info;
    for (size_t i = 0; (info = setting_at(i)); i++) {
        if (!(roles >> info->role & 1))
            continue;
        char *help = flags->helps[i];
        if (info->fallback)
            snprintf(help, sizeof flags->helps[i], "%s (default %s)", info->help, info->fallback);
        cli_option option = {info->name, CLI_FLAG, &flags->flags[i], info->value, *help ? help : info->help};
        if (info->value) {
            option.kind = CLI_STRING;
            option.target = &flags->texts[i];
        }
        *row++ = option;
        for (const char *const *alias = info->aliases; *alias; alias++)
            *row++ = (cli_option){*alias, option.kind, option.target};
    }
    flags->row_count += (int)(row - first) + 1;
    return first;
}

static const char *given(const cli_settings *flags, size_t index)
{
    return flags->flags[index] ? "true" : flags->texts[index];
}

const char *cli_setting(const cli_settings *flags, const char *name)
{
    for (size_t i = 0; setting_at(i); i++)
        if (strcmp(setting_at(i)->name, name) == 0)
            return given(flags, i);
    return NULL;
}

int cli_open_settings(const cli_settings *flags, iso_settings **settings)
{
    CLI_TRY(cli_check(iso_settings_open(settings)));
    for (size_t i = 0; setting_at(i); i++)
        if (given(flags, i) && iso_settings_set(*settings, setting_at(i)->name, given(flags, i)))
            return cli_usage_error("--%s", iso_error_message());
    return 0;
}
