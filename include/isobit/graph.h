/* Networks of your own. A net holds parameters and the variables that layers.h computes from them. Building
 * computes nothing; a variable is planned when it is first run, and a net may grow after that.
 *
 * A building call that fails returns NULL, and its error sticks to the net: later ones return NULL too and
 * every run fails with the first message, so builders need no checks. */
#ifndef ISOBIT_GRAPH_H
#define ISOBIT_GRAPH_H

#include "isobit/model.h"

typedef struct iso_net iso_net;
typedef struct iso_var iso_var; /* lasts as long as its net */

enum {
    ISO_MAX_RANK = 6,
    ISO_BATCH = -1, /* as a first size: the number of examples, which each run gives */
};

/* Values are row-major. */
typedef struct {
    int rank;
    int sizes[ISO_MAX_RANK];
} iso_dims;

/* ISO_DIMS(ISO_BATCH, 1, 28, 28) */
#define ISO_DIMS(...) ((iso_dims){sizeof((int[]){__VA_ARGS__}) / sizeof(int), {__VA_ARGS__}})

/* The seed gives the initial parameters, dropout and the dither of gradients. */
ISO_API iso_status iso_net_open(iso_runtime *runtime, iso_math math, uint64_t seed, iso_net **net);
ISO_API void iso_net_close(iso_net *net);

/* The error that has stuck, whose text iso_error_message then gives. */
ISO_API iso_status iso_net_status(const iso_net *net);
/* Forgets it. The variables made before it are still good. */
ISO_API void iso_net_recover(iso_net *net);

/* ---- Variables that no layer computes. ---- */

typedef enum { ISO_FLOATS, ISO_INTEGERS } iso_element; /* float, and int32_t for ids and labels */

/* The first size is ISO_BATCH. */
ISO_API iso_var *iso_net_input(iso_net *net, const char *name, iso_element element, iso_dims dims);
ISO_API iso_var *iso_net_constant(iso_net *net, iso_dims dims, const float *values);

typedef enum {
    ISO_FILL,    /* every value is `scale` */
    ISO_UNIFORM, /* between -scale and scale */
    ISO_NORMAL,  /* with a standard deviation of `scale` */
} iso_init;

/* The values depend on the seed and the name alone. A name that exists gives that parameter again. */
ISO_API iso_var *iso_net_parameter(iso_net *net, const char *name, iso_dims dims, iso_init init, float scale);

/* NULL has no name and a rank of 0. */
ISO_API iso_dims iso_var_dims(const iso_var *x);
ISO_API const char *iso_var_name(const iso_var *x);

/* ---- Parameters. ---- */

/* In the order of their making, and NULL past the last. */
ISO_API iso_var *iso_net_parameter_at(const iso_net *net, int index);
ISO_API iso_var *iso_net_find(const iso_net *net, const char *name);
/* The values in all parameters, or in those that are not frozen. */
ISO_API int64_t iso_net_count(const iso_net *net, bool only_trained);

/* What is frozen gets no gradient. Parameters start out trained, and inputs frozen. */
ISO_API iso_status iso_net_freeze(iso_net *net, iso_var *x, bool frozen);

ISO_API iso_status iso_net_read(iso_net *net, const iso_var *parameter, float *values);
ISO_API iso_status iso_net_write(iso_net *net, iso_var *parameter, const float *values);

/* A safetensors file of every parameter, in f32. */
ISO_API iso_status iso_net_save(iso_net *net, const char *path);
/* Changes nothing unless the file holds exactly the net's names and shapes, in f32, f16 or bf16. */
ISO_API iso_status iso_net_load(iso_net *net, const char *path);

/* ---- Running. ---- */

typedef struct {
    const iso_var *input;
    const void *values;
} iso_feed;

/* Feeds that the result does not depend on are ignored. */
typedef struct {
    int examples;
    const iso_feed *feeds;
    int feed_count;
    bool training; /* turns dropout on */
} iso_net_batch;

/* Computes `x` into `values`. An example's result does not depend on the others in its batch. */
ISO_API iso_status iso_net_run(iso_net *net, const iso_var *x, const iso_net_batch *batch, float *values);

/* The loss is the mean of all values of `losses`, leaving out ignored labels. Gives this batch's loss, unless
 * `loss` is NULL, and adds the batch to the gradients: they are those of the mean over every batch since they
 * were last cleared. */
ISO_API iso_status iso_net_backward(iso_net *net, const iso_var *losses, const iso_net_batch *batch,
                                    double *loss);
ISO_API void iso_net_clear_gradients(iso_net *net);

/* Of a parameter; or of an input that is not frozen, for the last batch alone. Fails if it has none. */
ISO_API iso_status iso_net_gradient(iso_net *net, const iso_var *x, float *values);

#endif
