/* Expressions, with Jinja's precedence: filters bind tighter than any operator, and ~ tighter than +. */
#include "base/array.h"
#include "formats/template/syntax.h"

static jinja_node *parse_choice(jinja_parser *p);

jinja_node *iso_jinja_node(jinja_parser *p, jinja_node_kind kind, jinja_node *subject)
{
    jinja_node *node = iso_jinja_allocate(p->j, 1, sizeof *node);
    *node = (jinja_node){.kind = kind, .line = p->token->line, .subject = subject};
    p->j->line = node->line;
    return node;
}

static bool is(const jinja_token *token, const char *spelling)
{
    return (token->kind == TOKEN_NAME || token->kind == TOKEN_SYMBOL) &&
           iso_jinja_text_is(token->spelling, spelling);
}

bool iso_jinja_accept(jinja_parser *p, const char *spelling)
{
    const bool found = is(p->token, spelling);
    p->token += found;
    return found;
}

void iso_jinja_unexpected(jinja_parser *p, const char *wanted)
{
    p->j->line = p->token->line;
    iso_jinja_fail(p->j, "expected %s, not '%.*s'", wanted, JINJA_SHOW(p->token->spelling));
}

void iso_jinja_expect(jinja_parser *p, const char *spelling)
{
    if (!iso_jinja_accept(p, spelling))
        iso_jinja_unexpected(p, spelling);
}

jinja_text iso_jinja_expect_name(jinja_parser *p)
{
    if (p->token->kind != TOKEN_NAME)
        iso_jinja_unexpected(p, "a name");
    return p->token++->spelling;
}

static jinja_node *constant(jinja_parser *p, jinja_value value)
{
    jinja_node *node = iso_jinja_node(p, NODE_CONSTANT, NULL);
    node->value = value;
    return node;
}

static jinja_node *operator_node(jinja_parser *p, const char *symbol, jinja_node *left, jinja_node *right)
{
    jinja_node *node = iso_jinja_node(p, NODE_OPERATOR, left);
    node->name = iso_jinja_text(symbol);
    node->other = right;
    return node;
}

typedef enum { PLAIN_ITEMS, PAIRS, ARGUMENTS } item_form;

static jinja_node *parse_items(jinja_parser *p, const char *close, item_form form)
{
    jinja_node *first = NULL, **link = &first;
    while (!iso_jinja_accept(p, close)) {
        if (form == ARGUMENTS && p->token->kind == TOKEN_NAME && is(p->token + 1, "=")) {
            *link = iso_jinja_node(p, NODE_KEYWORD, NULL);
            (*link)->name = p->token->spelling;
            p->token += 2;
            (*link)->subject = parse_choice(p);
        } else {
            *link = parse_choice(p);
        }
        link = &(*link)->next;
        if (form == PAIRS) {
            iso_jinja_expect(p, ":");
            *link = parse_choice(p);
            link = &(*link)->next;
        }
        if (!iso_jinja_accept(p, ",") && !is(p->token, close))
            iso_jinja_unexpected(p, close);
    }
    return first;
}

jinja_node *iso_jinja_parse_arguments(jinja_parser *p)
{
    return parse_items(p, ")", ARGUMENTS);
}

static jinja_node *container(jinja_parser *p, jinja_kind kind, jinja_node *items)
{
    jinja_node *node = iso_jinja_node(p, NODE_CONTAINER, NULL);
    node->value.kind = kind;
    node->items = items;
    return node;
}

/* Strings that stand side by side are one string. */
static jinja_node *parse_constant(jinja_parser *p)
{
    if (p->token->constant.kind != JINJA_STRING)
        return constant(p, p->token++->constant);
    jinja_writer out = {0};
    while (p->token->constant.kind == JINJA_STRING)
        iso_jinja_write(p->j, &out, p->token++->constant.text);
    return constant(p, jinja_string(((jinja_text){iso_jinja_written(&out).bytes, NULL, out.length})));
}

