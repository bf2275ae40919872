/* Filters, tests, methods and global functions. */
#ifndef ISO_FORMATS_TEMPLATE_BUILTINS_H
#define ISO_FORMATS_TEMPLATE_BUILTINS_H

#include "formats/template/value.h"

enum { JINJA_MAX_PARAMETERS = 4 };

typedef struct {
    jinja_list positional, named; /* `named` is a dict */
} jinja_arguments;

typedef struct {
    const char *name;
    int variant;
    jinja_value subject;                  /* what is filtered or tested, or whose method this is */
    jinja_value at[JINJA_MAX_PARAMETERS]; /* the declared parameters; those left out are undefined */
    const jinja_arguments *arguments;
} jinja_call;

/* Tables end with {0}. */
typedef struct jinja_builtin {
    const char *name;
    jinja_value (*run)(jinja *j, const jinja_call *call);
    int variant; /* tells apart the entries that share `run` */
    /* A first name of "*" leaves the arguments for `run` to read. */
    const char *parameters[JINJA_MAX_PARAMETERS];
} jinja_builtin;

extern const jinja_builtin iso_jinja_string_filters[], iso_jinja_string_methods[];
extern const jinja_builtin iso_jinja_collection_filters[], iso_jinja_dict_methods[];
extern const jinja_builtin iso_jinja_tests[], iso_jinja_functions[];

/* These give NULL for an unknown name. */
const jinja_builtin *iso_jinja_find_builtin(const jinja_builtin *table, jinja_text name);
const jinja_builtin *iso_jinja_find_method(jinja_value subject, jinja_text name);

jinja_value iso_jinja_call(jinja *j, const jinja_builtin *builtin, jinja_value subject,
                           const jinja_arguments *arguments);

/* These refuse an unknown name. */
jinja_value iso_jinja_filter(jinja *j, jinja_text name, jinja_value subject,
                             const jinja_arguments *arguments);
jinja_value iso_jinja_test(jinja *j, jinja_text name, jinja_value subject, const jinja_arguments *arguments);

#endif
