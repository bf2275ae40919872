"""The ops of torch.nn.functional, on lazy tensors. include/isobit/layers.h defines each."""

from collections.abc import Sequence

from isobit.nn._net import Variables
from isobit.nn.tensor import Loss, Operand, Tensor, apply, lift
from isobit.nn.tensor import formula as formula

Pair = int | tuple[int, int]


def pair(value: Pair) -> tuple[int, int]:
    down, across = value if isinstance(value, tuple | list) else (value, value)
    return down, across


def _window(*members: Pair) -> tuple[tuple[int, int], ...]:
    return tuple(map(pair, members))


def _optional(value: Tensor | None) -> Operand:
    return None if value is None else lift(value)


def relu(x: Tensor) -> Tensor:
    return apply("relu", lift(x))


def silu(x: Tensor) -> Tensor:
    return apply("silu", lift(x))


def gelu(x: Tensor) -> Tensor:
    return apply("gelu", lift(x))


def sigmoid(x: Tensor) -> Tensor:
    return apply("sigmoid", lift(x))


def tanh(x: Tensor) -> Tensor:
    return apply("tanh", lift(x))


def softmax(x: Tensor, dim: int) -> Tensor:
    return apply("softmax", lift(x), dim)


def log_softmax(x: Tensor, dim: int) -> Tensor:
    return apply("log_softmax", lift(x), dim)


def dropout(x: Tensor, p: float = 0.5, training: bool = True) -> Tensor:
    if not training:
        return x
    x._net.dropouts[x._variable] += 1  # each dropout of the same value has its own mask
    return apply("dropout", x, p, copy=x._net.dropouts[x._variable])


def axpy(scale: float, x: Operand, y: Operand) -> Tensor:
    """scale * x + y."""
    return apply("axpy", scale, lift(x), lift(y))


def fill_triangle(x: Tensor, value: float, diagonal: int = 0) -> Tensor:
    """Puts the value above this diagonal of the last two dimensions."""
    return apply("fill_triangle", lift(x), diagonal, value)


def cat(parts: Sequence[Operand], dim: int) -> Tensor:
    return apply("concatenate", Variables(map(lift, parts)), len(parts), dim)


def linear(x: Operand, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return apply("linear", lift(x), lift(weight), _optional(bias))


def embedding(ids: Operand, weight: Tensor) -> Tensor:
    return apply("embedding", lift(ids), lift(weight))


def rms_norm(x: Operand, *, weight: Tensor | None = None, eps: float = 2.0**-23) -> Tensor:
    """Over the last dimension."""
    return apply("rms_norm", lift(x), _optional(weight), eps)


def layer_norm(
    x: Operand, *, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """Over the last dimension."""
    return apply("layer_norm", lift(x), _optional(weight), _optional(bias), eps)


def group_norm(
    x: Operand, num_groups: int, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    return apply("group_norm", lift(x), num_groups, _optional(weight), _optional(bias), eps)


def conv2d(
    x: Operand,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Pair = 1,
    padding: Pair = 0,
    dilation: Pair = 1,
) -> Tensor:
    return apply("conv2d", lift(x), lift(weight), _optional(bias), _window(0, stride, padding, dilation))


def max_pool2d(
    x: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0, dilation: Pair = 1
) -> Tensor:
    return apply("max_pool2d", lift(x), _window(kernel_size, stride or kernel_size, padding, dilation))


def avg_pool2d(x: Tensor, kernel_size: Pair, stride: Pair | None = None, padding: Pair = 0) -> Tensor:
    return apply("avg_pool2d", lift(x), _window(kernel_size, stride or kernel_size, padding, 1))


def rope(x: Tensor, theta: float = 10000.0) -> Tensor:
    """Llama's rotary embedding of [batch, tokens, heads, head size]."""
    return apply("rope", lift(x), theta)


def attention(
    queries: Operand, keys: Operand, values: Operand, *, causal: bool = False, layered: bool = False
) -> Tensor:
    """On [batch, tokens, heads, head size]. Keys and values may have fewer heads.

    `layered` runs it as scores, a scale, fill_triangle, partial_softmax and mix, which changes no bit.
    """
    operands = lift(queries), lift(keys), lift(values)
    if layered:
        return apply("layered_attention", *operands, bool(causal))
    return apply("causal_attention" if causal else "attention", *operands)


def causal_attention(queries: Operand, keys: Operand, values: Operand) -> Tensor:
    return attention(queries, keys, values, causal=True)


def scaled_dot_product_attention(
    query: Tensor, key: Tensor, value: Tensor, *, is_causal: bool = False, layered: bool = False
) -> Tensor:
    """The same on PyTorch's [batch, heads, tokens, head size]."""
    operands = (x.transpose(1, 2) for x in (query, key, value))
    return attention(*operands, causal=is_causal, layered=layered).transpose(1, 2)


def scores(queries: Operand, keys: Operand) -> Tensor:
    """From [batch, tokens, heads, head size] to their products, [batch, heads, queries, keys]."""
    return apply("scores", lift(queries), lift(keys))


def partial_softmax(x: Operand) -> Tensor:
    """The softmax of each row of scores, which `mix` takes in parts of 64 keys."""
    return apply("partial_softmax", lift(x))


def mix(weights: Tensor, values: Operand) -> Tensor:
    """Each query's sum of the values, weighted by the result of partial_softmax."""
    return apply("mix", weights, lift(values))


def matmul(a: Operand, b: Operand) -> Tensor:
    """[batch, ..., rows, depth] times [batch, ..., depth, columns], in f32."""
    return apply("matmul", lift(a), lift(b))


def mse_loss(x: Tensor, target: Operand) -> Loss:
    return Loss(apply("mse", lift(x), lift(target)))


def cross_entropy(logits: Tensor, labels: Operand) -> Loss:
    """The classes are the last dimension. Labels of -100 are ignored."""
    return Loss(apply("cross_entropy", lift(logits), lift(labels)))


def nll_loss(log_probs: Tensor, labels: Operand) -> Loss:
    """The classes are the last dimension. Labels of -100 are ignored."""
    return Loss(apply("nll", lift(log_probs), lift(labels)))
