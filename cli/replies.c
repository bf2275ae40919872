#include "replies.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "output.h"

static int start_reply(const cli_replies *replies, int index)
{
    cli_reply *reply = &replies->items[index];
    const iso_tokenizer *tokenizer = replies->inference->tokenizer;
    iso_request request = replies->request;
    request.tag = request.choice = index;
    if (tokenizer)
        CLI_TRY(cli_check(iso_decoder_open(tokenizer, request.prompt,
                                           replies->is_answer ? 0 : request.prompt_length, true,
                                           &reply->decoder)));
    for (int i = 0; i < replies->stops->count; i++) {
        const char *stop = replies->stops->items[i];
        if (iso_decoder_add_stop(reply->decoder, stop, strlen(stop)))
            return cli_usage_error("--stop: %s", iso_error_message());
    }
    return cli_check(iso_engine_submit(replies->inference->engine, &request));
}

/* Replies are mostly far shorter than their limit, so the arrays double as they fill. */
static int make_room(cli_reply *reply)
{
    if (reply->count & (reply->count - 1))
        return 0;
    const size_t capacity = reply->count ? 2 * (size_t)reply->count : 1;
    int32_t *tokens = realloc(reply->tokens, capacity * sizeof *tokens);
    if (!tokens)
        return cli_no_memory();
    reply->tokens = tokens;
    float *logprobs = realloc(reply->logprobs, capacity * sizeof *logprobs);
    if (!logprobs)
        return cli_no_memory();
    reply->logprobs = logprobs;
    return 0;
}

static int add_token(cli_replies *replies, const iso_event *event)
{
    cli_reply *reply = &replies->items[event->tag];
    /* A pass that checks guesses may have gone on past a stop string. */
    if (reply->finish)
        return 0;
    CLI_TRY(cli_check_logprobs(&event->logprob, 1));
    CLI_TRY(make_room(reply));
    reply->tokens[reply->count] = event->id;
    reply->logprobs[reply->count++] = event->logprob;
    reply->finish = event->finish;
    if (!reply->decoder)
        return 0;
    if (event->finish != ISO_FINISH_STOP)
        CLI_TRY(cli_check(iso_decoder_push(reply->decoder, event->id, &reply->text)));
    if (event->finish)
        CLI_TRY(cli_check(iso_decoder_flush(reply->decoder, &reply->text)));
    if (iso_decoder_stopped(reply->decoder)) {
        reply->finish = ISO_FINISH_STOP;
        iso_engine_cancel(replies->inference->engine, event->tag);
    }
    return 0;
}

/* A terminal would obey a model's control characters. */
static void print_text(cli_reply *reply)
{
    const bool is_terminal = reply->printed < reply->text.count && isatty(STDOUT_FILENO);
    for (; reply->printed < reply->text.count; reply->printed++) {
        const unsigned char byte = reply->text.items[reply->printed];
        putchar(is_terminal && iscntrl(byte) && !isspace(byte) ? '?' : byte);
    }
}

static void print_ids(cli_reply *reply)
{
    for (; reply->printed < (size_t)reply->count; reply->printed++)
        printf("%s%d", reply->printed ? " " : "", reply->tokens[reply->printed]);
}

static int print_news(cli_replies *replies, bool over)
{
    for (; replies->print && replies->shown < replies->count; replies->shown++) {
        cli_reply *reply = &replies->items[replies->shown];
        (reply->decoder ? print_text : print_ids)(reply);
        if (!reply->finish && !over)
            break;
        putchar('\n');
    }
    return cli_finish_output(0);
}

static int step(cli_replies *replies)
{
    const iso_event *events;
    int count;
    CLI_TRY(cli_check(iso_engine_step(replies->inference->engine, &events, &count)));
    if (count)
        replies->last_token = cli_now();
    if (!replies->first_token)
        replies->first_token = replies->last_token;
    for (int i = 0; i < count; i++)
        CLI_TRY(add_token(replies, &events[i]));
    return print_news(replies, false);
}

static bool goes_on(const cli_replies *replies)
{
    const iso_engine_stats stats = iso_engine_describe(replies->inference->engine);
    return (stats.running || stats.waiting) && !(replies->interruption && *replies->interruption);
}

int cli_run_replies(cli_replies *replies)
{
    if (!(replies->items = calloc(replies->count, sizeof *replies->items)))
        return cli_no_memory();
    for (int i = 0; i < replies->count; i++)
        CLI_TRY(start_reply(replies, i));
    replies->started = cli_now();
    while (goes_on(replies))
        CLI_TRY(step(replies));
    for (int i = 0; i < replies->count; i++)
        iso_engine_cancel(replies->inference->engine, i);
    return print_news(replies, true);
}

void cli_free_replies(cli_replies *replies)
{
    for (int i = 0; replies->items && i < replies->count; i++) {
        cli_reply *reply = &replies->items[i];
        iso_decoder_close(reply->decoder);
        free(reply->text.items);
        free(reply->tokens);
        free(reply->logprobs);
    }
    free(replies->items);
}
