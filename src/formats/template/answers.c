/* Which bytes of a rendered conversation the model should learn to write.
 *
 * An answer is all that the template wrote for an assistant's message, less the opening that a generation
 * prompt would supply. The marks say which bytes those are, so it does not matter that a template may lay out
 * a turn differently once others follow it. */
#include <stdlib.h>
#include <string.h>

#include "base/error.h"
#include "formats/template/conversation.h"
#include "formats/template/text.h"

static size_t turn_at(jinja_text text, size_t at)
{
    return text.marks[at] & JINJA_TURN;
}

static size_t first_byte_of(jinja_text text, size_t turn)
{
    size_t at = 0;
    while (at < text.length && turn_at(text, at) != turn)
        at++;
    return at;
}

/* Where the text that follows all turns starts. */
static size_t end_of_turns(jinja_text text)
{
    size_t at = text.length;
    while (at && !turn_at(text, at - 1))
        at--;
    return at;
}

/* Renders the prompt of the first answer that has one, and finds the generation prompt in it. */
static iso_status render_opening(const iso_chat *chat, const iso_conversation *conversation, jinja_text whole,
                                 iso_rendering *prompt, jinja_text *opening)
{
    const size_t count = json_array_size(conversation->messages);
    size_t before = 1;
    while (before < count && !iso_is_answer(json_array_get(conversation->messages, before)))
        before++;
    iso_conversation shorter = *conversation;
    shorter.messages = before < count ? json_array() : json_pack("[{ss ss}]", "role", "user", "content", "?");
    bool no_memory = !shorter.messages;
    for (size_t i = 0; before < count && i < before; i++)
        no_memory |= json_array_append(shorter.messages, json_array_get(conversation->messages, i)) != 0;
    const iso_status status = no_memory ? iso_no_memory() : iso_chat_render(chat, &shorter, true, prompt);
    json_decref(shorter.messages);
    ISO_TRY(status);
    /* Some templates write the generation prompt inside their loop, where it counts as part of the last turn.
     */
    size_t start = first_byte_of(whole, before + 1);
    if (start > prompt->text.length || memcmp(whole.bytes, prompt->text.bytes, start) != 0)
        start = end_of_turns(prompt->text);
    *opening = iso_jinja_part(prompt->text, start, prompt->text.length);
    return ISO_OK;
}

static void mark_turns(jinja_text text, jinja_text opening, const bool *trained, uint8_t *is_target)
{
    size_t turn = 0, matched = 0;
    for (size_t at = 0; at < text.length; at++) {
        if (turn_at(text, at) > turn) {
            turn = turn_at(text, at);
            matched = 0;
        }
        const bool opens = matched < opening.length && text.bytes[at] == opening.bytes[matched] &&
                           !(text.marks[at] & JINJA_FROM_DATA);
        matched = opens ? matched + 1 : opening.length;
        is_target[at] = !opens && turn_at(text, at) && trained[turn_at(text, at) - 1];
    }
}

/* A template that reaches messages by index, or through copies, writes their end tokens outside any turn. */
static iso_status check_turns(jinja_text text, const bool *trained, size_t count)
{
    enum { WRITTEN = 1, FRAMED = 2, LOOSE_END = 4 };
    uint8_t *seen = calloc(count + 1, 1);
    if (!seen)
        return iso_no_memory();
    for (size_t at = 0; at < text.length; at++)
        seen[turn_at(text, at)] |= WRITTEN | (text.marks[at] & JINJA_FROM_DATA ? 0 : FRAMED) |
                                   (at + 1 < text.length && !turn_at(text, at + 1) ? LOOSE_END : 0);
    size_t turn = 1;
    while (turn <= count && (!trained[turn - 1] || seen[turn] == WRITTEN || (seen[turn] & FRAMED)))
        turn++;
    free(seen);
    if (turn > count)
        return ISO_OK;
    return iso_fail(ISO_UNSUPPORTED,
                    "no loop over the messages in the chat template writes message %zu, so its "
                    "tokens cannot be found; put {%% generation %%} around answers, or pass --loss-on all",
                    turn);
}

/* After its loop, a template may close the last answer, or open a new one whether or not it is asked to. */
static void mark_tail(jinja_text text, jinja_text opening, size_t last_turn, uint8_t *is_target)
{
    const size_t tail = end_of_turns(text);
    const bool last_has_opening = !is_target[first_byte_of(text, last_turn)];
    if (!last_has_opening || !iso_jinja_same_text(iso_jinja_part(text, tail, text.length), opening))
        memset(is_target + tail, true, text.length - tail);
}

iso_status iso_mark_answers(const iso_chat *chat, const iso_conversation *conversation,
                            const iso_rendering *rendering, const bool *trained, uint8_t *is_target)
{
    const jinja_text text = rendering->text;
    const size_t count = json_array_size(conversation->messages);
    if (!memchr(trained, true, count))
        return ISO_OK;
    if (rendering->has_generation_blocks) {
        for (size_t at = 0; at < text.length; at++)
            is_target[at] =
                (text.marks[at] & JINJA_GENERATED) && (!turn_at(text, at) || trained[turn_at(text, at) - 1]);
        return ISO_OK;
    }
    ISO_TRY(check_turns(text, trained, count));
    iso_rendering prompt = {0};
    jinja_text opening;
    const iso_status status = render_opening(chat, conversation, text, &prompt, &opening);
    if (!status)
        mark_turns(text, opening, trained, is_target);
    if (!status && trained[count - 1])
        mark_tail(text, opening, count, is_target);
    iso_rendering_free(&prompt);
    return status;
}
