"""Tensors are lazy: an op adds to a graph, and `numpy`, `item` or `backward` runs all of it in one call."""

import math
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit._binding import ffi, lib
from isobit.errors import InvalidError
from isobit.nn._net import BATCH, Dims, Floats, Net, Variable, Variables, buffer

# A Tensor, or a batch of examples as a NumPy array, as anything with __dlpack__, or as nested lists.
Operand = Any
Feeds = dict[Variable, NDArray[Any]]


def to_numpy(values: Any) -> NDArray[Any]:
    if not isinstance(values, np.ndarray) and hasattr(values, "__dlpack__"):
        return np.from_dlpack(values)
    return np.asarray(values)


def _to_batch(values: Any) -> NDArray[Any]:
    """A copy, since the caller may reuse its array before the graph runs."""
    array = to_numpy(values)
    kind = array.dtype.kind
    if array.ndim == 0 or array.size == 0 or kind not in "fiu":
        raise InvalidError(f"an input must be a batch of numbers, not {array.dtype} of shape {array.shape}")
    if kind == "f":
        return array.astype(np.float32, "C")
    batch = array.astype(np.int32, "C")
    # Going back costs less than a comparison, but would hide an unsigned number that wraps.
    if batch.astype(array.dtype).tobytes() != array.tobytes() or (kind == "u" and batch.min() < 0):
        raise InvalidError("an input of integers must fit in 32 bits")
    return batch


