#include "watch.h"

#include <inttypes.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <time.h>

#include "data_options.h"
#include "output.h"
#include "shared.h"

static atomic_int stop_signal;
static atomic_long stop_millisecond;

static void on_signal(int number)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    const long now = time.tv_sec * 1000 + time.tv_nsec / 1000000;
    if (!stop_signal) {
        stop_millisecond = now;
        stop_signal = number;
    } else if (number == SIGINT && now - stop_millisecond > 500) {
        /* A second Ctrl-C means at once. Wrappers such as timeout(1) send one signal twice, but quickly. */
        signal(SIGINT, SIG_DFL);
        raise(SIGINT);
    }
}

static void catch_signals(void)
{
    const struct sigaction action = {.sa_handler = on_signal, .sa_flags = SA_RESTART};
    struct sigaction hangup;
    sigaction(SIGINT, &action, NULL);
    sigaction(SIGTERM, &action, NULL);
    if (sigaction(SIGHUP, NULL, &hangup) == 0 && hangup.sa_handler != SIG_IGN)
        sigaction(SIGHUP, &action, NULL);
    /* Ctrl-C also ends a `| tee`, and that must not cost the checkpoint. */
    signal(SIGPIPE, SIG_IGN);
}

static bool should_stop(void *context)
{
    (void)context;
    return stop_signal != 0;
}

static void on_start(void *context, const iso_run_plan *plan)
{
    cli_watch *watch = context;
    watch->plan = *plan;
    watch->started_at = cli_now();
    catch_signals();
    if (iso_runtime_rank(watch->runtime))
        return;
    cli_data_notes(plan->data, plan->seq_len);
    cli_note("%.2fM parameters, on %s", (double)plan->parameters / 1e6, iso_runtime_describe(watch->runtime));
    if (plan->adapter_parameters)
        cli_note("training an adapter of %.2fM parameters", (double)plan->adapter_parameters / 1e6);
    cli_note("%" PRId64 " examples of up to %d tokens, and %" PRId64 " held out", plan->examples,
             plan->seq_len, plan->held_out);
    cli_note("%" PRId64 " steps of %d examples (%.3g epochs), at a peak rate of %g", plan->steps,
             plan->batch_size, (double)plan->steps / (double)plan->steps_per_epoch, plan->learning_rate);
    if (plan->data->pairs)
        cli_note("training by DPO; an example is a chosen and a rejected answer");
    if (plan->first_step > 1)
        cli_note("going on from the checkpoint of step %" PRId64, plan->first_step - 1);
}

static void print_rewards(const char *prefix, const iso_rewards *rewards)
{
    printf("\"%schosen_reward\": %.17g, \"%srejected_reward\": %.17g, \"%saccuracy\": %.17g, ", prefix,
           rewards->chosen, prefix, rewards->rejected, prefix, rewards->accuracy);
}

static void print_json(const iso_run_step *row)
{
    cli_progress_clear();
    printf("{\"step\": %" PRId64 ", \"loss\": %.17g, \"grad_norm\": %.9g, \"learning_rate\": %.17g, ",
           row->step, row->loss, row->grad_norm, row->learning_rate);
    printf("\"tokens\": %" PRId64 ", \"targets\": %" PRId64 ", ", row->tokens, row->targets);
    if (row->paired)
        print_rewards("", &row->rewards);
    if (row->evaluated)
        printf("\"eval_loss\": %.17g, ", row->eval_loss);
    if (row->paired && row->evaluated)
        print_rewards("eval_", &row->eval_rewards);
    printf("\"digest\": \"%s\", \"seconds\": %.6f}\n", row->digest, row->seconds);
    fflush(stdout);
}

static void on_step(void *context, const iso_run_step *row)
{
    cli_watch *watch = context;
    if (watch->steps++) {
        watch->tokens += (double)row->tokens;
        watch->seconds += row->seconds;
    }
    if (watch->json)
        print_json(row);
    if (row->evaluated && row->paired)
        cli_note("step %" PRId64 ": held-out loss %.4f, accuracy %.3f", row->step, row->eval_loss,
                 row->eval_rewards.accuracy);
    else if (row->evaluated)
        cli_note("step %" PRId64 ": held-out loss %.4f", row->step, row->eval_loss);
    const double speed =
        watch->steps > 1 ? watch->tokens / watch->seconds : (double)row->tokens / row->seconds;
    const double pace = (cli_now() - watch->started_at) / (double)watch->steps;
    char left[16];
    cli_progress("step %" PRId64 "/%" PRId64 "  loss %.4f  %.0f tokens/s  %s left", row->step,
                 watch->plan.last_step, row->loss, speed,
                 cli_duration(left, pace * (double)(watch->plan.last_step - row->step)));
}

static void on_evaluate(void *context, int64_t done, int64_t examples)
{
    (void)context;
    cli_progress("evaluating %" PRId64 "/%" PRId64, done, examples);
}

static void on_save(void *context, int64_t step, const char *checkpoint)
{
    (void)context;
    cli_note("step %" PRId64 ": saved %s", step, checkpoint);
}

static void on_notice(void *context, const char *text)
{
    (void)context;
    cli_note("%s", text);
}

iso_run_callbacks cli_watch_callbacks(cli_watch *watch)
{
    return (iso_run_callbacks){cli_show_download, on_start,  on_step,     on_evaluate,
                               on_save,           on_notice, should_stop, watch};
}

int cli_watch_finish(const cli_watch *watch, iso_status status)
{
    char total[16];
    cli_progress_done();
    if (watch->steps > 1)
        cli_note("%" PRId64 " steps in %s; %.1f tokens/s over all but the first", watch->steps,
                 cli_duration(total, cli_now() - watch->started_at), watch->tokens / watch->seconds);
    const int code = cli_check(status);
    return status == ISO_STOPPED && stop_signal ? 128 + stop_signal : code;
}