static jinja_node *parse_primary(jinja_parser *p)
{
    if (p->token->kind == TOKEN_CONSTANT)
        return parse_constant(p);
    if (iso_jinja_accept(p, "true") || iso_jinja_accept(p, "True"))
        return constant(p, jinja_boolean(true));
    if (iso_jinja_accept(p, "false") || iso_jinja_accept(p, "False"))
        return constant(p, jinja_boolean(false));
    if (iso_jinja_accept(p, "none") || iso_jinja_accept(p, "None"))
        return constant(p, JINJA_VALUE(NONE));
    if (iso_jinja_accept(p, "["))
        return container(p, JINJA_LIST, parse_items(p, "]", PLAIN_ITEMS));
    if (iso_jinja_accept(p, "{"))
        return container(p, JINJA_DICT, parse_items(p, "}", PAIRS));
    if (iso_jinja_accept(p, "(")) {
        jinja_node *inside =
            is(p->token, ")") ? container(p, JINJA_TUPLE, NULL) : iso_jinja_parse_expression(p, true);
        iso_jinja_expect(p, ")");
        return inside;
    }
    if (is(p->token, "*") || is(p->token, "**")) {
        p->j->line = p->token->line;
        iso_jinja_refuse(p->j, "unpacking with %.*s", JINJA_SHOW(p->token->spelling));
    }
    if (p->token->kind != TOKEN_NAME)
        iso_jinja_unexpected(p, "a value");
    jinja_node *name = iso_jinja_node(p, NODE_NAME, NULL);
    name->name = iso_jinja_expect_name(p);
    return name;
}

static jinja_node *parse_bound(jinja_parser *p)
{
    return is(p->token, ":") || is(p->token, "]") ? constant(p, JINJA_VALUE(NONE)) : parse_choice(p);
}

static jinja_node *parse_subscript(jinja_parser *p, jinja_node *subject)
{
    jinja_node *node = iso_jinja_node(p, NODE_ITEM, subject);
    node->other = parse_bound(p);
    if (iso_jinja_accept(p, ":")) {
        node->kind = NODE_SLICE;
        node->items = node->other;
        node->items->next = parse_bound(p);
        iso_jinja_accept(p, ":");
        node->items->next->next = parse_bound(p);
    }
    iso_jinja_expect(p, "]");
    return node;
}

static jinja_node *parse_postfix(jinja_parser *p, jinja_node *node)
{
    for (;;) {
        if (iso_jinja_accept(p, "[")) {
            node = parse_subscript(p, node);
        } else if (iso_jinja_accept(p, "(")) {
            node = iso_jinja_node(p, NODE_CALL, node);
            node->items = iso_jinja_parse_arguments(p);
        } else if (!iso_jinja_accept(p, ".")) {
            return node;
        } else if (p->token->constant.kind == JINJA_INTEGER) {
            node = iso_jinja_node(p, NODE_ITEM, node);
            node->other = parse_constant(p);
        } else {
            node = iso_jinja_node(p, NODE_ATTRIBUTE, node);
            node->name = iso_jinja_expect_name(p);
        }
    }
}

jinja_node *iso_jinja_parse_filter(jinja_parser *p, jinja_node *subject)
{
    jinja_node *node = iso_jinja_node(p, NODE_FILTER, subject);
    node->name = iso_jinja_expect_name(p);
    if (iso_jinja_accept(p, "("))
        node->items = iso_jinja_parse_arguments(p);
    return node;
}

/* A test may take one argument without parentheses: x is divisibleby 3. */
static bool starts_bare_argument(const jinja_token *token)
{
    if (token->kind == TOKEN_NAME)
        return !is(token, "else") && !is(token, "or") && !is(token, "and") && !is(token, "if");
    return token->kind == TOKEN_CONSTANT || is(token, "[") || is(token, "{");
}

static jinja_node *parse_test(jinja_parser *p, jinja_node *subject)
{
    const bool negated = iso_jinja_accept(p, "not");
    jinja_node *node = iso_jinja_parse_filter(p, subject);
    node->kind = NODE_TEST;
    if (!is(p->token - 1, ")") && starts_bare_argument(p->token))
        node->items = parse_postfix(p, parse_primary(p));
    return negated ? iso_jinja_node(p, NODE_NOT, node) : node;
}

