/* A template's tokens and tree. */
#ifndef ISO_FORMATS_TEMPLATE_SYNTAX_H
#define ISO_FORMATS_TEMPLATE_SYNTAX_H

#include "formats/template/value.h"

typedef enum {
    TOKEN_END,
    TOKEN_TEXT,
    TOKEN_OPEN_PRINT,
    TOKEN_OPEN_TAG,
    TOKEN_CLOSE,
    TOKEN_NAME,
    TOKEN_SYMBOL,
    TOKEN_CONSTANT,
} jinja_token_kind;

typedef struct {
    jinja_token_kind kind;
    int line;
    jinja_text spelling;
    jinja_value constant;
} jinja_token;

/* Beside each kind are the fields that it uses. `items` and `body` are chains linked by `next`. */
typedef enum {
    NODE_CONSTANT,  /* value */
    NODE_NAME,      /* name */
    NODE_CONTAINER, /* value.kind, items: a dict's keys and values come in turn */
    NODE_ATTRIBUTE, /* subject.name */
    NODE_ITEM,      /* subject[other] */
    NODE_SLICE,     /* subject[items], of which there are three */
    NODE_CALL,      /* subject(items) */
    NODE_FILTER,    /* subject | name(items) */
    NODE_TEST,      /* subject is name(items) */
    NODE_KEYWORD,   /* name=subject, as an argument or a parameter */
    NODE_NOT,       /* not subject */
    NODE_AND,       /* subject and other */
    NODE_OR,        /* subject or other */
    NODE_OPERATOR,  /* subject name other */
    NODE_CHOICE,    /* subject if condition else other */
    NODE_CAPTURE,   /* the text that body writes */

    NODE_PRINT,      /* subject */
    NODE_IF,         /* if condition: body, else: other */
    NODE_FOR,        /* for target in subject if condition: body, else: other */
    NODE_SET,        /* target = subject */
    NODE_MACRO,      /* name(items): body */
    NODE_GENERATION, /* subject */
    NODE_BREAK,
    NODE_CONTINUE,
} jinja_node_kind;

typedef struct jinja_node {
    jinja_node_kind kind;
    int line;
    jinja_text name;
    jinja_value value;
    struct jinja_node *subject, *other, *condition, *target, *items, *body, *next;
} jinja_node;

typedef struct {
    jinja *j;
    const jinja_token *token; /* the next one */
    bool in_loop;
} jinja_parser;

/* ---- lexer.c ---- */

/* The tokens end with TOKEN_END, and do not refer to `source`. */
const jinja_token *iso_jinja_lex(jinja *j, jinja_text source);

/* ---- parse_expression.c ---- */

__attribute__((returns_nonnull)) jinja_node *iso_jinja_node(jinja_parser *p, jinja_node_kind kind,
                                                            jinja_node *subject);

/* These take the next token if it is the given name or symbol. */
bool iso_jinja_accept(jinja_parser *p, const char *spelling);
void iso_jinja_expect(jinja_parser *p, const char *spelling);
jinja_text iso_jinja_expect_name(jinja_parser *p);
__attribute__((noreturn)) void iso_jinja_unexpected(jinja_parser *p, const char *wanted);

/* One expression, or a tuple without parentheses. In a loop's header, `if` does not start a choice. */
jinja_node *iso_jinja_parse_expression(jinja_parser *p, bool allow_choice);
jinja_node *iso_jinja_parse_filter(jinja_parser *p, jinja_node *subject);

/* What follows an opening parenthesis, up to and including the closing one. */
jinja_node *iso_jinja_parse_arguments(jinja_parser *p);

/* ---- parse_statement.c ---- */

const jinja_node *iso_jinja_parse(jinja *j, jinja_text source);

/* ---- evaluate.c and execute.c ---- */

typedef struct jinja_scope {
    jinja_list variables; /* a dict */
    struct jinja_scope *outer;
} jinja_scope;

typedef enum { FLOW_ON, FLOW_BREAK, FLOW_CONTINUE } jinja_flow;

jinja_scope *iso_jinja_scope(jinja *j, jinja_scope *outer);
jinja_value iso_jinja_evaluate(jinja *j, const jinja_node *node, jinja_scope *scope);
jinja_flow iso_jinja_execute(jinja *j, const jinja_node *body, jinja_scope *scope, jinja_writer *out);

#endif
