#include "formats/template/jinja.h"

#include <string.h>

#include "base/error.h"
#include "formats/template/syntax.h"

/* It lives in its own blocks. */
struct iso_template {
    const char *name;
    const jinja_node *body;
    struct jinja_block *blocks;
};

typedef struct {
    jinja_text source;
    iso_template *parsed;
} parse_job;

typedef struct {
    const iso_template *parsed;
    const iso_template_input *input;
    jinja_writer out;
} render_job;

static void parse(jinja *j, void *argument)
{
    parse_job *job = argument;
    iso_template *parsed = iso_jinja_allocate(j, 1, sizeof *parsed);
    parsed->name = iso_jinja_enlarge(j, j->name, strlen(j->name), strlen(j->name) + 1, 1);
    parsed->body = iso_jinja_parse(j, job->source);
    parsed->blocks = j->blocks;
    job->parsed = parsed;
}

iso_status iso_template_parse(const char *name, const char *source, size_t length, iso_template **parsed)
{
    *parsed = NULL;
    if (length > ISO_MAX_TEMPLATE_BYTES)
        return iso_fail(ISO_INVALID, "%s: a chat template cannot be over %d MiB", name,
                        ISO_MAX_TEMPLATE_BYTES >> 20);
    jinja j = {.name = name, .line = 1};
    parse_job job = {.source = {source, NULL, length}};
    const iso_status status = iso_jinja_guard(&j, parse, &job);
    if (status)
        iso_jinja_free_blocks(j.blocks);
    *parsed = job.parsed;
    return status;
}

void iso_template_free(iso_template *parsed)
{
    if (parsed)
        iso_jinja_free_blocks(parsed->blocks);
}

static void define(jinja *j, jinja_scope *scope, const char *name, jinja_value value)
{
    iso_jinja_set(j, &scope->variables, jinja_string(iso_jinja_text(name)), value);
}

static void define_all(jinja *j, jinja_scope *scope, json_t *variables, jinja_mark mark)
{
    for (void *at = json_object_iter(variables); at; at = json_object_iter_next(variables, at))
        define(j, scope, json_object_iter_key(at), iso_jinja_from_json(j, json_object_iter_value(at), mark));
}

static jinja_value convert_messages(jinja *j, json_t *messages)
{
    const jinja_value list = iso_jinja_container(j, JINJA_LIST);
    for (jinja_mark turn = 1; turn <= json_array_size(messages); turn++) {
        const jinja_value message =
            iso_jinja_from_json(j, json_array_get(messages, turn - 1), JINJA_FROM_DATA | turn);
        if (message.kind == JINJA_DICT) {
            /* A role is one of a few known words, and templates build special tokens such as <|user|> from
             * it. */
            jinja_value *role = iso_jinja_lookup(j, message.list, jinja_string(iso_jinja_text("role")));
            if (role && role->kind == JINJA_STRING)
                role->text.marks = NULL;
            message.list->turn = turn;
        }
        iso_jinja_push(j, list.list, message);
    }
    return list;
}

static void render(jinja *j, void *argument)
{
    render_job *job = argument;
    const iso_template_input *input = job->input;
    jinja_scope *scope = iso_jinja_scope(j, NULL);
    define(j, scope, "tools", JINJA_VALUE(NONE));
    define(j, scope, "documents", JINJA_VALUE(NONE));
    define_all(j, scope, input->special_tokens, 0);
    define_all(j, scope, input->arguments, 0);
    define_all(j, scope, input->row_arguments, JINJA_FROM_DATA);
    if (input->tools)
        define(j, scope, "tools", iso_jinja_from_json(j, input->tools, JINJA_FROM_DATA));
    define(j, scope, "messages", convert_messages(j, input->messages));
    define(j, scope, "add_generation_prompt", jinja_boolean(input->add_generation_prompt));
    iso_jinja_execute(j, job->parsed->body, scope, &job->out);
}

iso_status iso_template_render(const iso_template *parsed, const iso_template_input *input,
                               iso_rendering *rendering)
{
    jinja j = {.name = parsed->name, .line = 1, .date = &input->date};
    render_job job = {parsed, input};
    const iso_status status = iso_jinja_guard(&j, render, &job);
    *rendering = (iso_rendering){iso_jinja_written(&job.out), j.has_generation_blocks, j.blocks};
    return status;
}

void iso_rendering_free(iso_rendering *rendering)
{
    iso_jinja_free_blocks(rendering->memory);
    *rendering = (iso_rendering){0};
}
