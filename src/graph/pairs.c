#include "graph/pairs.h"

enum { A = ISO_OF_FIRST, B = ISO_OF_SECOND };

/* clang-format off */
const iso_pair iso_pairs[] = {
    {ISO_OP_PRODUCT, ISO_OP_SWIGLU, ISO_OP_PRODUCT_SWIGLU,
     .in = {A, A + 1, 0, A + ISO_TWIN_ROWS, A + ISO_TWIN_WEIGHT}, .out = {B, A + ISO_ROWS}},
    {ISO_OP_PRODUCT_DX, ISO_OP_SWIGLU_GRAD, ISO_OP_DX_SWIGLU_GRAD, .slot = 1,
     .in = {A, A + 1, B, A + ISO_TWIN_ROWS, A + ISO_TWIN_WEIGHT}, .out = {B}},
    {ISO_OP_ROPE, ISO_OP_PACK_HEADS, ISO_OP_ROPE_PACK_HEADS,
     .in = {A, A + 1, A + 2}, .out = {B}},
    {ISO_OP_PRODUCT, ISO_OP_ROPE_PACK_HEADS, ISO_OP_PRODUCT_HEADS,
     .in = {A, A + 1, A + 2, B + 1, B + 2}, .out = {B}, .second_attrs = true},
    {ISO_OP_PACK_HEADS, ISO_OP_ATTENTION, ISO_OP_PACK_ATTENTION,
     .in = {A, B + 1, 0, A + 3, A + 4}, .out = {B, B + 1, A}, .second_attrs = true},
    {ISO_OP_PRODUCT, ISO_OP_HEAD_NORM, ISO_OP_PRODUCT_HEAD_NORM,
     .in = {A, A + 1, B + 1}, .out = {B, B + 1, A}, .second_attrs = true},
    {ISO_OP_PRODUCT_HEAD_NORM, ISO_OP_ROPE_PACK_HEADS, ISO_OP_PRODUCT_NORMED_HEADS,
     .in = {A, A + 1, A + 2, B + 1, B + 2}, .out = {B, A + 1, A + 2}},
    {ISO_OP_ROPE, ISO_OP_HEAD_NORM_GRAD, ISO_OP_ROPE_HEAD_NORM_GRAD, .slot = 3,
     .in = {B, B + 1, B + 2, A, A + 1, A + 2}, .out = {B, B + 1}, .second_attrs = true},
    {ISO_OP_PRODUCT, ISO_OP_LOG_PROB, ISO_OP_PRODUCT_LOG_PROB,
     .in = {A, A + 1, B + 1}, .out = {B, B + 1, A}},
    {ISO_OP_GATHER_GRAD, ISO_OP_EMIT, ISO_OP_GATHER_GRAD_ADD,
     .in = {A, A + 1, [ISO_ADDEND] = B + ISO_ADDEND}, .out = {B}},
    {ISO_OP_ADAMW, ISO_OP_PACK_WEIGHT, ISO_OP_ADAMW_PACK,
     .in = {A, A + 1, A + 2}, .out = {A, A + 1, A + 2, [ISO_ROWS] = B}},
    {0},
};
/* clang-format on */
