/* Trains a 784-128-10 classifier or a small CNN on MNIST-format files.
 * Usage: mnist classifier|cnn FOLDER [EPOCHS [WEIGHTS]], where FOLDER holds the four unzipped files. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include <isobit/layers.h>
#include <isobit/optimizer.h>

enum { SIDE = 28, PIXELS = SIDE * SIDE, CLASSES = 10, BATCH = 100 };

static iso_var *classifier(iso_net *net, iso_var *images)
{
    iso_var *hidden = iso_nn_relu(net, iso_nn_dense(net, "hidden", iso_nn_flatten(net, images), 128));
    return iso_nn_dense(net, "output", hidden, CLASSES);
}

static iso_var *cnn(iso_net *net, iso_var *images)
{
    const iso_window filter = {.kernel = {3, 3}, .padding = {1, 1}}, pool = {.kernel = {2, 2}};
    iso_var *x =
        iso_nn_max_pool2d(net, iso_nn_relu(net, iso_nn_conv(net, "conv1", images, 16, filter)), pool);
    x = iso_nn_max_pool2d(net, iso_nn_relu(net, iso_nn_conv(net, "conv2", x, 32, filter)), pool);
    return iso_nn_dense(net, "output", iso_nn_flatten(net, x), CLASSES);
}

static void require(bool holds, const char *where, const char *problem)
{
    if (!holds) {
        fprintf(stderr, "%s: %s\n", where, problem);
        exit(1);
    }
}

static void check(iso_status status)
{
    require(!status, "mnist", iso_error_message());
}

typedef struct {
    int count;
    unsigned char *pixels, *labels;
} examples;

/* An IDX file starts with its type, its rank and its sizes, which are big-endian. */
static unsigned char *read_idx(const char *folder, const char *part, const char *kind, int rank, int *count)
{
    char path[4096];
    snprintf(path, sizeof path, "%s/%s-%s-idx%d-ubyte", folder, part, kind, rank);
    FILE *file = fopen(path, "rb");
    require(file, path, "cannot open it; if it ends in .gz, unzip it first");
    unsigned char head[16] = {0};
    const size_t size = rank == 3 ? PIXELS : 1, words = fread(head, 4, 1 + rank, file);
    const int found = head[5] << 16 | head[6] << 8 | head[7];
    require((int)words == 1 + rank && head[2] == 8 && head[3] == rank && !head[4] && found > 0 &&
                (rank == 1 || (head[11] == SIDE && head[15] == SIDE && (!*count || *count == found))),
            path, "this is not an IDX file of labels, or of one 28 x 28 image for each");
    unsigned char *bytes = malloc(found * size);
    require(bytes && (int)fread(bytes, size, found, file) == found, path, "the file is cut short");
    fclose(file);
    *count = found;
    return bytes;
}

static examples read_examples(const char *folder, const char *part)
{
    examples e = {0};
    e.labels = read_idx(folder, part, "labels", 1, &e.count);
    e.pixels = read_idx(folder, part, "images", 3, &e.count);
    return e;
}

static float pixels[BATCH * PIXELS];
static int32_t labels[BATCH];

/* Returns the batch's size. */
static int load_batch(const examples *e, int first)
{
    const int count = e->count - first < BATCH ? e->count - first : BATCH;
    for (int i = 0; i < count * PIXELS; i++)
        pixels[i] = e->pixels[(size_t)first * PIXELS + i] / 255.0f;
    for (int i = 0; i < count; i++)
        labels[i] = e->labels[first + i];
    return count;
}

static double accuracy(iso_net *net, const iso_var *logits, iso_net_batch batch, const examples *test)
{
    int right = 0;
    for (int first = 0; first < test->count; first += BATCH) {
        float scores[BATCH][CLASSES];
        batch.examples = load_batch(test, first);
        check(iso_net_run(net, logits, &batch, *scores));
        for (int i = 0; i < batch.examples; i++) {
            int best = 0;
            for (int c = 1; c < CLASSES; c++)
                best = scores[i][c] > scores[i][best] ? c : best;
            right += best == labels[i];
        }
    }
    return (double)right / test->count;
}

static double seconds(void)
{
    struct timespec now;
    timespec_get(&now, TIME_UTC);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}

int main(int argc, char **argv)
{
    require(argc >= 3 && (!strcmp(argv[1], "cnn") || !strcmp(argv[1], "classifier")), "usage",
            "mnist classifier|cnn FOLDER [EPOCHS [WEIGHTS]]");
    const examples train = read_examples(argv[2], "train"), test = read_examples(argv[2], "t10k");
    const long epochs = argc > 3 ? strtol(argv[3], NULL, 10) : 1;

    /* Any device, instruction set or number of threads here gives the same bits. */
    iso_runtime *runtime;
    check(iso_runtime_open(&(iso_runtime_options){.device = ISO_DEVICE_AUTO}, &runtime));
    iso_net *net;
    check(iso_net_open(runtime, ISO_MATH_X16, 0, &net));
    iso_var *images = iso_net_input(net, "images", ISO_FLOATS, ISO_DIMS(ISO_BATCH, 1, SIDE, SIDE));
    iso_var *classes = iso_net_input(net, "labels", ISO_INTEGERS, ISO_DIMS(ISO_BATCH));
    iso_var *logits = strcmp(argv[1], "cnn") != 0 ? classifier(net, images) : cnn(net, images);
    iso_var *losses = iso_nn_cross_entropy(net, logits, classes);
    check(iso_net_status(net));
    printf("%lld parameters on %s\n", (long long)iso_net_count(net, true), iso_runtime_describe(runtime));

    const iso_optimizer_options options = iso_optimizer_defaults(ISO_ADAM);
    iso_optimizer *optimizer;
    check(iso_optimizer_open(net, &options, &optimizer));
    const iso_feed feeds[] = {{images, pixels}, {classes, labels}};
    iso_net_batch batch = {.feeds = feeds, .feed_count = 2};
    for (long epoch = 1; epoch <= epochs; epoch++) {
        const double start = seconds();
        double loss, total = 0;
        for (int first = 0; first < train.count; first += BATCH) {
            batch.examples = load_batch(&train, first);
            check(iso_net_backward(net, losses, &batch, &loss));
            check(iso_optimizer_step(optimizer, 1e-3, NULL));
            total += loss * batch.examples;
        }
        const double elapsed = seconds() - start;
        printf("epoch %ld: loss %.9f, accuracy %.4f, %.2f s\n", epoch, total / train.count,
               accuracy(net, logits, batch, &test), elapsed);
    }
    if (argc > 4)
        check(iso_net_save(net, argv[4]));

    iso_optimizer_close(optimizer);
    iso_net_close(net);
    iso_runtime_close(runtime);
    free(train.pixels), free(train.labels), free(test.pixels), free(test.labels);
    return 0;
}
