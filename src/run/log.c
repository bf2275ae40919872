#include "run/log.h"

#include <errno.h>
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/error.h"
#include "base/output.h"
#include "formats/json.h"
#include "run/number.h"

/* An iso_rewards takes three columns. */
enum {
    STEP,
    LOSS,
    GRAD_NORM,
    LEARNING_RATE,
    TOKENS,
    TARGETS,
    REWARDS,
    EVAL_LOSS = REWARDS + 3,
    EVAL_REWARDS,
    DIGEST = EVAL_REWARDS + 3,
    COLUMNS
};

static const char *const COLUMN_NAMES[COLUMNS] = {
    "step",          "loss",      "grad_norm",          "learning_rate",
    "tokens",        "targets",   "chosen_reward",      "rejected_reward",
    "accuracy",      "eval_loss", "eval_chosen_reward", "eval_rejected_reward",
    "eval_accuracy", "digest"};

/* Each value as JSON; empty if the row lacks it. */
typedef struct {
    char at[COLUMNS][ISO_SHA256_HEX + 2];
} cells;

static void spell_rewards(cells *text, int first, const iso_rewards *rewards)
{
    iso_double_text(text->at[first], rewards->chosen);
    iso_double_text(text->at[first + 1], rewards->rejected);
    iso_double_text(text->at[first + 2], rewards->accuracy);
}

static bool unpack_rewards(json_t *object, int first, iso_rewards *rewards)
{
    return !json_unpack(object, "{sF sF sF}", COLUMN_NAMES[first], &rewards->chosen, COLUMN_NAMES[first + 1],
                        &rewards->rejected, COLUMN_NAMES[first + 2], &rewards->accuracy);
}

static cells spell_row(const iso_run_step *row)
{
    cells text = {0};
    snprintf(text.at[STEP], sizeof *text.at, "%" PRId64, row->step);
    iso_double_text(text.at[LOSS], row->loss);
    iso_float_text(text.at[GRAD_NORM], row->grad_norm);
    iso_double_text(text.at[LEARNING_RATE], row->learning_rate);
    snprintf(text.at[TOKENS], sizeof *text.at, "%" PRId64, row->tokens);
    snprintf(text.at[TARGETS], sizeof *text.at, "%" PRId64, row->targets);
    if (row->evaluated)
        iso_double_text(text.at[EVAL_LOSS], row->eval_loss);
    if (row->paired)
        spell_rewards(&text, REWARDS, &row->rewards);
    if (row->paired && row->evaluated)
        spell_rewards(&text, EVAL_REWARDS, &row->eval_rewards);
    snprintf(text.at[DIGEST], sizeof *text.at, "\"%s\"", row->digest);
    return text;
}

static size_t spell_line(const iso_run_step *row, char line[ISO_ROW_TEXT])
{
    const cells text = spell_row(row);
    size_t length = 0;
    for (int i = 0; i < COLUMNS; i++)
        if (*text.at[i])
            length += snprintf(line + length, ISO_ROW_TEXT - length, "%s\"%s\": %s%s", i ? ", " : "{",
                               COLUMN_NAMES[i], text.at[i], i == COLUMNS - 1 ? "}\n" : "");
    return length;
}

bool iso_rows_differ(const iso_run_step *a, const iso_run_step *b, char text[ISO_ROW_TEXT])
{
    const cells left = spell_row(a), right = spell_row(b);
    size_t length = 0;
    for (int i = 0; i < COLUMNS; i++) {
        /* Digests say nothing more once a number differs. */
        if (!*left.at[i] || !*right.at[i] || !strcmp(left.at[i], right.at[i]) || (i == DIGEST && length))
            continue;
        length += snprintf(text + length, ISO_ROW_TEXT - length, "%s%s %s against %s", length ? "; " : "",
                           COLUMN_NAMES[i], left.at[i], right.at[i]);
    }
    return length > 0;
}