static jinja_node *parse_signed(jinja_parser *p)
{
    const bool negative = iso_jinja_accept(p, "-");
    if (!negative && !iso_jinja_accept(p, "+"))
        return parse_postfix(p, parse_primary(p));
    iso_jinja_enter(p->j);
    jinja_node *node = operator_node(p, negative ? "-" : "+", constant(p, jinja_integer(0)), parse_signed(p));
    iso_jinja_leave(p->j);
    return node;
}

static jinja_node *parse_operand(jinja_parser *p)
{
    for (jinja_node *node = parse_signed(p);;) {
        if (iso_jinja_accept(p, "|"))
            node = iso_jinja_parse_filter(p, node);
        else if (iso_jinja_accept(p, "is"))
            node = parse_test(p, node);
        else if (is(p->token, "**"))
            iso_jinja_refuse(p->j, "the operator %s", "**");
        else
            return node;
    }
}

/* Operators, from the loosest to the tightest. */
enum { COMPARISONS };
static const char *const levels[][8] = {
    {"==", "!=", "<", "<=", ">", ">=", "in"},
    {"+", "-"},
    {"~"},
    {"*", "/", "//", "%"},
};

static const char *accept_operator(jinja_parser *p, size_t level)
{
    if (level == COMPARISONS && is(p->token, "not") && is(p->token + 1, "in")) {
        p->token += 2;
        return "not in";
    }
    const char *const *symbol = levels[level];
    while (*symbol && !iso_jinja_accept(p, *symbol))
        symbol++;
    return *symbol;
}

static jinja_node *parse_operators(jinja_parser *p, size_t level)
{
    if (level == ISO_COUNT(levels))
        return parse_operand(p);
    jinja_node *node = parse_operators(p, level + 1), *previous = NULL;
    for (const char *symbol; (symbol = accept_operator(p, level));) {
        jinja_node *right = parse_operators(p, level + 1);
        if (level == COMPARISONS && previous) {
            /* a < b < c means a < b and b < c. */
            node = iso_jinja_node(p, NODE_AND, node);
            node->other = operator_node(p, symbol, previous, right);
        } else {
            node = operator_node(p, symbol, node, right);
        }
        previous = right;
    }
    return node;
}

static jinja_node *parse_not(jinja_parser *p)
{
    iso_jinja_enter(p->j);
    jinja_node *node = iso_jinja_accept(p, "not") ? iso_jinja_node(p, NODE_NOT, parse_not(p))
                                                  : parse_operators(p, COMPARISONS);
    iso_jinja_leave(p->j);
    return node;
}

static jinja_node *parse_logic(jinja_parser *p, jinja_node_kind kind)
{
    jinja_node *node = NULL;
    do {
        jinja_node *operand = kind == NODE_OR ? parse_logic(p, NODE_AND) : parse_not(p);
        if (node) {
            node = iso_jinja_node(p, kind, node);
            node->other = operand;
        } else {
            node = operand;
        }
    } while (iso_jinja_accept(p, kind == NODE_OR ? "or" : "and"));
    return node;
}

static jinja_node *parse_choice(jinja_parser *p)
{
    iso_jinja_enter(p->j);
    jinja_node *node = parse_logic(p, NODE_OR);
    while (iso_jinja_accept(p, "if")) {
        node = iso_jinja_node(p, NODE_CHOICE, node);
        node->condition = parse_logic(p, NODE_OR);
        node->other = iso_jinja_accept(p, "else") ? parse_choice(p)
                                                  : constant(p, jinja_undefined(iso_jinja_text("else")));
    }
    iso_jinja_leave(p->j);
    return node;
}

jinja_node *iso_jinja_parse_expression(jinja_parser *p, bool allow_choice)
{
    jinja_node *first = allow_choice ? parse_choice(p) : parse_logic(p, NODE_OR);
    if (!is(p->token, ","))
        return first;
    for (jinja_node *last = first;
         iso_jinja_accept(p, ",") && !is(p->token, ")") && p->token->kind != TOKEN_CLOSE; last = last->next)
        last->next = allow_choice ? parse_choice(p) : parse_logic(p, NODE_OR);
    return container(p, JINJA_TUPLE, first);
}
