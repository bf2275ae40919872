/* isobit-attention-timer: times the plan of an attention layer without the copies between host and device,
 * which the public interface cannot leave out. For bench/attention.py. The argument is "cpu" or "cuda".
 * Each line of input is a request, which gets a line of JSON with median seconds:
 *
 *   {"shape": [batch, tokens, heads, KV heads, head size], "causal", "layered", "backward", "packs_apart",
 *    "threads", "seconds"}
 *   {"runtime", "single", "separate", "ops": [[name, seconds], ...]}, or {"error"}
 */
#include <jansson.h>
#include <stdio.h>
#include <stdlib.h>

#include "arith/control.h"
#include "base/error.h"
#include "net/pass.h"

enum { MOST_TURNS = 101, MOST_CALLS = 64 };

typedef struct {
    int batch, tokens, heads, kv_heads, size;
    int causal, layered, backward, threads;
    int packs_apart; /* in an op of their own, so that attention starts from packed heads */
    double seconds;  /* for each dispatch */
} request;

typedef struct {
    iso_backend *backend;
    iso_call calls[MOST_CALLS];
    char names[MOST_CALLS][96];
    int count;
} call_list;

/* Leaves the layer's pass first in the net's cache, with its inputs on the device. `values` has `count` for
 * each operand and for the result, and a CPU goes on reading them in place. */
static iso_status run_once(iso_net *net, const request *r, float *values, size_t count)
{
    iso_var *in[3];
    iso_feed feeds[3];
    for (size_t i = 0; i < 3 * count; i++) {
        const uint32_t bits = iso_hash((uint32_t)i);
        values[i] = (float)((int)(bits & 0xffff) - (int)(bits >> 16)) / 26755; /* a deviation of 1 */
    }
    for (int n = 0; n < 3; n++) {
        const iso_dims dims = ISO_DIMS(ISO_BATCH, r->tokens, n ? r->kv_heads : r->heads, r->size);
        in[n] = iso_net_input(net, (const char *[]){"q", "k", "v"}[n], ISO_FLOATS, dims);
        ISO_TRY(iso_net_status(net));
        ISO_TRY(iso_net_freeze(net, in[n], false));
        feeds[n] = (iso_feed){in[n], values + n * count};
    }
    const iso_var *y = r->layered  ? iso_nn_layered_attention(net, in[0], in[1], in[2], r->causal)
                       : r->causal ? iso_nn_causal_attention(net, in[0], in[1], in[2])
                                   : iso_nn_attention(net, in[0], in[1], in[2]);
    const iso_net_batch batch = {r->batch, feeds, 3};
    return r->backward ? iso_net_backward(net, y, &batch, NULL)
                       : iso_net_run(net, y, &batch, values + 3 * count);
}

/* The loss's gradient is all ones, which would flatter the kernels. So the data-flow form takes its queries
 * as dO, and leaves out the expression that makes the ones. */
static void list_calls(const iso_plan *plan, bool layered, call_list *list)
{
    for (size_t i = 0; i < plan->steps.count && list->count < MOST_CALLS; i++) {
        iso_call call = plan->calls[i];
        if (!layered && call.kind == ISO_OP_EXPRESSION)
            continue;
        if (call.kind == ISO_OP_ATTENTION_GRAD)
            call.in[4].data = plan->calls[0].in[0].data;
        iso_describe_step(&plan->steps.items[i], list->names[list->count], sizeof *list->names);
        list->calls[list->count++] = call;
    }
}

