/* Which sequences take part in a pass. The oldest go first, and the youngest give way. */
#include <stdlib.h>

#include "infer/engine.h"

/* Reading the weights is what a pass of so few rows costs, so guesses ride along almost free. */
enum { CHEAP_ROWS = ISO_MAX_DRAFT + 1 };

/* What is left of a pass. */
typedef struct {
    int rows, table_size;
} room;

void iso_drop_sequence(iso_engine *e, iso_sequence *s)
{
    iso_queue *queue = s->runs ? &e->running : &e->waiting;
    TAILQ_REMOVE(queue, s, in_queue);
    LIST_REMOVE(s, by_tag);
    --*(s->runs ? &e->stats.running : &e->stats.waiting);
    iso_pages_release(&e->pages, &s->pages);
    free(s->pages.table.items);
    free(s->ids.items);
    free(s);
}

/* It keeps its tokens, and computes their keys again when its turn comes. */
static void send_back_youngest(iso_engine *e)
{
    iso_sequence *s = TAILQ_LAST(&e->running, iso_queue);
    TAILQ_REMOVE(&e->running, s, in_queue);
    TAILQ_INSERT_HEAD(&e->waiting, s, in_queue);
    s->runs = false;
    e->stats.running--, e->stats.waiting++;
    iso_pages_release(&e->pages, &s->pages);
}

void iso_drop_all(iso_engine *e)
{
    while (e->stats.running)
        send_back_youngest(e);
    for (iso_sequence *s = TAILQ_FIRST(&e->waiting), *next; s; s = next) {
        next = TAILQ_NEXT(s, in_queue);
        iso_drop_sequence(e, s);
    }
}

void iso_heed_updates(iso_engine *e)
{
    if (!iso_runner_is_stale(&e->runner))
        return;
    while (e->stats.running)
        send_back_youngest(e);
    iso_pages_forget(&e->pages);
}

void iso_offer_prefix(iso_engine *e, iso_sequence *s, int length)
{
    /* A text that is only scored will hardly be continued, and would push out what is. */
    if (!s->request.max_tokens)
        length = ISO_MIN(length, s->request.score_from);
    if (!e->options.no_prefix_reuse)
        iso_pages_offer(&e->pages, &s->pages, s->ids.items, length);
}

/* How many of its ids must go through the model. Nothing is asked of its very last token. */
static int known_end(const iso_sequence *s)
{
    return s->next < s->end ? ISO_MIN((int)s->ids.count, s->end - 1) : 0;
}

static bool is_decoding(const iso_sequence *s)
{
    return s->cached + 1 == (int)s->ids.count && s->next < s->end;
}

/* Gives each running sequence a page for its newest token. The cache holds the oldest at any length. */
static iso_status make_room(iso_engine *e)
{
    for (iso_sequence *s = TAILQ_FIRST(&e->running); s; s = TAILQ_NEXT(s, in_queue)) {
        while (iso_pages_missing(&s->pages, known_end(s)) > e->pages.idle_count) {
            const bool itself = !TAILQ_NEXT(s, in_queue);
            send_back_youngest(e);
            e->stats.preemptions++;
            if (itself)
                return ISO_OK;
        }
        ISO_TRY(iso_pages_take(&e->pages, &s->pages, known_end(s)));
    }
    return ISO_OK;
}

/* A pass has the adapter on or off. If both are wanted, they take turns. */
static void choose_variant(iso_engine *e)
{
    const iso_sequence *s = TAILQ_FIRST(&e->waiting);
    bool other = s && e->stats.running < e->options.sequences && s->pages.variant != e->without_adapter;
    TAILQ_FOREACH (s, &e->running, in_queue)
        other |= s->pages.variant != e->without_adapter;
    e->without_adapter ^= other;
}

