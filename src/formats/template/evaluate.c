/* The values of expressions. */
#include "formats/template/builtins.h"
#include "formats/template/syntax.h"

jinja_scope *iso_jinja_scope(jinja *j, jinja_scope *outer)
{
    jinja_scope *scope = iso_jinja_allocate(j, 1, sizeof *scope);
    scope->outer = outer;
    return scope;
}

static jinja_value variable(jinja *j, jinja_text name, const jinja_scope *scope)
{
    for (; scope; scope = scope->outer) {
        const jinja_value *found = iso_jinja_lookup(j, &scope->variables, jinja_string(name));
        if (found)
            return *found;
    }
    const jinja_builtin *function = iso_jinja_find_builtin(iso_jinja_functions, name);
    return function ? JINJA_VALUE(FUNCTION, .function = function) : jinja_undefined(name);
}

static jinja_value container(jinja *j, const jinja_node *node, jinja_scope *scope)
{
    const jinja_value result = iso_jinja_container(j, node->value.kind);
    for (const jinja_node *item = node->items; item; item = item->next) {
        const jinja_value value = iso_jinja_evaluate(j, item, scope);
        if (result.kind == JINJA_DICT) {
            item = item->next;
            iso_jinja_set(j, result.list, value, iso_jinja_evaluate(j, item, scope));
        } else {
            iso_jinja_push(j, result.list, value);
        }
    }
    return result;
}

static jinja_arguments arguments_of(jinja *j, const jinja_node *node, jinja_scope *scope)
{
    jinja_arguments arguments = {0};
    for (const jinja_node *item = node->items; item; item = item->next) {
        if (item->kind == NODE_KEYWORD)
            iso_jinja_set(j, &arguments.named, jinja_string(item->name),
                          iso_jinja_evaluate(j, item->subject, scope));
        else
            iso_jinja_push(j, &arguments.positional, iso_jinja_evaluate(j, item, scope));
    }
    j->line = node->line;
    return arguments;
}

static jinja_value capture(jinja *j, const jinja_node *body, jinja_scope *scope)
{
    jinja_writer out = {0};
    iso_jinja_execute(j, body, scope, &out);
    return jinja_string(iso_jinja_written(&out));
}

static jinja_value call_macro(jinja *j, jinja_value macro, const jinja_arguments *arguments)
{
    const jinja_node *definition = macro.macro.definition;
    jinja_scope *scope = iso_jinja_scope(j, macro.macro.scope);
    size_t place = 0, used = 0;
    for (const jinja_node *parameter = definition->items; parameter; parameter = parameter->next, place++) {
        const jinja_value name = jinja_string(parameter->name);
        const jinja_value *given = place < arguments->positional.count
                                       ? &arguments->positional.items[place]
                                       : iso_jinja_lookup(j, &arguments->named, name);
        used += given != NULL;
        iso_jinja_set(j, &scope->variables, name,
                      given                ? *given
                      : parameter->subject ? iso_jinja_evaluate(j, parameter->subject, scope)
                                           : jinja_undefined(parameter->name));
    }
    if (used != arguments->positional.count + arguments->named.count / 2)
        iso_jinja_fail(j, "the macro '%.*s' is given an argument that it does not declare",
                       JINJA_SHOW(definition->name));
    return capture(j, definition->body, scope);
}

static jinja_value call(jinja *j, const jinja_node *node, jinja_scope *scope)
{
    const jinja_node *callee = node->subject;
    const bool is_method = callee->kind == NODE_ATTRIBUTE;
    const jinja_value subject = iso_jinja_evaluate(j, is_method ? callee->subject : callee, scope);
    const jinja_arguments arguments = arguments_of(j, node, scope);
    if (is_method) {
        const jinja_builtin *method = iso_jinja_find_method(subject, callee->name);
        if (method)
            return iso_jinja_call(j, method, subject, &arguments);
        if (iso_jinja_is_absent(subject))
            iso_jinja_wrong_kind(j, "a method call", subject);
        iso_jinja_refuse(j, "the method '%.*s' on this kind of value", JINJA_SHOW(callee->name));
    }
    if (subject.kind == JINJA_MACRO)
        return call_macro(j, subject, &arguments);
    if (subject.kind != JINJA_FUNCTION || !subject.function)
        iso_jinja_wrong_kind(j, "a call", subject);
    return iso_jinja_call(j, subject.function, JINJA_VALUE(NONE), &arguments);
}

/* The nodes whose `subject` is evaluated first. */
static jinja_value apply(jinja *j, const jinja_node *node, jinja_value subject, jinja_scope *scope)
{
    if (node->kind == NODE_AND || node->kind == NODE_OR)
        return iso_jinja_is_true(subject) == (node->kind == NODE_OR)
                   ? subject
                   : iso_jinja_evaluate(j, node->other, scope);
    if (node->kind == NODE_OPERATOR || node->kind == NODE_ITEM) {
        const jinja_value other = iso_jinja_evaluate(j, node->other, scope);
        j->line = node->line;
        return node->kind == NODE_ITEM ? iso_jinja_item(j, subject, other)
                                       : iso_jinja_operate(j, node->name.bytes, subject, other);
    }
    const jinja_arguments arguments = arguments_of(j, node, scope);
    switch (node->kind) {
    case NODE_ATTRIBUTE:
        return iso_jinja_attribute(j, subject, node->name);
    case NODE_SLICE:
        return iso_jinja_slice(j, subject, arguments.positional.items);
    case NODE_FILTER:
        return iso_jinja_filter(j, node->name, subject, &arguments);
    case NODE_TEST:
        return iso_jinja_test(j, node->name, subject, &arguments);
    default:
        return jinja_boolean(!iso_jinja_is_true(subject));
    }
}

static jinja_value evaluate(jinja *j, const jinja_node *node, jinja_scope *scope)
{
    switch (node->kind) {
    case NODE_CONSTANT:
        return node->value;
    case NODE_NAME:
        return variable(j, node->name, scope);
    case NODE_CONTAINER:
        return container(j, node, scope);
    case NODE_CALL:
        return call(j, node, scope);
    case NODE_CAPTURE:
        return capture(j, node->body, iso_jinja_scope(j, scope));
    case NODE_CHOICE:
        node = iso_jinja_is_true(iso_jinja_evaluate(j, node->condition, scope)) ? node->subject : node->other;
        return iso_jinja_evaluate(j, node, scope);
    default:
        return apply(j, node, iso_jinja_evaluate(j, node->subject, scope), scope);
    }
}

jinja_value iso_jinja_evaluate(jinja *j, const jinja_node *node, jinja_scope *scope)
{
    iso_jinja_enter(j);
    const jinja_value value = evaluate(j, node, scope);
    iso_jinja_leave(j);
    return value;
}
