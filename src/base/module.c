#include "base/module.h"

#include <dlfcn.h>
#include <libgen.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/error.h"
#include "base/file.h"
#include "base/system.h"

/* Beside the program or library that holds this code. The loader's $ORIGIN will not do: under a sanitizer or
 * a profiler that wraps dlopen, it is that tool's folder. */
static void *open_beside(const char *file)
{
    char own[PATH_MAX], path[PATH_MAX + NAME_MAX];
    if (!iso_own_path(own))
        return dlopen(file, RTLD_NOW | RTLD_LOCAL);
    snprintf(path, sizeof path, "%s/%s", dirname(own), file);
    /* A program with the static library inside has it on its library path, as the installed command does. */
    return dlopen(iso_is_file(path) ? path : file, RTLD_NOW | RTLD_LOCAL);
}

void *iso_module_symbol(const char *file, const char *variable, const char *symbol)
{
    const char *named = getenv(variable);
    void *module = named ? dlopen(named, RTLD_NOW | RTLD_LOCAL) : open_beside(file);
    void *found = module ? dlsym(module, symbol) : NULL;
    if (!found)
        iso_set_error("%s", dlerror());
    return found;
}
