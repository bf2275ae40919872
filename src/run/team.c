#include "run/team.h"

#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "formats/json.h"
#include "run/dpo.h"
#include "run/record.h"
#include "runtime/runtime.h"

typedef enum { DISMISS, READ_INPUTS, OPEN_TRAINER, KEEP_REFERENCE, STEP, EVALUATE, SAVE, LOAD } order_kind;

typedef struct {
    int64_t kind;
    int64_t number; /* a step, or an iso_state */
} order;

/* Where the leader's results go. */
typedef struct {
    json_t **record;
    iso_run_step *row;
    const char *path;
    char *sha256;
} results;

/* Gives every rank a copy of the leader's `text`. The caller frees it, on failure too. */
static iso_status tell_text(iso_ranks *ranks, const char *text, char **copy)
{
    const size_t own = strlen(text);
    size_t length = own;
    ISO_TRY(iso_ranks_tell(ranks, &length, sizeof length));
    if (!(*copy = calloc(length + 1, 1)))
        return iso_no_memory();
    memcpy(*copy, text, ISO_MIN(own, length));
    return iso_ranks_tell(ranks, *copy, length + 1);
}

static iso_status require_same_run(const json_t *record, const char *out, const char *leaders_text,
                                   const char *leaders_out)
{
    json_t *leaders = iso_json_read(leaders_text, strlen(leaders_text), 0, NULL);
    const char *version = iso_json_string(leaders, "isobit_version", "?");
    iso_status status = ISO_OK;
    if (strcmp(version, iso_version()) != 0)
        status = iso_fail(ISO_MISMATCH, "this is isobit %s, but rank 0 has %s; install one version on all",
                          iso_version(), version);
    else if (strcmp(out, leaders_out) != 0)
        status =
            iso_fail(ISO_MISMATCH,
                     "--out is \"%s\", but that of rank 0 is \"%s\"; the ranks share one run, so give all "
                     "the same, or --alone for a run each",
                     out, leaders_out);
    else
        status = iso_record_require_equal(
            leaders, record, "all ranks need the same inputs and recipe; rank 0's, against these:");
    json_decref(leaders);
    return status;
}

static iso_status compare_inputs(const iso_job *job, const json_t *record)
{
    iso_ranks *ranks = job->runtime->ranks;
    const char *out = job->recipe.out ? job->recipe.out : "";
    char *text = iso_json_write(record, 0), *leaders_text = NULL, *leaders_out = NULL;
    iso_status status = text ? tell_text(ranks, text, &leaders_text) : iso_no_memory();
    if (!status)
        status = tell_text(ranks, out, &leaders_out);
    if (!status)
        status = iso_ranks_agree(ranks, require_same_run(record, out, leaders_text, leaders_out));
    free(text);
    free(leaders_text);
    free(leaders_out);
    return status;
}

/* A follower may not see the run's folder, and its record is only compared. */
static iso_status read_inputs(iso_job *job, json_t **record)
{
    iso_ranks *ranks = job->runtime->ranks;
    if (ranks)
        ISO_TRY(iso_ranks_tell(ranks, job->pins, sizeof job->pins));
    iso_status status = iso_job_read_inputs(job, job->runtime);
    if (!status)
        status = iso_record_make(job, ranks && ranks->rank ? "/" : job->recipe.out, record);
    ISO_TRY(iso_ranks_agree(ranks, status));
    return ranks ? compare_inputs(job, *record) : ISO_OK;
}

static void warn_of_idle_ranks(const iso_job *job)
{
    const iso_ranks *ranks = job->runtime->ranks;
    const iso_trainer_options *options = &job->recipe.trainer;
    const int groups = ISO_MIN(options->groups, options->batch_size * (job->dpo ? 2 : 1));
    if (ranks && groups % ranks->count)
        iso_job_notice(job,
                       "a step has at most %d groups, which leaves some of the %d ranks idle; for a new run, "
                       "make --groups and --batch-size multiples of %d",
                       groups, ranks->count, ranks->count);
}

