/* Text, {{ prints }} and {% tags %}. */
#include "formats/template/syntax.h"

static jinja_node *parse_body(jinja_parser *p);

static void expect_close(jinja_parser *p)
{
    if (p->token->kind != TOKEN_CLOSE)
        iso_jinja_unexpected(p, "the tag's end");
    p->token++;
}

static bool accept_tag(jinja_parser *p, const char *name)
{
    if (p->token->kind != TOKEN_OPEN_TAG || !iso_jinja_text_is(p->token[1].spelling, name))
        return false;
    p->token += 2;
    return true;
}

static void expect_end(jinja_parser *p, const jinja_node *opened, const char *name)
{
    if (!accept_tag(p, name)) {
        p->j->line = opened->line;
        iso_jinja_fail(p->j, "this block has no {%% %s %%} by line %d", name, p->token->line);
    }
    expect_close(p);
}

/* The rest of a tag, and what it holds. */
static jinja_node *parse_block(jinja_parser *p, bool in_loop)
{
    const bool outer = p->in_loop;
    iso_jinja_accept(p, ":");
    expect_close(p);
    p->in_loop = in_loop;
    jinja_node *body = parse_body(p);
    p->in_loop = outer;
    return body;
}

/* A name, a namespace's attribute, or a tuple of those. */
static jinja_node *parse_target(jinja_parser *p)
{
    jinja_node *tuple = iso_jinja_node(p, NODE_CONTAINER, NULL), **link = &tuple->items;
    iso_jinja_enter(p->j);
    do {
        if (iso_jinja_accept(p, "(")) {
            *link = parse_target(p);
            iso_jinja_expect(p, ")");
        } else {
            *link = iso_jinja_node(p, NODE_NAME, NULL);
            (*link)->name = iso_jinja_expect_name(p);
        }
        if (iso_jinja_accept(p, ".")) {
            *link = iso_jinja_node(p, NODE_ATTRIBUTE, *link);
            (*link)->name = iso_jinja_expect_name(p);
        }
        link = &(*link)->next;
    } while (iso_jinja_accept(p, ","));
    iso_jinja_leave(p->j);
    return tuple->items->next ? tuple : tuple->items;
}

static jinja_node *parse_if(jinja_parser *p)
{
    jinja_node *first = NULL, **link = &first;
    do {
        *link = iso_jinja_node(p, NODE_IF, NULL);
        (*link)->condition = iso_jinja_parse_expression(p, false);
        (*link)->body = parse_block(p, p->in_loop);
        link = &(*link)->other;
    } while (accept_tag(p, "elif"));
    if (accept_tag(p, "else"))
        *link = parse_block(p, p->in_loop);
    expect_end(p, first, "endif");
    return first;
}

static jinja_node *parse_for(jinja_parser *p)
{
    jinja_node *node = iso_jinja_node(p, NODE_FOR, NULL);
    node->target = parse_target(p);
    iso_jinja_expect(p, "in");
    node->subject = iso_jinja_parse_expression(p, false);
    if (iso_jinja_accept(p, "if"))
        node->condition = iso_jinja_parse_expression(p, true);
    if (iso_jinja_accept(p, "recursive"))
        iso_jinja_refuse(p->j, "a %s loop", "recursive");
    node->body = parse_block(p, true);
    if (accept_tag(p, "else"))
        node->other = parse_block(p, p->in_loop);
    expect_end(p, node, "endfor");
    return node;
}

/* The text of a block, after the filters in its opening tag. */
static jinja_node *parse_capture(jinja_parser *p, bool has_filter, const char *end)
{
    jinja_node *capture = iso_jinja_node(p, NODE_CAPTURE, NULL), *filtered = capture;
    for (; has_filter; has_filter = iso_jinja_accept(p, "|"))
        filtered = iso_jinja_parse_filter(p, filtered);
    capture->body = parse_block(p, false);
    expect_end(p, capture, end);
    return filtered;
}

