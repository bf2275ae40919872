/* Where two runs part, and why. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/digest.h"
#include "base/error.h"
#include "run/printout.h"
#include "run/stored.h"

/* Returns whether the logs are equal. */
static bool compare_logs(const iso_stored_run *a, const iso_stored_run *b, FILE *text, int64_t *first_step)
{
    const int64_t common = ISO_MIN(a->logged_steps, b->logged_steps);
    for (int64_t i = 0; i < common; i++) {
        char difference[ISO_ROW_TEXT];
        if (iso_rows_differ(&a->log.rows.items[i], &b->log.rows.items[i], difference)) {
            *first_step = i + 1;
            fprintf(text, "The runs part at step %" PRId64 ": %s\n", *first_step, difference);
            return false;
        }
    }
    if (a->logged_steps == b->logged_steps)
        fprintf(text, "All %" PRId64 " logged steps are equal.\n", common);
    else
        fprintf(text,
                "The first %" PRId64 " steps are equal; %s has logged %" PRId64 " and %s %" PRId64 ".\n",
                common, a->folder, a->logged_steps, b->folder, b->logged_steps);
    return a->logged_steps == b->logged_steps;
}

/* The digest of the file if it is there, else the recorded one; empty for an unfinished run. */
static iso_status digest_weights(const iso_stored_run *run, FILE *text, char sha256[ISO_SHA256_HEX])
{
    char path[PATH_MAX];
    memcpy(sha256, run->weights.sha256, ISO_SHA256_HEX);
    ISO_TRY(iso_path_join(path, run->folder, run->weights.weights_file));
    if (!run->finished)
        fprintf(text, "%s is not finished, so it has no final weights.\n", run->folder);
    else if (!iso_is_file(path))
        fprintf(text, "%s is missing, so its recorded digest stands for it.\n", path);
    else
        ISO_TRY(iso_sha256_file(path, sha256));
    if (strcmp(sha256, run->weights.sha256) != 0)
        fprintf(text, "%s has changed since it was saved.\n", path);
    return ISO_OK;
}

static iso_status compare_runs(const iso_stored_run *a, const iso_stored_run *b, FILE *text,
                               iso_diff_result *result)
{
    const bool same_log = compare_logs(a, b, text, &result->first_step);
    char left[ISO_SHA256_HEX], right[ISO_SHA256_HEX];
    ISO_TRY(digest_weights(a, text, left));
    ISO_TRY(digest_weights(b, text, right));
    const bool same_weights = !strcmp(left, right), both = a->finished && b->finished;
    if (both && same_weights)
        fprintf(text, "The weights are equal: %s\n", left);
    else if (both)
        fprintf(text, "The weights differ: %.16s against %.16s\n", left, right);

    fputs("Recipes and inputs:", text);
    const int causes = iso_record_differences(a->record, b->record, "\n  ", text);
    fputs(causes ? "\n" : " equal.\n", text);
    if (!causes && (result->first_step || (both && !same_weights)))
        fputs(
            "One recipe has one result, so a run was edited or a machine erred; isobit verify shows which.\n",
            text);
    result->same = same_log && same_weights && !causes;
    return ISO_OK;
}

iso_status iso_diff(const char *folder_a, const char *folder_b, iso_diff_result *result)
{
    *result = (iso_diff_result){0};
    iso_printout text;
    ISO_TRY(iso_printout_open(&text));
    iso_stored_run a, b = {0};
    iso_status status = iso_stored_run_open(&a, folder_a);
    if (!status)
        status = iso_stored_run_open(&b, folder_b);
    if (!status)
        status = compare_runs(&a, &b, text.stream, result);
    iso_stored_run_close(&a);
    iso_stored_run_close(&b);
    status = iso_printout_finish(&text, status);
    result->text = text.text;
    return status;
}
