/* A two-layer Llama written from layers, which learns to predict the bytes of a file.
 * Usage: tiny_llama FILE [STEPS] */
#include <stdio.h>
#include <stdlib.h>

#include <isobit/layers.h>
#include <isobit/optimizer.h>

enum {
    BYTES = 256,
    TOKENS = 64,
    WIDTH = 64,
    HEADS = 4,
    KV_HEADS = 2,
    HEAD = 16,
    FFN = 192,
    LAYERS = 2,
    BATCH = 8
};

static iso_var *weight(iso_net *net, int layer, const char *role, iso_dims dims)
{
    char name[64];
    snprintf(name, sizeof name, "layers.%d.%s.weight", layer, role);
    return iso_net_parameter(net, name, dims, dims.rank == 1 ? ISO_FILL : ISO_NORMAL,
                             dims.rank == 1 ? 1 : 0.05f);
}

static iso_var *project(iso_net *net, int layer, const char *role, iso_var *x, int inputs, int outputs)
{
    return iso_nn_linear(net, x, weight(net, layer, role, ISO_DIMS(outputs, inputs)), NULL);
}

static iso_var *heads(iso_net *net, int layer, const char *role, iso_var *x, int count)
{
    iso_var *y = project(net, layer, role, x, WIDTH, count * HEAD);
    return iso_nn_reshape(net, y, ISO_DIMS(ISO_BATCH, TOKENS, count, HEAD));
}

static iso_var *block(iso_net *net, int layer, iso_var *x)
{
    iso_var *h = iso_nn_rms_norm(net, x, weight(net, layer, "attention_norm", ISO_DIMS(WIDTH)), 1e-5f);
    iso_var *queries = iso_nn_rope(net, heads(net, layer, "q_proj", h, HEADS), 10000);
    iso_var *keys = iso_nn_rope(net, heads(net, layer, "k_proj", h, KV_HEADS), 10000);
    h = iso_nn_causal_attention(net, queries, keys, heads(net, layer, "v_proj", h, KV_HEADS));
    h = iso_nn_reshape(net, h, ISO_DIMS(ISO_BATCH, TOKENS, HEADS * HEAD));
    x = iso_nn_add(net, x, project(net, layer, "o_proj", h, HEADS * HEAD, WIDTH));

    h = iso_nn_rms_norm(net, x, weight(net, layer, "ffn_norm", ISO_DIMS(WIDTH)), 1e-5f);
    iso_var *gate = iso_nn_silu(net, project(net, layer, "gate_proj", h, WIDTH, FFN));
    h = iso_nn_multiply(net, gate, project(net, layer, "up_proj", h, WIDTH, FFN));
    return iso_nn_add(net, x, project(net, layer, "down_proj", h, FFN, WIDTH));
}

static iso_var *llama(iso_net *net, iso_var *ids)
{
    iso_var *table = iso_net_parameter(net, "embedding.weight", ISO_DIMS(BYTES, WIDTH), ISO_NORMAL, 0.05f);
    iso_var *x = iso_nn_embedding(net, ids, table);
    for (int layer = 0; layer < LAYERS; layer++)
        x = block(net, layer, x);
    x = iso_nn_rms_norm(net, x, iso_net_parameter(net, "norm.weight", ISO_DIMS(WIDTH), ISO_FILL, 1), 1e-5f);
    return iso_nn_linear(net, x, table, NULL);
}

static void check(iso_status status)
{
    if (status) {
        fprintf(stderr, "tiny_llama: %s\n", iso_error_message());
        exit(1);
    }
}

int main(int argc, char **argv)
{
    static unsigned char text[1 << 20];
    FILE *file = argc > 1 ? fopen(argv[1], "rb") : NULL;
    const size_t length = file ? fread(text, 1, sizeof text, file) : 0;
    if (file)
        fclose(file);
    if (length <= TOKENS) {
        fprintf(stderr, "usage: tiny_llama FILE [STEPS], with over %d bytes; the first MiB is used\n",
                TOKENS);
        return 1;
    }
    const long steps = argc > 2 ? strtol(argv[2], NULL, 10) : 200;

    iso_runtime *runtime;
    iso_net *net;
    check(iso_runtime_open(&(iso_runtime_options){0}, &runtime));
    check(iso_net_open(runtime, ISO_MATH_X16, 0, &net));
    iso_var *ids = iso_net_input(net, "ids", ISO_INTEGERS, ISO_DIMS(ISO_BATCH, TOKENS));
    iso_var *next = iso_net_input(net, "next", ISO_INTEGERS, ISO_DIMS(ISO_BATCH, TOKENS));
    iso_var *losses = iso_nn_cross_entropy(net, llama(net, ids), next);

    iso_optimizer_options options = iso_optimizer_defaults(ISO_ADAMW);
    options.weight_decay = 0.1, options.max_grad_norm = 1;
    iso_optimizer *optimizer;
    check(iso_optimizer_open(net, &options, &optimizer));
    for (long step = 1; step <= steps; step++) {
        int32_t inputs[BATCH * TOKENS], targets[BATCH * TOKENS];
        for (size_t i = 0; i < (size_t)BATCH * TOKENS; i++) {
            const size_t at = (step * BATCH + i / TOKENS) * 7919 % (length - TOKENS) + i % TOKENS;
            inputs[i] = text[at], targets[i] = text[at + 1];
        }
        double loss;
        const iso_feed feeds[] = {{ids, inputs}, {next, targets}};
        check(iso_net_backward(net, losses, &(iso_net_batch){BATCH, feeds, 2}, &loss));
        check(iso_optimizer_step(optimizer, 5e-3 * iso_schedule_factor(ISO_SCHEDULE_COSINE, step, 10, steps),
                                 NULL));
        if (step == 1 || step % 50 == 0)
            printf("step %ld: loss %.9f\n", step, loss);
    }
    iso_optimizer_close(optimizer);
    iso_net_close(net);
    iso_runtime_close(runtime);
    return 0;
}
