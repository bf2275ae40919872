/* Speculation. A guess counts only if it equals the token that the model itself draws at its position, so
 * nothing here can change a result. */
#include "infer/engine.h"

enum { SHORTEST_MATCH = 2, MOST_MISSES = 6 };

/* Guesses that the text goes on as it did after the longest, and then the latest, earlier match of its end.
 * A longer match earns more guesses, and each miss asks for a longer one. */
static int look_up(iso_sequence *s, int most)
{
    int32_t *ids = s->ids.items;
    const int length = (int)s->ids.count, shortest = SHORTEST_MATCH + s->misses;
    const int enough = ISO_MAX(shortest, most);
    int best = 0, from = 0;
    for (int at = length - 1; at > best && best < enough; at--) {
        int match = 0;
        while (match < ISO_MIN(at, enough) && ids[at - 1 - match] == ids[length - 1 - match])
            match++;
        if (match > best)
            best = match, from = at;
    }
    const int count = best < shortest ? 0 : ISO_MIN(most, best + s->last_hits);
    for (int i = 0; i < count; i++)
        ids[length + i] = ids[from + i];
    return count;
}

int iso_propose(const iso_engine *e, iso_sequence *s, int most)
{
    if (!e->options.draft)
        return look_up(s, most);
    /* Each guess costs a pass of the draft model, so one that keeps missing is tried ever more rarely. */
    if (s->misses > 2 && s->ids.count % (1u << (s->misses - 2)))
        return 0;
    return ISO_MIN(most, s->misses ? 1 : s->last_hits + 2);
}

/* Round 0 takes in the known ids. Each round asks for one guess, and the next takes that in. */
static iso_piece draft_piece(const iso_piece *piece, const iso_sequence *s, int round)
{
    iso_piece part = *piece;
    const int known = piece->count - s->guesses;
    part.asked = round < s->guesses;
    part.position += round ? known + round - 1 : -s->draft_lags;
    part.count = round ? part.asked : known + s->draft_lags;
    return part;
}

iso_status iso_run_draft(iso_engine *e)
{
    for (int round = 0, asked = 1; asked; round++) {
        for (int i = 0; i < e->member_count; i++)
            e->draft_pieces[i] = draft_piece(&e->pieces[i], e->members[i], round);
        ISO_TRY(iso_runner_run(&e->draft, e->draft_pieces, e->member_count, false));
        asked = 0;
        for (int i = 0; i < e->member_count; i++) {
            iso_sequence *s = e->members[i];
            if (!e->draft_pieces[i].asked)
                continue;
            iso_event guess;
            iso_runner_answer(&e->draft, asked++, &s->request, &guess);
            s->ids.items[s->ids.count + round] = guess.id;
        }
    }
    return ISO_OK;
}

void iso_grade_guesses(iso_engine *e, iso_sequence *s, int hits)
{
    s->draft_lags = e->options.draft && s->guesses && hits == s->guesses;
    if (!s->guesses)
        return;
    s->misses = hits ? 0 : ISO_MIN(MOST_MISSES, s->misses + 1);
    s->last_hits = hits;
    e->stats.drafted_tokens += s->guesses;
    e->stats.accepted_tokens += hits;
}
