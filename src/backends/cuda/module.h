/* The one symbol that libisobit-cuda.so exports. The library loads the module at run time. */
#ifndef ISO_BACKENDS_CUDA_MODULE_H
#define ISO_BACKENDS_CUDA_MODULE_H

#include "graph/backend.h"

#ifdef __cplusplus
extern "C" {
#endif

/* An index that stands for GPU number `turn`, modulo their number. It is its own inverse. */
#define ISO_CUDA_IN_TURN(turn) (-1 - (turn))

/* Opens GPU number `index`. Every failure of this call, or of the back end later, first hands its message
 * to `set_error`, which takes a printf format. */
typedef iso_status iso_cuda_open_function(int index, int arithmetic_version,
                                          void (*set_error)(const char *, ...), iso_backend **backend);

__attribute__((visibility("default"))) iso_cuda_open_function iso_cuda_open;

#ifdef __cplusplus
}
#endif

#endif