static int by_size(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

/* Runs the calls as programs of `each`, turn after turn, and gives the median time of every program. */
static iso_status time_programs(const call_list *list, int each, double limit, double *medians)
{
    ISO_DEFAULT_FLOATS;
    iso_backend *backend = list->backend;
    iso_program *programs[MOST_CALLS] = {0};
    double seconds[MOST_CALLS][MOST_TURNS], spent = 0;
    const int count = each ? list->count / each : 0;
    iso_status status = ISO_OK;
    int turns = 0;
    for (int n = 0; n < count && !status; n++)
        status = backend->compile(backend, list->calls + n * each, each, &programs[n]);
    for (; !status && turns < MOST_TURNS && (!turns || spent < limit); turns++)
        for (int n = 0; n < count && !status; n++) {
            status = backend->run(backend, programs[n], &seconds[n][turns]);
            spent += status ? 0 : seconds[n][turns];
        }
    for (int n = 0; n < count && programs[n]; n++) {
        backend->destroy(backend, programs[n]);
        qsort(seconds[n], status ? 0 : turns, sizeof(double), by_size);
        medians[n] = status ? 0 : seconds[n][(turns - 1) / 2];
    }
    return status;
}

static iso_status time_layer(iso_net *net, const request *r, json_t **answer)
{
    call_list list = {net->runtime->backend};
    list_calls(&net->passes[0]->plan, r->layered, &list);
    double single = 0, separate = 0, each[MOST_CALLS] = {0};
    ISO_TRY(time_programs(&list, list.count, r->seconds, &single));
    ISO_TRY(time_programs(&list, 1, r->seconds, each));
    json_t *ops = json_array();
    for (int n = 0; n < list.count; n++) {
        json_array_append_new(ops, json_pack("[sf]", list.names[n], each[n]));
        separate += each[n];
    }
    *answer = json_pack("{ss sf sf so}", "runtime", iso_runtime_describe(net->runtime), "single", single,
                        "separate", separate, "ops", ops);
    return ISO_OK;
}

static bool (*device_fuses)(const iso_backend *backend, const iso_call *call);

static bool fuses_but_packs_apart(const iso_backend *backend, const iso_call *call)
{
    return call->kind != ISO_OP_PACK_ATTENTION && device_fuses(backend, call);
}

/* The first request opens the runtime. */
static iso_status serve(iso_device device, json_t *line, iso_runtime **runtime, json_t **answer)
{
    request r;
    if (json_unpack(line, "{s[iiiii!] sb sb sb sb si sF!}", "shape", &r.batch, &r.tokens, &r.heads,
                    &r.kv_heads, &r.size, "causal", &r.causal, "layered", &r.layered, "backward", &r.backward,
                    "packs_apart", &r.packs_apart, "threads", &r.threads, "seconds", &r.seconds))
        return iso_fail(ISO_INVALID, "not a request; tools/attention_timer.c describes them");
    if (!*runtime) {
        ISO_TRY(iso_runtime_open(&(iso_runtime_options){device, .threads = r.threads}, runtime));
        device_fuses = (*runtime)->backend->fuses;
    }
    (*runtime)->backend->fuses = r.packs_apart ? fuses_but_packs_apart : device_fuses;
    iso_net *net;
    ISO_TRY(iso_net_open(*runtime, ISO_MATH_X16, 0, &net));
    const size_t count = (size_t)r.batch * r.tokens * r.heads * r.size;
    float *values = malloc(4 * count * sizeof *values);
    iso_status status = values ? run_once(net, &r, values, count) : iso_no_memory();
    if (!status)
        status = time_layer(net, &r, answer);
    iso_net_close(net);
    free(values);
    return status;
}

int main(int argc, char **argv)
{
    const iso_device device = argc > 1 && !strcmp(argv[1], "cuda") ? ISO_DEVICE_CUDA : ISO_DEVICE_CPU;
    iso_runtime *runtime = NULL;
    char *line = NULL;
    size_t capacity = 0;
    int failed = 0;
    while (!failed && getline(&line, &capacity, stdin) > 0) {
        json_t *asked = json_loads(line, 0, NULL), *answer = NULL;
        if (serve(device, asked, &runtime, &answer))
            answer = json_pack("{ss}", "error", iso_error_message());
        failed = json_dumpf(answer, stdout, JSON_COMPACT) || puts("") < 0 || fflush(stdout);
        json_decref(asked);
        json_decref(answer);
    }
    free(line);
    iso_runtime_close(runtime);
    return failed;
}
