/* A run as one HTML page, without scripts or links to anything else. */
#include "run/report.h"

#include <inttypes.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/output.h"
#include "base/system.h"
#include "run/chart.h"
#include "run/number.h"
#include "run/printout.h"
#include "run/stored.h"

/* Every report starts so, which is how a later one knows that it may replace the file. */
static const char OPENING[] = "<!doctype html>\n<!-- isobit report -->\n";

static const char HEAD[] =
    "<html lang=en>\n<meta charset=utf-8>\n<meta name=viewport content=\"width=device-width, "
    "initial-scale=1\">\n"
    "<style>\n"
    ":root{color-scheme:light dark;--ink:#1d2330;--soft:#5d6678;--rule:#dfe3ea;--paper:#fff;"
    "--train:#2563c9;--held:#c8500f}\n"
    "@media(prefers-color-scheme:dark){:root{--ink:#e4e7ee;--soft:#9ba4b5;--rule:#323846;--paper:#15181f;"
    "--train:#74a7ff;--held:#ffa266}}\n"
    "body{font:15px/1.5 system-ui,sans-serif;color:var(--ink);background:var(--paper);max-width:960px;"
    "margin:2rem auto;padding:0 1rem;overflow-wrap:anywhere}\n"
    "h1{margin:0}h2,figcaption{font-size:1.05rem;font-weight:600;margin:1.5rem 0 .4rem}\n"
    "p,dt,th{color:var(--soft)}p{margin:.2rem 0}figure{margin:0}\n"
    "dl{display:flex;flex-wrap:wrap;gap:.8rem 2.5rem;margin:1.5rem 0 0}dd{margin:0;font-size:1.5rem}\n"
    ".pair{display:grid;grid-template-columns:repeat(auto-fit,minmax(280px,1fr));gap:0 2rem}\n"
    "table{border-collapse:collapse;width:100%;font-size:13px}\n"
    "th,td{text-align:left;vertical-align:top;font-weight:400;padding:.2rem 1rem .2rem 0;"
    "border-top:1px solid var(--rule)}th{white-space:nowrap;width:12em}\n"
    "td,code{font:12px/1.6 ui-monospace,monospace}td{padding-right:0}td th{white-space:normal}"
    "td tr:first-child>*{border:0;padding-top:0}\n"
    "@media(max-width:640px){body>figure text{font-size:20px}th{width:auto}}\n"
    "text{font-size:12px;fill:var(--soft)}.grid{stroke:var(--rule)}\n"
    "polyline{fill:none;stroke:currentColor;stroke-width:2;stroke-linejoin:round}circle{fill:currentColor}\n"
    ".train,.faint{color:var(--train)}.held{color:var(--held)}polyline.faint{opacity:.3;stroke-width:1}\n"
    "figcaption span{font-size:13px;font-weight:400;margin-left:1rem;white-space:nowrap}\n"
    "</style>\n";

static void write_escaped(void *page, const char *text, size_t length)
{
    for (size_t i = 0; i < length; i++)
        if (text[i] && strchr("&<>\"'", text[i]))
            fprintf(page, "&#%d;", text[i]);
        else
            fputc(text[i], page);
}

/* What goes to `text` arrives in `markup` escaped. All that comes from a run's files takes that way. */
typedef struct {
    FILE *markup, *text;
} page_streams;

static void print_table(const page_streams *page, json_t *object)
{
    const char *key;
    json_t *value;
    fputs("<table>\n", page->markup);
    json_object_foreach (object, key, value) {
        fputs("<tr><th>", page->markup);
        fputs(key, page->text);
        fputs("<td>", page->markup);
        if (json_object_size(value))
            print_table(page, value);
        else
            iso_print_value(page->text, value);
    }
    fputs("</table>\n", page->markup);
}

static void print_heading(const page_streams *page, const iso_stored_run *run)
{
    char real[PATH_MAX];
    const char *name = realpath(run->folder, real) ? strrchr(real, '/') + 1 : run->folder;
    fputs("<title>", page->markup);
    fprintf(page->text, "%s - isobit", name);
    fputs("</title>\n<h1>", page->markup);
    fputs(name, page->text);
    fputs("</h1>\n<p>", page->markup);
    fprintf(page->text, "%s. isobit %s, arithmetic version %lld.",
            run->finished ? "Finished" : "Not finished", iso_json_string(run->record, "isobit_version", "?"),
            json_integer_value(json_object_get(run->record, "arithmetic_version")));
    if (run->finished) {
        fputs("\n<p><code>", page->markup);
        fprintf(page->text, "%s  %s", run->weights.sha256, run->weights.weights_file);
        fputs("</code>\n", page->markup);
    }
}

