/* Running statements. Each pass of a loop has its own variables; the branches of an `if` do not. */
#include "formats/template/syntax.h"

static void assign(jinja *j, const jinja_node *target, jinja_value value, jinja_scope *scope)
{
    if (target->kind == NODE_NAME) {
        iso_jinja_set(j, &scope->variables, jinja_string(target->name), value);
        return;
    }
    if (target->kind == NODE_ATTRIBUTE) {
        const jinja_value holder = iso_jinja_evaluate(j, target->subject, scope);
        if (holder.kind != JINJA_NAMESPACE)
            iso_jinja_fail(j, "only a namespace's attributes can be set");
        iso_jinja_set(j, holder.list, jinja_string(target->name), value);
        return;
    }
    const jinja_list *values = iso_jinja_iterate(j, value);
    const jinja_node *part = target->items;
    size_t taken = 0;
    for (; part && taken < values->count; part = part->next)
        assign(j, part, values->items[taken++], scope);
    if (part || taken < values->count)
        iso_jinja_fail(j, "%zu values do not fit the names that they are unpacked into", values->count);
}

static const jinja_list *loop_items(jinja *j, const jinja_node *loop, jinja_scope *scope)
{
    const jinja_list *items = iso_jinja_iterate(j, iso_jinja_evaluate(j, loop->subject, scope));
    if (!loop->condition)
        return items;
    jinja_list *kept = iso_jinja_container(j, JINJA_LIST).list;
    jinja_scope *trial = iso_jinja_scope(j, scope);
    for (size_t i = 0; i < items->count; i++) {
        assign(j, loop->target, items->items[i], trial);
        if (iso_jinja_is_true(iso_jinja_evaluate(j, loop->condition, trial)))
            iso_jinja_push(j, kept, items->items[i]);
    }
    return kept;
}

static jinja_flow run_loop(jinja *j, const jinja_node *loop, jinja_scope *scope, jinja_writer *out)
{
    const jinja_list *items = loop_items(j, loop, scope);
    const jinja_mark outer_turn = j->turn;
    jinja_scope *pass = iso_jinja_scope(j, scope);
    jinja_flow flow = FLOW_ON;
    bool completed = false;
    for (size_t i = 0; i < items->count && flow != FLOW_BREAK; i++) {
        const jinja_value item = items->items[i];
        pass->variables.count = 0;
        assign(j, loop->target, item, pass);
        iso_jinja_set(j, &pass->variables, jinja_string(iso_jinja_text("loop")),
                      JINJA_VALUE(LOOP, .loop = {items, i}));
        j->turn = item.kind == JINJA_DICT && item.list->turn ? item.list->turn : outer_turn;
        flow = iso_jinja_execute(j, loop->body, pass, out);
        completed |= flow == FLOW_ON;
    }
    j->turn = outer_turn;
    pass->variables.count = 0;
    /* Jinja runs the else block unless some pass reached the end of the body. */
    return completed ? FLOW_ON : iso_jinja_execute(j, loop->other, pass, out);
}

static void print(jinja *j, const jinja_node *node, jinja_scope *scope, jinja_writer *out)
{
    const size_t before = out->length;
    iso_jinja_write(j, out, iso_jinja_to_text(j, iso_jinja_evaluate(j, node->subject, scope)));
    if (node->kind != NODE_GENERATION)
        return;
    j->has_generation_blocks = true;
    for (size_t i = before; i < out->length; i++)
        out->marks[i] |= JINJA_GENERATED;
}

static jinja_flow run_statement(jinja *j, const jinja_node *node, jinja_scope *scope, jinja_writer *out)
{
    switch (node->kind) {
    case NODE_IF:
        node = iso_jinja_is_true(iso_jinja_evaluate(j, node->condition, scope)) ? node->body : node->other;
        return iso_jinja_execute(j, node, scope, out);
    case NODE_FOR:
        return run_loop(j, node, scope, out);
    case NODE_SET:
        assign(j, node->target, iso_jinja_evaluate(j, node->subject, scope), scope);
        return FLOW_ON;
    case NODE_MACRO:
        iso_jinja_set(j, &scope->variables, jinja_string(node->name),
                      JINJA_VALUE(MACRO, .macro = {node, scope}));
        return FLOW_ON;
    case NODE_BREAK:
        return FLOW_BREAK;
    case NODE_CONTINUE:
        return FLOW_CONTINUE;
    default:
        print(j, node, scope, out);
        return FLOW_ON;
    }
}

jinja_flow iso_jinja_execute(jinja *j, const jinja_node *body, jinja_scope *scope, jinja_writer *out)
{
    jinja_flow flow = FLOW_ON;
    iso_jinja_enter(j);
    for (const jinja_node *node = body; node && flow == FLOW_ON; node = node->next) {
        j->line = node->line;
        flow = run_statement(j, node, scope, out);
    }
    iso_jinja_leave(j);
    return flow;
}
