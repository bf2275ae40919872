"""The modules of torch.nn, with its names for parameters and its distributions for their first values."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from isobit.errors import InvalidError
from isobit.nn import functional as F
from isobit.nn.functional import Pair, pair
from isobit.nn.module import Module, Parameter
from isobit.nn.tensor import Operand, Tensor


def _weight_and_bias(shape: tuple[int, ...], bias: bool) -> tuple[Parameter, Parameter | None]:
    if min(shape) < 1:
        raise InvalidError(f"a layer's sizes must be at least 1, not {shape}")
    bound = 1 / math.sqrt(math.prod(shape[1:]))
    weight = Parameter.drawn(shape, "uniform", bound)
    return weight, Parameter.drawn(shape[:1], "uniform", bound) if bias else None


def _filled(size: int, value: float) -> Parameter:
    return Parameter.drawn((size,), "fill", value)


class ModuleList(Module):
    def __init__(self, modules: Iterable[Module] = ()):
        self._names: list[str] = []
        for module in modules:
            self.append(module)

    def append(self, module: Module) -> None:
        self._names.append(str(len(self)))
        setattr(self, self._names[-1], module)

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: int) -> Any:
        return getattr(self, self._names[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__dict__.__getitem__, self._names)


class Sequential(ModuleList):
    def __init__(self, *modules: Module):
        super().__init__(modules)

    def forward(self, x: Operand) -> Any:
        for module in self:
            x = module(x)
        return x


class Residual(Sequential):
    """x plus what its modules, in sequence, make of x."""

    def forward(self, x: Operand) -> Any:
        return x + super().forward(x)


class Linear(Module):
    def __init__(self, in_features: int, out_features: int, bias: bool = True):
        self.weight, self.bias = _weight_and_bias((out_features, in_features), bias)

    def forward(self, x: Operand) -> Tensor:
        return F.linear(x, self.weight, self.bias)


class Embedding(Module):
    def __init__(self, num_embeddings: int, embedding_dim: int):
        self.weight = Parameter.drawn((num_embeddings, embedding_dim), "normal", 1.0)

    def forward(self, ids: Operand) -> Tensor:
        return F.embedding(ids, self.weight)


class Conv2d(Module):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Pair,
        stride: Pair = 1,
        padding: Pair = 0,
        dilation: Pair = 1,
        *,
        bias: bool = True,
    ):
        self.weight, self.bias = _weight_and_bias((out_channels, in_channels, *pair(kernel_size)), bias)
        self.stride, self.padding, self.dilation = stride, padding, dilation

    def forward(self, x: Operand) -> Tensor:
        return F.conv2d(x, self.weight, self.bias, self.stride, self.padding, self.dilation)


class RMSNorm(Module):
    """Over the last dimension."""

    def __init__(self, normalized_shape: int, eps: float = 2.0**-23):
        self.weight, self.eps = _filled(normalized_shape, 1), eps

    def forward(self, x: Operand) -> Tensor:
        return F.rms_norm(x, weight=self.weight, eps=self.eps)


class LayerNorm(Module):
    """Over the last dimension."""

    def __init__(self, normalized_shape: int, eps: float = 1e-5, *, bias: bool = True):
        self.weight, self.eps = _filled(normalized_shape, 1), eps
        self.bias = _filled(normalized_shape, 0) if bias else None

    def forward(self, x: Operand) -> Tensor:
        return F.layer_norm(x, weight=self.weight, bias=self.bias, eps=self.eps)


class GroupNorm(Module):
    def __init__(self, num_groups: int, num_channels: int, eps: float = 1e-5):
        self.weight, self.bias = _filled(num_channels, 1), _filled(num_channels, 0)
        self.num_groups, self.eps = num_groups, eps

    def forward(self, x: Operand) -> Tensor:
        return F.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)


class SelfAttention(Module):
    """Attention on [batch, tokens, width], with projections. `layered` picks a form with equal bits."""

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int | None = None,
        *,
        causal: bool = False,
        rope_theta: float | None = None,
        bias: bool = False,
        layered: bool = False,
    ):
        if heads < 1 or width % heads:
            raise InvalidError(f"attention: a width of {width} cannot be split into {heads} heads")
        self.head_size, self.rope_theta = width // heads, rope_theta
        self.causal, self.layered = causal, layered
        kv_width = (kv_heads or heads) * self.head_size
        self.q_proj = Linear(width, width, bias)
        self.k_proj = Linear(width, kv_width, bias)
        self.v_proj = Linear(width, kv_width, bias)
        self.o_proj = Linear(width, width, bias)

    def forward(self, x: Tensor) -> Tensor:
        split = (*x.shape[:-1], -1, self.head_size)
        queries, keys, values = (layer(x).view(split) for layer in (self.q_proj, self.k_proj, self.v_proj))
        if self.rope_theta is not None:
            queries, keys = F.rope(queries, self.rope_theta), F.rope(keys, self.rope_theta)
        mixed = F.attention(queries, keys, values, causal=self.causal, layered=self.layered)
        return self.o_proj.forward(mixed.flatten(2))


class CausalSelfAttention(SelfAttention):
    """Llama's attention. `rope_theta=None` leaves RoPE out."""

    def __init__(
        self,
        width: int,
        heads: int,
        kv_heads: int | None = None,
        *,
        rope_theta: float | None = 10000.0,
        bias: bool = False,
        layered: bool = False,
    ):
        super().__init__(
            width, heads, kv_heads, causal=True, rope_theta=rope_theta, bias=bias, layered=layered
        )


@dataclass(eq=False)
class MaxPool2d(Module):
    kernel_size: Pair
    stride: Pair | None = None
    padding: Pair = 0
    dilation: Pair = 1

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, self.kernel_size, self.stride, self.padding, self.dilation)


@dataclass(eq=False)
class AvgPool2d(Module):
    kernel_size: Pair
    stride: Pair | None = None
    padding: Pair = 0

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(x, self.kernel_size, self.stride, self.padding)


@dataclass(eq=False)
class Dropout(Module):
    p: float = 0.5

    def forward(self, x: Tensor) -> Tensor:
        return F.dropout(x, self.p, self.training)


@dataclass(eq=False)
class Flatten(Module):
    start_dim: int = 1

    def forward(self, x: Tensor) -> Tensor:
        return x.flatten(self.start_dim)


@dataclass(eq=False)
class Softmax(Module):
    dim: int

    def forward(self, x: Tensor) -> Tensor:
        return F.softmax(x, self.dim)


@dataclass(eq=False)
class LogSoftmax(Module):
    dim: int

    def forward(self, x: Tensor) -> Tensor:
        return F.log_softmax(x, self.dim)


class ReLU(Module):
    forward = staticmethod(F.relu)


class SiLU(Module):
    forward = staticmethod(F.silu)


class GELU(Module):
    forward = staticmethod(F.gelu)


class Sigmoid(Module):
    forward = staticmethod(F.sigmoid)


class Tanh(Module):
    forward = staticmethod(F.tanh)


class MSELoss(Module):
    forward = staticmethod(F.mse_loss)


class CrossEntropyLoss(Module):
    forward = staticmethod(F.cross_entropy)


class NLLLoss(Module):
    forward = staticmethod(F.nll_loss)