static bool unpack_row(json_t *object, iso_run_step *row)
{
    json_int_t step, tokens, targets;
    double grad_norm;
    const char *digest;
    if (json_unpack(object, "{sI sF sF sF sI sI s?F ss}", "step", &step, "loss", &row->loss, "grad_norm",
                    &grad_norm, "learning_rate", &row->learning_rate, "tokens", &tokens, "targets", &targets,
                    "eval_loss", &row->eval_loss, "digest", &digest) ||
        strlen(digest) != sizeof row->digest - 1 || digest[strspn(digest, "0123456789abcdef")])
        return false;
    row->step = step;
    row->grad_norm = (float)grad_norm;
    row->tokens = tokens;
    row->targets = targets;
    row->evaluated = json_object_get(object, "eval_loss") != NULL;
    memcpy(row->digest, digest, sizeof row->digest);
    row->paired = unpack_rewards(object, REWARDS, &row->rewards);
    return !row->paired || !row->evaluated || unpack_rewards(object, EVAL_REWARDS, &row->eval_rewards);
}

static iso_status read_lines(iso_log *log, const iso_mapping *file)
{
    const char *line = file->data, *end;
    for (size_t number = 1; (end = memchr(line, '\n', file->data + file->size - line)); number++) {
        const char *start = line;
        line = end + 1;
        if (start + strspn(start, " \t\r") == end)
            continue;
        json_t *object;
        ISO_TRY(iso_json_parse(start, end - start, log->path, number, &object));
        iso_run_step row = {0};
        const bool valid = unpack_row(object, &row) && row.step == (int64_t)log->rows.count + 1;
        json_decref(object);
        if (!valid)
            return iso_fail(ISO_INVALID, "%s:%zu: this is not the line that isobit writes for step %zu",
                            log->path, number, log->rows.count + 1);
        ISO_TRY(iso_push(&log->rows, row));
    }
    return ISO_OK;
}

iso_status iso_log_read(iso_log *log, const char *folder)
{
    ISO_TRY(iso_path_join(log->path, folder, ISO_LOG_FILE));
    if (!iso_is_file(log->path))
        return ISO_OK;
    iso_mapping file;
    ISO_TRY(iso_map_file(log->path, &file));
    const iso_status status = read_lines(log, &file);
    iso_unmap_file(&file);
    return status;
}

void iso_log_close(iso_log *log)
{
    if (log->file)
        fclose(log->file);
    free(log->rows.items);
}

iso_status iso_log_restart(iso_log *log, const char *folder, int64_t steps)
{
    iso_output *output;
    ISO_TRY(iso_path_join(log->path, folder, ISO_LOG_FILE));
    ISO_TRY(iso_output_open(log->path, &output));
    log->rows.count = steps;
    for (int64_t i = 0; i < steps; i++) {
        char line[ISO_ROW_TEXT];
        const iso_status status = iso_output_write(output, line, spell_line(&log->rows.items[i], line));
        if (status) {
            iso_output_discard(output);
            return status;
        }
    }
    ISO_TRY(iso_output_commit(output, NULL));
    if (log->file)
        fclose(log->file);
    log->file = fopen(log->path, "ae");
    return log->file ? ISO_OK : iso_system_failure("write", log->path);
}

iso_status iso_log_append(iso_log *log, const iso_run_step *row)
{
    char line[ISO_ROW_TEXT];
    spell_line(row, line);
    if (fputs(line, log->file) < 0 || fflush(log->file))
        return iso_system_failure("write", log->path);
    return iso_push(&log->rows, *row);
}

iso_status iso_log_sync(iso_log *log)
{
    return fsync(fileno(log->file)) ? iso_system_failure("write", log->path) : ISO_OK;
}

int64_t iso_log_best(const iso_log *log)
{
    const iso_run_step *best = NULL;
    for (size_t i = 0; i < log->rows.count; i++) {
        const iso_run_step *row = &log->rows.items[i];
        if (row->evaluated && (!best || row->eval_loss < best->eval_loss))
            best = row;
    }
    return best ? best->step : 0;
}