static jinja_node *parse_set(jinja_parser *p)
{
    jinja_node *node = iso_jinja_node(p, NODE_SET, NULL);
    node->target = parse_target(p);
    if (iso_jinja_accept(p, "=")) {
        node->subject = iso_jinja_parse_expression(p, true);
        expect_close(p);
    } else {
        node->subject = parse_capture(p, iso_jinja_accept(p, "|"), "endset");
    }
    return node;
}

static jinja_node *parse_macro(jinja_parser *p)
{
    jinja_node *node = iso_jinja_node(p, NODE_MACRO, NULL);
    node->name = iso_jinja_expect_name(p);
    iso_jinja_expect(p, "(");
    node->items = iso_jinja_parse_arguments(p);
    for (const jinja_node *parameter = node->items; parameter; parameter = parameter->next)
        if (parameter->kind != NODE_NAME && parameter->kind != NODE_KEYWORD)
            iso_jinja_fail(p->j, "a macro's parameters must be names");
    node->body = parse_block(p, false);
    expect_end(p, node, "endmacro");
    return node;
}

static jinja_node *parse_jump(jinja_parser *p, jinja_node_kind kind)
{
    jinja_node *node = iso_jinja_node(p, kind, NULL);
    if (!p->in_loop)
        iso_jinja_fail(p->j, "break and continue must be directly inside a loop");
    expect_close(p);
    return node;
}

/* NULL for a tag that continues or ends a block. */
static jinja_node *parse_tag(jinja_parser *p)
{
    if (accept_tag(p, "if"))
        return parse_if(p);
    if (accept_tag(p, "for"))
        return parse_for(p);
    if (accept_tag(p, "set"))
        return parse_set(p);
    if (accept_tag(p, "macro"))
        return parse_macro(p);
    if (accept_tag(p, "filter"))
        return iso_jinja_node(p, NODE_PRINT, parse_capture(p, true, "endfilter"));
    if (accept_tag(p, "break"))
        return parse_jump(p, NODE_BREAK);
    if (accept_tag(p, "continue"))
        return parse_jump(p, NODE_CONTINUE);
    if (accept_tag(p, "generation"))
        return iso_jinja_node(p, NODE_GENERATION, parse_capture(p, false, "endgeneration"));
    const jinja_text name = p->token[1].spelling;
    if (iso_jinja_text_is(name, "else") || iso_jinja_text_is(name, "elif") ||
        !iso_jinja_find(p->j, name, iso_jinja_text("end"), 0))
        return NULL;
    p->j->line = p->token->line;
    iso_jinja_refuse(p->j, "the tag '%.*s'", JINJA_SHOW(name));
}

static jinja_node *parse_statement(jinja_parser *p)
{
    if (p->token->kind == TOKEN_END)
        return NULL;
    if (p->token->kind == TOKEN_OPEN_TAG)
        return parse_tag(p);
    jinja_node *print = iso_jinja_node(p, NODE_PRINT, NULL);
    if (p->token++->kind == TOKEN_TEXT) {
        print->subject = iso_jinja_node(p, NODE_CONSTANT, NULL);
        print->subject->value = jinja_string(p->token[-1].spelling);
    } else {
        print->subject = iso_jinja_parse_expression(p, true);
        expect_close(p);
    }
    return print;
}

static jinja_node *parse_body(jinja_parser *p)
{
    jinja_node *first = NULL;
    iso_jinja_enter(p->j);
    for (jinja_node **link = &first; (*link = parse_statement(p));)
        link = &(*link)->next;
    iso_jinja_leave(p->j);
    return first;
}

const jinja_node *iso_jinja_parse(jinja *j, jinja_text source)
{
    jinja_parser p = {j, iso_jinja_lex(j, source)};
    const jinja_node *body = parse_body(&p);
    if (p.token->kind != TOKEN_END) {
        j->line = p.token->line;
        iso_jinja_fail(j, "{%% %.*s %%} belongs to no open block", JINJA_SHOW(p.token[1].spelling));
    }
    return body;
}