class Tensor:
    """A value still to be computed. Its first dimension is the batch, unless only parameters make it."""

    __array_ufunc__ = None  # so that array + tensor comes here
    _place: tuple[Net, Variable] | None = None  # of a parameter

    def __init__(self, net: Net, variable: Variable, feeds: Feeds, recipe: tuple[Any, ...] | None = None):
        self._net, self._variable, self._feeds, self._recipe = net, variable, feeds, recipe
        self._version = net.version

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = self._variable.sizes
        return (len(next(iter(self._feeds.values()))), *sizes[1:]) if self._feeds else sizes

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape})"

    def __bool__(self) -> bool:
        raise TypeError("a Tensor has no truth value; test the result of .numpy()")

    def _check_fresh(self) -> None:
        if self._version != self._net.version:
            raise InvalidError(
                "the parameters have changed since this tensor was made; call .numpy() or .item() before "
                "the optimizer's step, or run the module again"
            )

    def numpy(self) -> Floats:
        """Computes the values, into a new array."""
        self._check_fresh()
        result = np.empty(self.shape, np.float32)
        self._net.run(lib.iso_net_run, self._variable, self._feeds, buffer(result))
        return result

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.numpy(), dtype)

    def __dlpack__(self, **options: Any) -> Any:
        return self.numpy().__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return np.empty(0).__dlpack_device__()

    def argmax(self, dim: int) -> NDArray[np.intp]:
        """Computes the values, and returns the places of the largest."""
        return np.asarray(self.numpy().argmax(dim))

    def mean(self) -> "Loss":
        """The mean of all values, as a loss."""
        return Loss(self)

    def sum(self, dim: int, keepdim: bool = False) -> "Tensor":
        total = apply("sum", self, dim)
        return (
            total if keepdim else total.reshape([n for i, n in enumerate(self.shape) if i != dim % self.ndim])
        )

    def reshape(self, *shape: int | Sequence[int]) -> "Tensor":
        """One size may be -1. The batch must stay as it is."""
        sizes = [
            n
            for part in shape
            for n in (part if not isinstance(part, int) and isinstance(part, Sequence) else [part])
        ]
        if sizes.count(-1) == 1 and 0 not in sizes:
            sizes[sizes.index(-1)] = math.prod(self.shape) // -math.prod(sizes)
        if self._feeds and sizes[:1] != [self.shape[0]]:
            raise InvalidError(f"reshape: {self.shape} to {tuple(sizes)} would change the batch dimension")
        return apply("reshape", self, Dims([BATCH, *sizes[1:]] if self._feeds else sizes))

    view = reshape

    def flatten(self, start_dim: int) -> "Tensor":
        sizes = self._variable.sizes
        if 0 < start_dim < len(sizes):
            return apply("reshape", self, Dims((*sizes[:start_dim], math.prod(sizes[start_dim:]))))
        return self.reshape(*self.shape[:start_dim], -1)

    def transpose(self, dim0: int, dim1: int) -> "Tensor":
        return apply("transpose", self, dim0, dim1)

    def narrow(self, dim: int, start: int, length: int) -> "Tensor":
        return apply("narrow", self, dim, start, length)

    def __add__(self, other: Operand) -> "Tensor":
        return (
            apply("affine", self, 1.0, float(other)) if _is_number(other) else apply("add", self, lift(other))
        )

    def __mul__(self, other: Operand) -> "Tensor":
        if _is_number(other):
            return apply("affine", self, float(other), 0.0)
        return apply("multiply", self, lift(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> "Tensor":
        return formula("-a", self)

    def __sub__(self, other: Operand) -> "Tensor":
        return self + -float(other) if _is_number(other) else formula("a - b", self, other)

    def __rsub__(self, other: Operand) -> "Tensor":
        return (-self).__add__(other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return (
            formula(f"a / ({float(other)!r})", self) if _is_number(other) else formula("a / b", self, other)
        )

    def __rtruediv__(self, other: Operand) -> "Tensor":
        return (
            formula(f"({float(other)!r}) / a", self) if _is_number(other) else formula("b / a", self, other)
        )


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number)


def lift(value: Operand) -> Tensor | NDArray[Any]:
    """An operand for `apply`, which makes an input of an array."""
    return value if isinstance(value, Tensor) else _to_batch(value)


def _input(net: Net, batch: NDArray[Any], taken: Container[Variable]) -> Tensor:
    """Takes the first free input of this type and shape, so that each step of a loop gives the same graph."""
    element = lib.ISO_FLOATS if batch.dtype.kind == "f" else lib.ISO_INTEGERS
    slot, dims = 0, Dims((BATCH, *batch.shape[1:]))
    while (variable := net.build("iso_net_input", ("input", element, dims), slot)) in taken:
        slot += 1
    return Tensor(net, variable, {variable: batch})


def as_tensor(net: Net, values: Any) -> Tensor:
    return _input(net, _to_batch(values), ())


def _tensors_in(arguments: Sequence[Any]) -> Iterator[Tensor]:
    for value in arguments:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, Variables):
            yield from _tensors_in(value)


def _replace(arguments: Sequence[Any], moved: dict[int, Tensor]) -> list[Any]:
    return [
        Variables(_replace(x, moved))
        if isinstance(x, Variables)
        else moved[id(x)]
        if isinstance(x, Tensor)
        else x
        for x in arguments
    ]


def _move(tensor: Tensor, feeds: Feeds) -> Tensor:
    """The same value, with each array at the input that it has in `feeds`, or at one that is free there."""
    net, places = tensor._net, {id(array): variable for variable, array in feeds.items()}
    moved: dict[int, Tensor] = {}
    taken = set(feeds)
    pending = [tensor]
    while pending:
        node = pending[-1]
        operands = _tensors_in(node._recipe[1]) if node._recipe and node._feeds else ()
        if waiting := [operand for operand in operands if id(operand) not in moved]:
            pending += waiting
            continue
        if id(pending.pop()) in moved:
            continue
        if not node._feeds:
            moved[id(node)] = node
        elif node._recipe:
            name, arguments, copy = node._recipe
            moved[id(node)] = apply(name, *_replace(arguments, moved), copy=copy)
        else:
            (batch,) = node._feeds.values()
            if id(batch) not in places:
                places[id(batch)] = _input(net, batch, taken)._variable
                taken.add(places[id(batch)])
            moved[id(node)] = Tensor(net, places[id(batch)], {places[id(batch)]: batch})
    return moved[id(tensor)]


def _join(name: str, net: Net, arguments: Sequence[Any], feeds: Feeds) -> tuple[list[Any], list[Any]]:
    """Gathers the operands' arrays in `feeds`. Returns the arguments as tensors, and as variables."""
    with_tensors, with_variables = [], []
    for value in arguments:
        key = value
        if isinstance(value, np.ndarray):
            value = _input(net, value, feeds)
        if isinstance(value, Tensor):
            if value._net is not net:
                raise InvalidError(
                    f"{name}: the operands come from separate modules; put those in one Module"
                )
            value._check_fresh()
            if feeds and value._feeds:
                if (examples := len(next(iter(feeds.values())))) != value.shape[0]:
                    raise InvalidError(f"{name}: the operands have {examples} and {value.shape[0]} examples")
                if any(feeds.get(input, array) is not array for input, array in value._feeds.items()):
                    value = _move(value, feeds)
            feeds.update(value._feeds)
            key = value._variable
        elif isinstance(value, Variables):
            value, key = map(Variables, _join(name, net, value, feeds))
        with_tensors.append(value)
        with_variables.append(key)
    return with_tensors, with_variables


def _apply_plainly(name: str, arguments: tuple[Any, ...], copy: int) -> Tensor | None:
    """The usual op, in few steps: on one tensor, and then parameters, settings or a batch of targets."""
    first = arguments[0]
    if type(first) is not Tensor or first._version != first._net.version:
        return None
    net, feeds, key = first._net, first._feeds, [first._variable]
    for value in arguments[1:]:
        if isinstance(value, Tensor):
            if not value._place or value._place[0] is not net:
                return None
            value = value._place[1]
        elif type(value) is Variables:
            return None
        elif type(value) is np.ndarray:
            if len(arguments) > 2 or not feeds or len(value) != first.shape[0]:
                return None
            targets = _input(net, value, feeds)
            arguments, feeds, value = (first, targets), feeds | targets._feeds, targets._variable
        key.append(value)
    return Tensor(net, net.build("iso_nn_" + name, tuple(key), copy), feeds, (name, arguments, copy))


def apply(name: str, *arguments: Any, copy: int = 0) -> Tensor:
    """Calls iso_nn_<name>."""
    if (result := _apply_plainly(name, arguments, copy)) is not None:
        return result
    first = next(_tensors_in(arguments), None)
    if first is None:
        raise TypeError(
            f"{name}: no operand is a Tensor; arrays become tensors when a Module is called on them"
        )
    net = first._net
    feeds: Feeds = {}
    with_tensors, with_variables = _join(name, net, arguments, feeds)
    return Tensor(
        net, net.build("iso_nn_" + name, tuple(with_variables), copy), feeds, (name, with_tensors, copy)
    )


def formula(text: str, *operands: Operand) -> Tensor:
    """An element-wise op of your own on the operands a, b, c and d, such as "a * sigmoid(1.702 * a)"."""
    return apply("formula", text, Variables(map(lift, operands)), len(operands))


class Loss:
    """The mean of a tensor's values, less those of ignored labels."""

    def __init__(self, losses: Tensor):
        self._losses = losses
        self._value: float | None = None

    def backward(self) -> None:
        """Adds this batch to the gradients, those of the mean over all batches since the last step."""
        losses, value = self._losses, ffi.new("double *")
        losses._check_fresh()
        losses._net.run(lib.iso_net_backward, losses._variable, losses._feeds, value)
        self._value = value[0]

    def item(self) -> float:
        """The value, which costs nothing after `backward`."""
        if self._value is None:
            values, recipe = self._losses.numpy(), self._losses._recipe
            if recipe and recipe[0] in ("cross_entropy", "nll"):
                (labels,) = recipe[1][1]._feeds.values()
                values = values[labels != lib.ISO_IGNORED_LABEL]
            self._value = math.fsum(values.flat) / values.size if values.size else math.nan
        return self._value

    __float__ = item

    def __repr__(self) -> str:
        return f"Loss({self.item()})"
