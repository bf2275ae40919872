/* Folding an expression into its only reader, so that its values never reach memory. Each term stays one
 * rounded operation, so no bit changes. */
#include <stdlib.h>

#include "base/error.h"
#include "ops/expression.h"
#include "ops/ops.h"

typedef struct {
    iso_expression expression;
    iso_tensor *operands[ISO_MAX_OPERANDS];
    bool overflows;
} merger;

static int operand_term(merger *m, iso_tensor *operand)
{
    int slot = 0;
    while (slot < ISO_MAX_OPERANDS - 1 && m->operands[slot] && m->operands[slot] != operand)
        slot++;
    m->overflows |= m->operands[slot] && m->operands[slot] != operand;
    m->operands[slot] = operand;
    return iso_term_of(&m->expression, ISO_TERM_OPERAND, slot, 0, 0);
}

/* Appends a node's terms, with those of `inner` for its result, and gives the last. */
static int append_terms(merger *m, const iso_node *node, const iso_node *inner)
{
    const iso_expression *e = node->attrs.expression;
    int places[ISO_MAX_TERMS] = {0}, place = 0;
    for (int n = 0; n < e->count; places[n++] = place) {
        const iso_term term = e->terms[n];
        int of[3] = {0};
        for (int i = 0; i < iso_term_arity(term.kind); i++)
            of[i] = places[term.of[i]];
        if (term.kind == ISO_TERM_NUMBER)
            place = iso_number_term(&m->expression, term.number);
        else if (term.kind != ISO_TERM_OPERAND)
            place = iso_term_of(&m->expression, term.kind, of[0], of[1], of[2]);
        else if (inner && node->in[term.of[0]] == inner->out[0])
            place = append_terms(m, inner, NULL);
        else
            place = operand_term(m, node->in[term.of[0]]);
    }
    return place;
}

static bool merge(iso_graph *g, iso_node *node, const iso_node *inner)
{
    merger m = {0};
    const int result = append_terms(&m, node, inner);
    if (m.overflows || m.expression.count > ISO_MAX_TERMS || iso_finish_expression(&m.expression, result))
        return false;
    node->attrs.expression = iso_keep_expression(g, &m.expression);
    memcpy(node->in, m.operands, sizeof m.operands);
    return true;
}

static bool has_shape_of(const iso_tensor *a, const iso_tensor *b)
{
    return a->rows == b->rows && a->cols == b->cols && a->axis == b->axis;
}

typedef struct {
    int readers;
    const iso_node *last;
} usage;

void iso_merge_expressions(iso_graph *g)
{
    usage *uses = g->status ? NULL : calloc(g->tensors.count, sizeof *uses);
    if (!uses && !g->status)
        g->status = iso_no_memory();
    for (size_t n = 0; uses && n < g->nodes.count; n++)
        for (iso_tensor **in = g->nodes.items[n]->in, **end = in + ISO_INPUTS; in < end; in++)
            if (*in && uses[(*in)->index].last != g->nodes.items[n])
                uses[(*in)->index] = (usage){uses[(*in)->index].readers + 1, g->nodes.items[n]};
    for (size_t n = 0; uses && n < g->nodes.count; n++) {
        iso_node *node = g->nodes.items[n];
        for (int i = 0; !g->status && node->op->kind == ISO_OP_EXPRESSION && i < ISO_MAX_OPERANDS; i++) {
            const iso_tensor *x = node->in[i];
            if (x && x->storage == ISO_TEMPORARY && uses[x->index].readers == 1 && x->producer &&
                x->producer->op->kind == ISO_OP_EXPRESSION && has_shape_of(x, node->out[0]) &&
                merge(g, node, x->producer))
                i = -1; /* the operands have moved */
        }
    }
    free(uses);
}
