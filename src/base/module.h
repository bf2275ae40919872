/* The optional parts of the library, which are loaded when they are needed. */
#ifndef ISO_BASE_MODULE_H
#define ISO_BASE_MODULE_H

/* Loads the file that the environment's `variable` names, or else `file` from beside this library. Returns
 * NULL, with the cause as the error message, if it cannot. A module stays loaded, since neither CUDA nor MPI
 * can be unloaded safely. */
void *iso_module_symbol(const char *file, const char *variable, const char *symbol);

#endif
