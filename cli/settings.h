/* Flags for the settings of a run, made from the library's table of them. */
#ifndef CLI_SETTINGS_H
#define CLI_SETTINGS_H

#include "isobit/train.h"
#include "options.h"

enum { CLI_MOST_SETTINGS = 96 };

/* Starts zeroed. */
typedef struct {
    const char *texts[CLI_MOST_SETTINGS];
    bool flags[CLI_MOST_SETTINGS];
    char helps[CLI_MOST_SETTINGS][160];
    cli_option rows[5 * CLI_MOST_SETTINGS];
    int row_count;
} cli_settings;

#define CLI_ROLE(role) (1U << ISO_ROLE_##role)

/* A table, for a CLI_GROUP, of the settings whose roles are among the CLI_ROLE bits. Ask for a role once. */
cli_option *cli_settings_table(cli_settings *flags, unsigned roles);

/* The text given for a setting, "true" for a flag, or NULL. */
const char *cli_setting(const cli_settings *flags, const char *name);

/* Hands over what was given. Close `settings` on failure too. */
int cli_open_settings(const cli_settings *flags, iso_settings **settings);

#endif