static iso_status work(iso_job *job, order o, results own)
{
    switch (o.kind) {
    case READ_INPUTS:
        return read_inputs(job, own.record);
    case OPEN_TRAINER:
        return iso_job_open_trainer(job);
    case KEEP_REFERENCE:
        return iso_dpo_keep_reference(job, o.number);
    case STEP:
        ISO_TRY(iso_job_step(job, o.number, own.row));
        job->stopping = job->runtime->ranks && iso_job_should_stop(job);
        return ISO_OK;
    case EVALUATE:
        return iso_job_evaluate(job, own.row);
    case SAVE:
        return iso_trainer_save(job->trainer, (iso_state)o.number, own.path, own.sha256);
    case LOAD:
        return iso_trainer_load(job->trainer, (iso_state)o.number, own.path);
    default:
        return ISO_OK;
    }
}

/* Every rank meets a stop or a divergence at the same place. */
static iso_status carry_out(iso_job *job, order o, results own)
{
    iso_ranks *ranks = job->runtime->ranks;
    ranks->failed_together = false;
    job->together = true;
    const iso_status status = work(job, o, own);
    job->together = false;
    if (status && status != ISO_STOPPED && status != ISO_DIVERGED && !ranks->failed_together)
        iso_ranks_abandon(ranks);
    return status;
}

static iso_status lead(iso_job *job, order o, results own)
{
    iso_ranks *ranks = job->runtime->ranks;
    if (!ranks)
        return work(job, o, own);
    order sent = o;
    const iso_status status = iso_ranks_tell(ranks, &sent, sizeof sent);
    if (status)
        iso_ranks_abandon(ranks);
    return status ? status : carry_out(job, o, own);
}

iso_status iso_team_read_inputs(iso_job *job, json_t **record)
{
    return lead(job, (order){READ_INPUTS}, (results){record});
}

iso_status iso_team_open_trainer(iso_job *job)
{
    ISO_TRY(lead(job, (order){OPEN_TRAINER}, (results){0}));
    warn_of_idle_ranks(job);
    return ISO_OK;
}

iso_status iso_team_keep_reference(iso_job *job, int64_t first_step)
{
    return lead(job, (order){KEEP_REFERENCE, first_step}, (results){0});
}

iso_status iso_team_step(iso_job *job, int64_t step, iso_run_step *row)
{
    return lead(job, (order){STEP, step}, (results){.row = row});
}

iso_status iso_team_evaluate(iso_job *job, iso_run_step *row)
{
    return lead(job, (order){EVALUATE, row->step}, (results){.row = row});
}

iso_status iso_team_save(iso_job *job, iso_state state, const char *path, char sha256[65])
{
    return lead(job, (order){SAVE, state}, (results){.path = path, .sha256 = sha256});
}

iso_status iso_team_load(iso_job *job, iso_state state, const char *path)
{
    return lead(job, (order){LOAD, state}, (results){.path = path});
}

void iso_team_dismiss(iso_job *job)
{
    if (job->runtime->ranks && job->runtime->ranks->peers)
        lead(job, (order){DISMISS}, (results){0});
}

static iso_status obey(iso_job *job, json_t **record)
{
    iso_ranks *ranks = job->runtime->ranks;
    for (order o = {READ_INPUTS}; o.kind != DISMISS;) {
        ISO_TRY(iso_ranks_tell(ranks, &o, sizeof o));
        iso_run_step row = {.step = o.number};
        const iso_status status = carry_out(job, o, (results){record, &row});
        if (!ranks->peers)
            return status;
        if (!status && o.kind == OPEN_TRAINER)
            iso_job_announce(job, 1, job->recipe.steps);
    }
    return ISO_OK;
}

iso_status iso_team_follow(iso_job *job)
{
    iso_ranks *ranks = job->runtime->ranks;
    json_t *record = NULL;
    job->callbacks = (iso_run_callbacks){
        .start = job->callbacks.start, .stop = job->callbacks.stop, .context = job->callbacks.context};
    const iso_status status = obey(job, &record);
    json_decref(record);
    if (!status)
        return ISO_OK;
    iso_ranks_abandon(ranks);
    return iso_fail(status, "rank %d: %s", ranks->rank, iso_error_message());
}
