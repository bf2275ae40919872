/* The part of Jinja that chat templates use, with the settings that transformers gives it.
 *
 * Every byte of every string carries a mark that says where it came from, and keeps it through slicing,
 * splitting and joining. So the rendered text tells users' words from the template's, and turn from turn. */
#ifndef ISO_FORMATS_TEMPLATE_JINJA_H
#define ISO_FORMATS_TEMPLATE_JINJA_H

#include <jansson.h>
#include <stdbool.h>
#include <stdint.h>
#include <time.h>

#include "isobit/status.h"

typedef uint32_t jinja_mark;

enum {
    JINJA_FROM_DATA = 1 << 30, /* the byte is part of a message, a tool or a row's own arguments */
    JINJA_GENERATED = 1 << 29, /* it was written inside {% generation %} */
    /* The rest is the number, from 1, of the message that holds the byte, or else of the one that a loop was
     * at when the template wrote it, or else 0. */
    JINJA_TURN = JINJA_GENERATED - 1,
};

typedef struct {
    const char *bytes;
    const jinja_mark *marks; /* NULL if all are 0 */
    size_t length;
} jinja_text;

enum { ISO_MAX_TEMPLATE_BYTES = 1 << 20 };

typedef struct iso_template iso_template;

/* `name` opens the messages of this call and of later renderings. */
iso_status iso_template_parse(const char *name, const char *source, size_t length, iso_template **parsed);
void iso_template_free(iso_template *parsed);

/* Any of the JSON values may be NULL. Later variables hide earlier ones. */
typedef struct {
    json_t *special_tokens, *arguments; /* objects of variables that are trusted like the template itself */
    json_t *row_arguments;              /* an object of variables that are data */
    json_t *tools;
    json_t *messages;
    bool add_generation_prompt;
    struct tm date;
} iso_template_input;

typedef struct {
    jinja_text text; /* with marks, unless it is empty */
    bool has_generation_blocks;
    struct jinja_block *memory;
} iso_rendering;

/* The rendering needs freeing after a failure too. Safe to call from several threads at once. */
iso_status iso_template_render(const iso_template *parsed, const iso_template_input *input,
                               iso_rendering *rendering);
void iso_rendering_free(iso_rendering *rendering);

#endif