static void print_figures(FILE *page, const iso_stored_run *run)
{
    const iso_run_step *rows = run->log.rows.items, *evaluated = NULL;
    double tokens = 0;
    for (int64_t i = 0; i < run->logged_steps; i++) {
        tokens += (double)rows[i].tokens;
        evaluated = rows[i].evaluated ? &rows[i] : evaluated;
    }
    fprintf(page, "<dl><div><dt>steps<dd>%" PRId64 " of %" PRId64 "</div>\n<div><dt>tokens<dd>%.0f</div>\n",
            run->logged_steps, run->steps, tokens);
    if (run->logged_steps)
        fprintf(page, "<div><dt>loss, first and last<dd>%.5g &rarr; %.5g</div>\n", rows[0].loss,
                rows[run->logged_steps - 1].loss);
    const int64_t best = iso_log_best(&run->log);
    if (evaluated)
        fprintf(page, "<div><dt>held-out loss<dd>%.5g</div>\n", evaluated->eval_loss);
    if (evaluated && best != evaluated->step)
        fprintf(page, "<div><dt>best, at step %" PRId64 "<dd>%.5g</div>\n", best, rows[best - 1].eval_loss);
    fputs("</dl>\n", page);
}

/* The mean over the steps within `reach` of each. */
static void smooth(const double *values, int64_t count, int64_t reach, double *means)
{
    double sum = 0;
    for (int64_t i = 0, first = 0, end = 0; i < count; i++) {
        /* The window narrows at both ends alike, so that a falling curve is not lifted. */
        const int64_t near = ISO_MIN(reach, ISO_MIN(i, count - 1 - i));
        for (; end <= i + near; end++)
            sum += values[end];
        for (; first < i - near; first++)
            sum -= values[first];
        means[i] = sum / (double)(end - first);
    }
}

static iso_status print_charts(FILE *page, const iso_log *log)
{
    const int64_t steps = (int64_t)log->rows.count;
    if (!steps)
        return ISO_OK;
    double *loss = calloc(5 * steps, sizeof *loss);
    if (!loss)
        return iso_no_memory();
    double *mean = loss + steps, *held = mean + steps, *rate = held + steps, *norm = rate + steps;
    for (int64_t i = 0; i < steps; i++) {
        const iso_run_step *row = &log->rows.items[i];
        loss[i] = row->loss;
        held[i] = row->evaluated ? row->eval_loss : NAN;
        rate[i] = row->learning_rate;
        norm[i] = row->grad_norm;
    }
    const int64_t reach = steps / 60;
    smooth(loss, steps, reach, mean);
    char title[256];
    snprintf(title, sizeof title, "Loss <span class=train>&#9473; training%s</span> %s",
             reach ? ", with a running mean" : "",
             iso_log_best(log) ? "<span class=held>&#9679; held out</span>" : "");
    iso_chart_print(
        page, &(iso_chart){
                  title, 960, 360, steps, false, {{"faint", loss}, {"train", mean}, {"held", held, true}}});
    fputs("<div class=pair>\n", page);
    iso_chart_print(page, &(iso_chart){"Learning rate", 464, 230, steps, true, {{"train", rate}}});
    iso_chart_print(page,
                    &(iso_chart){"Gradient norm, before clipping", 464, 230, steps, true, {{"train", norm}}});
    fputs("</div>\n", page);
    free(loss);
    return ISO_OK;
}

static iso_status print_page(const page_streams *page, const iso_stored_run *run)
{
    fprintf(page->markup, "%s%s", OPENING, HEAD);
    print_heading(page, run);
    print_figures(page->markup, run);
    ISO_TRY(print_charts(page->markup, &run->log));
    fputs("<h2>Recipe</h2>\n", page->markup);
    print_table(page, json_object_get(run->record, "recipe"));
    fputs("<h2>Inputs</h2>\n", page->markup);
    print_table(page, json_object_get(run->record, "inputs"));
    return ISO_OK;
}

static iso_status write_page(const iso_stored_run *run, const char *path)
{
    iso_printout html;
    ISO_TRY(iso_printout_open(&html));
    iso_sink escaper = {write_escaped, html.stream};
    const page_streams page = {html.stream, iso_open_sink(&escaper)};
    const locale_t before = iso_enter_c_locale();
    iso_status status = page.text ? print_page(&page, run) : iso_no_memory();
    iso_leave_c_locale(before);
    if (page.text)
        fclose(page.text);
    ISO_TRY(iso_printout_finish(&html, status));
    status = iso_write_file(path, html.text, html.size);
    free(html.text);
    return status;
}

bool iso_is_report(const char *path)
{
    iso_mapping file;
    if (iso_map_file(path, &file))
        return false;
    const bool report = memcmp(file.data, OPENING, ISO_MIN(file.size, sizeof OPENING - 1)) == 0;
    iso_unmap_file(&file);
    return report;
}

iso_status iso_report(const char *folder, const char *path)
{
    iso_stored_run run;
    iso_status status = iso_stored_run_open(&run, folder);
    if (!status && access(path, F_OK) == 0 && !iso_is_report(path))
        status = iso_fail(ISO_INVALID, "%s is there and is not a report; choose another --out", path);
    if (!status)
        status = write_page(&run, path);
    iso_stored_run_close(&run);
    return status;
}
