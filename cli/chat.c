/* isobit chat: a conversation in the terminal. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "commands.h"
#include "data_options.h"
#include "generation.h"
#include "lines.h"
#include "output.h"
#include "replies.h"

typedef struct {
    cli_shared shared;
    cli_sampling sampling;
    cli_engine engine;
    cli_strings stops;
    const char *system;
    iso_chat_options template;
} settings;

typedef struct {
    const settings *settings;
    cli_inference inference;
    iso_sampling_defaults sampling;
    iso_chat *chat;
    cli_lines lines;
    json_t *messages; /* any system message, then questions and answers in turn */
    iso_ids prompt;
} conversation;

static volatile sig_atomic_t interrupted;

static void on_interrupt(int number)
{
    (void)number;
    interrupted = true;
}

static int add_message(json_t *messages, const char *role, const char *text, size_t length)
{
    if (json_array_append_new(messages, json_pack("{ss ss%}", "role", role, "content", text, length)))
        return cli_error("the %s's message is not UTF-8 text", role);
    return 0;
}

/* Returns false if there is no earlier question and answer. */
static bool forget_oldest(const conversation *c, json_t *messages)
{
    const size_t first = c->settings->system != NULL;
    if (json_array_size(messages) < first + 2)
        return false;
    json_array_remove(messages, first);
    json_array_remove(messages, first);
    return true;
}

static int encode(conversation *c, const json_t *messages)
{
    char *text = json_dumps(messages, 0);
    if (!text)
        return cli_no_memory();
    c->prompt.count = 0;
    const iso_status status =
        iso_chat_prompt_json(c->chat, c->inference.tokenizer, text, strlen(text), &c->prompt);
    free(text);
    return cli_check(status);
}

/* Forgetting makes the engine read the rest again, so it is done seldom, and down to half of the context. */
static int fit_context(conversation *c, json_t *messages)
{
    const size_t context = c->settings->engine.context;
    int forgotten = 0;
    CLI_TRY(encode(c, messages));
    for (size_t most = context - context / 4 - 1; c->prompt.count > most && forget_oldest(c, messages);
         most = context / 2) {
        forgotten++;
        CLI_TRY(encode(c, messages));
    }
    if (c->prompt.count >= context)
        return cli_error("that message takes %zu tokens and the context holds %zu, the answer included; "
                         "shorten it, or raise --context",
                         c->prompt.count, context);
    if (forgotten)
        cli_note("the context of %zu tokens is filling, so the oldest %d messages are forgotten", context,
                 2 * forgotten);
    return 0;
}

static int answer(conversation *c)
{
    const settings *s = c->settings;
    const int length = (int)c->prompt.count, room = s->engine.context - length;
    const int wanted = cli_token_limit(&c->sampling, length, INT_MAX);
    interrupted = false;
    cli_replies replies = {
        .inference = &c->inference,
        .request = {c->prompt.items, length, wanted < room ? wanted : room, c->sampling.distribution,
                    c->sampling.penalties, .seed = s->shared.seed},
        .count = 1,
        .stops = &s->stops,
        .is_answer = true,
        .print = true,
        .interruption = &interrupted,
    };
    int code = cli_run_replies(&replies);
    const cli_reply *reply = replies.items;
    if (!code && reply->finish == ISO_FINISH_LENGTH && room < wanted)
        cli_note("stopped because the context of %d tokens is full", s->engine.context);
    if (!code)
        code = add_message(c->messages, "assistant", reply->text.count ? reply->text.items : "",
                           reply->text.count);
    cli_free_replies(&replies);
    return code;
}

/* A message that is refused leaves the conversation as it was. */
static int ask(conversation *c, const char *question)
{
    json_t *messages = json_copy(c->messages);
    int code = messages ? add_message(messages, "user", question, strlen(question)) : cli_no_memory();
    if (!code)
        code = fit_context(c, messages);
    json_decref(code ? messages : c->messages);
    if (!code)
        c->messages = messages;
    return code;
}

static int converse(conversation *c)
{
    for (;;) {
        const char *message;
        CLI_TRY(cli_read_message(&c->lines, &message));
        if (!message || strcmp(message, "/quit") == 0 || strcmp(message, "/exit") == 0)
            return 0;
        if (strcmp(message, "/clear") == 0) {
            while (forget_oldest(c, c->messages))
                continue;
            continue;
        }
        const int refused = ask(c, message);
        /* Someone at a terminal can try again. A script's later answers would be to another conversation. */
        if (refused && !c->lines.editor)
            return refused;
        if (!refused)
            CLI_TRY(answer(c));
    }
}

static int chat(settings *s, conversation *c)
{
    cli_inference *inference = &c->inference;
    CLI_TRY(cli_open_inference(&s->shared, true, inference));
    CLI_TRY(cli_check(iso_chat_open(inference->source.text_folder, &s->template, &c->chat)));
    if (!iso_chat_has_template(c->chat))
        return cli_error(
            "the model has no chat template; use its instruct version, or pass --chat-template FILE");
    CLI_TRY(cli_choose_sampling(&s->sampling, inference, 0, &c->sampling));
    CLI_TRY(cli_choose_context(&s->engine, inference, CLI_USUAL_CONTEXT));
    s->engine.sequences = 1;
    CLI_TRY(cli_open_engine(&s->engine, &s->shared, inference));
    if (!(c->messages = json_array()))
        return cli_no_memory();
    if (s->system)
        CLI_TRY(add_message(c->messages, "system", s->system, strlen(s->system)));
    CLI_TRY(cli_open_lines(&c->lines));
    if (c->lines.editor) {
        sigaction(SIGINT, &(struct sigaction){.sa_handler = on_interrupt, .sa_flags = SA_RESTART}, NULL);
        cli_note("Ctrl-C stops an answer, /clear starts anew, and Ctrl-D or /quit ends. End a line with \\ "
                 "to go on.");
    }
    return converse(c);
}

int cli_chat(int argc, const char **argv)
{
    settings s = {.sampling = CLI_SAMPLING_DEFAULTS, .engine = CLI_ENGINE_DEFAULTS};
    const cli_option options[] = {
        CLI_MODEL_OPTION(&s.shared),
        CLI_ADAPTER_OPTION(&s.shared),
        {"system", CLI_STRING, &s.system, "TEXT", "a system message"},
        CLI_CHAT_OPTIONS(&s.template),
        CLI_STOP_OPTION(&s.stops),
        CLI_SEED_OPTIONS(&s.shared),
        CLI_MATH_OPTION(&s.shared),
        CLI_SAMPLING_OPTIONS(&s.sampling),
        CLI_ENGINE_OPTIONS(&s.engine),
        CLI_MACHINE_OPTIONS(&s.shared),
        CLI_HELPER_OPTIONS(&s.shared),
        {0},
    };
    CLI_TRY(cli_parse(argc, argv, "--model MODEL [OPTION...]", options));

    conversation c = {.settings = &s};
    const int code = chat(&s, &c);
    cli_close_lines(&c.lines);
    json_decref(c.messages);
    free(c.prompt.items);
    iso_chat_close(c.chat);
    cli_close_inference(&c.inference);
    return code;
}
