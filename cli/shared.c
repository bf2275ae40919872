#include "shared.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "output.h"

bool cli_show_download(void *context, const char *file, uint64_t done, uint64_t total)
{
    (void)context;
    static const char BAR[] = "########################";
    const int width = sizeof BAR - 1;
    const double share = done < total ? (double)done / (double)total : total != 0;
    cli_progress("downloading %s [%-*.*s] %.1f of %.1f MB", file, width, (int)(share * width), BAR,
                 (double)done / 1e6, (double)total / 1e6);
    if (done == total)
        cli_progress_done();
    return true;
}

int cli_resolve(const cli_shared *shared, bool skip_weights, iso_model_source *source)
{
    const iso_hub_options options = {.skip_weights = skip_weights, .progress = cli_show_download};
    return cli_check(iso_hub_resolve_model(shared->model, shared->adapter, &options, source));
}

/* Whether `text` is `kind`, or kind:N, which sets `index`. */
static bool names_device(const char *text, const char *kind, int *index)
{
    const size_t length = strlen(kind);
    uint64_t number = 0;
    if (strncasecmp(text, kind, length) != 0 ||
        (text[length] && (text[length] != ':' || !cli_parse_digits(text + length + 1, &number))) ||
        number > INT_MAX)
        return false;
    if (text[length])
        *index = (int)number;
    return true;
}

static int read_helper(const char *helper, iso_runtime_options *options)
{
    if (strcasecmp(helper, "auto") == 0)
        options->helper = ISO_HELPER_AUTO;
    else if (names_device(helper, "cuda", &options->helper_index))
        options->helper = ISO_HELPER_CUDA;
    else if (names_device(helper, "opencl", &options->helper_index))
        options->helper = ISO_HELPER_OPENCL;
    else if (strcasecmp(helper, "none") != 0)
        return cli_usage_error("--helper takes none, auto, cuda:N or opencl:N, not \"%s\"", helper);
    return 0;
}

int cli_runtime_options(const cli_shared *shared, iso_runtime_options *options)
{
    const char *device = shared->device ? shared->device : "auto";
    *options = shared->runtime;
    options->device_index = -1;
    if (strcasecmp(device, "auto") == 0)
        options->device = ISO_DEVICE_AUTO;
    else if (strcasecmp(device, "cpu") == 0)
        options->device = ISO_DEVICE_CPU;
    else if (names_device(device, "cuda", &options->device_index))
        options->device = ISO_DEVICE_CUDA;
    else
        return cli_usage_error("--device takes auto, cpu, cuda or cuda:N, not \"%s\"", device);
    return shared->helper ? read_helper(shared->helper, options) : 0;
}

int cli_open_runtime(const cli_shared *shared, iso_runtime **runtime)
{
    iso_runtime_options options;
    CLI_TRY(cli_runtime_options(shared, &options));
    return cli_check(iso_runtime_open(&options, runtime));
}

static int slowest_first(const void *left, const void *right)
{
    const double a = ((const iso_timing *)left)->seconds, b = ((const iso_timing *)right)->seconds;
    return (a < b) - (a > b);
}

static void print_timings(const iso_runtime *runtime)
{
    const iso_timing *timings;
    const int count = iso_runtime_timings(runtime, &timings);
    iso_timing *sorted = count > 0 ? malloc(count * sizeof *sorted) : NULL;
    if (!sorted)
        return;
    memcpy(sorted, timings, count * sizeof *sorted);
    qsort(sorted, count, sizeof *sorted, slowest_first);
    double total = 0;
    for (int i = 0; i < count; i++)
        total += sorted[i].seconds;
    cli_note("%.3f s in kernels, on %s", total, iso_runtime_describe(runtime));
    fprintf(stderr, "%7s %11s %9s %12s  %s\n", "share", "total ms", "calls", "us per call", "kernel");
    for (const iso_timing *row = sorted; row < sorted + count; row++)
        fprintf(stderr, "%6.1f%% %11.2f %9ld %12.1f  %s\n", 100 * row->seconds / total, 1e3 * row->seconds,
                row->calls, 1e6 * row->seconds / (double)row->calls, row->name);
    free(sorted);
}

static void print_helper(iso_helper_report report)
{
    if (report.trouble)
        cli_note("the CPU took over from the helper (%s), because %s", report.name, report.trouble);
    else if (report.name)
        cli_note("the helper (%s) shared %lld products", report.name, (long long)report.products);
}

void cli_close_runtime(iso_runtime *runtime)
{
    if (!runtime)
        return;
    print_timings(runtime);
    print_helper(iso_runtime_helper(runtime));
    iso_runtime_close(runtime);
}

int cli_open_model(const cli_shared *shared, iso_runtime *runtime, const iso_model_source *source,
                   iso_model **model)
{
    const iso_model_options options = {.math = shared->math,
                                       .init = shared->init,
                                       .init_seed = shared->seed,
                                       .lora.rank = shared->lora_rank,
                                       .adapter = source->adapter_name ? source->adapter.folder : NULL};
    return cli_check(iso_model_open(runtime, source->base.folder, &options, model));
}

int cli_open_tokenizer(const char *folder, bool needed, iso_tokenizer **tokenizer)
{
    char path[PATH_MAX + sizeof "/tokenizer.json"];
    snprintf(path, sizeof path, "%s/tokenizer.json", folder);
    *tokenizer = NULL;
    return needed || access(path, F_OK) == 0 ? cli_check(iso_tokenizer_open(folder, tokenizer)) : 0;
}