/* Adds as much of the sequence as fits, and up to `most_guesses` after it. */
static iso_status add_piece(iso_engine *e, iso_sequence *s, int most_guesses, room *left)
{
    const int rows = left->rows - s->draft_lags, end = ISO_MIN(known_end(s), s->cached + rows);
    const int64_t paged = ((int64_t)s->pages.table.count + e->pages.idle_count) * ISO_RUN;
    most_guesses = ISO_MIN(most_guesses, ISO_MIN(s->end - 1 - end, s->cached + rows - end));
    most_guesses = ISO_MAX(0, (int)ISO_MIN(most_guesses, paged - end));
    if (rows < 1 || ISO_CEIL_DIV(end + most_guesses, ISO_RUN) > left->table_size)
        return ISO_OK;
    ISO_TRY(iso_reserve(&s->ids, (size_t)most_guesses + 1));
    s->guesses = most_guesses ? iso_propose(e, s, most_guesses) : 0;
    const int last = end + s->guesses;
    ISO_TRY(iso_pages_take(&e->pages, &s->pages, last));
    /* Offered before they are filled, so that the choices of one prompt share it from their first pass. */
    iso_offer_prefix(e, s, end);
    s->request.prompt = s->ids.items;
    e->members[e->member_count] = s;
    e->pieces[e->member_count++] = (iso_piece){&s->request, s->ids.items,     s->pages.table.items,
                                               s->cached,   last - s->cached, ISO_MAX(0, last + 1 - s->next)};
    left->rows -= last - s->cached + s->draft_lags;
    left->table_size -= ISO_CEIL_DIV(last, ISO_RUN);
    return ISO_OK;
}

/* Starts the oldest waiting sequence, if the cache holds it and a further page for each that runs. */
static iso_status admit(iso_engine *e, iso_sequence *s, bool *admitted)
{
    const int end = known_end(s);
    ISO_TRY(iso_pages_reuse(&e->pages, &s->pages, s->ids.items, ISO_MIN(end, s->next - 1)));
    *admitted = iso_pages_missing(&s->pages, end) + e->stats.running <= e->pages.idle_count;
    if (!*admitted) {
        iso_pages_release(&e->pages, &s->pages);
        return ISO_OK;
    }
    TAILQ_REMOVE(&e->waiting, s, in_queue);
    TAILQ_INSERT_TAIL(&e->running, s, in_queue);
    s->runs = true;
    e->stats.running++, e->stats.waiting--;
    s->cached = s->pages.named * ISO_RUN;
    s->draft_lags = false;
    if (!s->started) {
        s->started = true;
        e->stats.prompt_tokens += s->request.prompt_length;
        e->stats.reused_tokens += s->reused = s->cached;
    }
    return iso_pages_take(&e->pages, &s->pages, end);
}

static iso_status add_decoders(iso_engine *e, room *left)
{
    int spare = CHEAP_ROWS - e->stats.running;
    iso_sequence *s;
    TAILQ_FOREACH (s, &e->running, in_queue) {
        s->guesses = 0;
        if (s->pages.variant == e->without_adapter && is_decoding(s))
            ISO_TRY(add_piece(e, s, ISO_MIN(spare, e->options.draft_tokens), left));
        spare -= s->guesses;
    }
    return ISO_OK;
}

iso_status iso_schedule(iso_engine *e)
{
    room left = {e->runner.capacity.rows, e->runner.capacity.table_size};
    e->member_count = 0;
    ISO_TRY(make_room(e));
    choose_variant(e);
    ISO_TRY(add_decoders(e, &left));
    if (e->member_count)
        left.rows -= ISO_MAX(0, e->runner.capacity.rows - e->rows_beside_streams);
    iso_sequence *s;
    TAILQ_FOREACH (s, &e->running, in_queue)
        if (s->pages.variant == e->without_adapter && !is_decoding(s))
            ISO_TRY(add_piece(e, s, 0, &left));
    while (left.rows > 0 && e->stats.running < e->options.sequences && (s = TAILQ_FIRST(&e->waiting)) &&
           s->pages.variant == e->without_adapter) {
        bool admitted;
        ISO_TRY(admit(e, s, &admitted));
        if (!admitted)
            break;
        ISO_TRY(add_piece(e, s, 0, &left));
    }
    return ISO_OK;
}
