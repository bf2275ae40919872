"""An iso_net, which builds each distinct variable once however often Python asks for it."""

from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit._binding import check, choose, create, ffi, lib, to_c
from isobit._handle import Handle
from isobit.runtime import Runtime

Floats = NDArray[np.float32]
BATCH: int = lib.ISO_BATCH


class Variable:
    """An iso_var. Its first size is BATCH if it depends on an input."""

    __slots__ = ("is_random", "pointer", "sizes")

    def __init__(self, pointer: Any, is_random: bool):
        dims = lib.iso_var_dims(pointer)
        self.pointer, self.is_random = pointer, is_random
        self.sizes: tuple[int, ...] = tuple(dims.sizes[0 : dims.rank])


class Dims(tuple[int, ...]):
    """An argument that is an iso_dims."""


class Variables(tuple[Any, ...]):
    """An argument that is an array of variables."""


def _is_random(value: Any) -> bool:
    if isinstance(value, tuple):
        return any(map(_is_random, value))
    return isinstance(value, Variable) and value.is_random


def _to_argument(value: Any) -> Any:
    if isinstance(value, Variable):
        return value.pointer
    if isinstance(value, Variables):
        return [variable.pointer for variable in value]
    if isinstance(value, Dims):
        return len(value), value[: lib.ISO_MAX_RANK]
    if isinstance(value, str):
        return to_c(value)
    return ffi.NULL if value is None else value


def buffer(array: Floats) -> Any:
    return ffi.from_buffer("float[]", array)


class Net:
    def __init__(self, runtime: Runtime, math: str, seed: int):
        self.runtime = runtime
        parent, kind = runtime._handle, choose("math", "MATH", math)
        with parent.turn():
            pointer = create("iso_net", lib.iso_net_open, parent.pointer, kind, seed)
            self.handle = Handle("module", pointer, lib.iso_net_close, parent).close_with(self)
        self.version = 0  # counts the changes to parameters
        self.parameters: dict[str, Variable] = {}
        self.frozen: set[Variable] = set()
        self.dropouts: Counter[Variable] = Counter()  # of each variable, since the last run
        self._batch, self._feeds = ffi.new("iso_net_batch *"), ffi.new("iso_feed[]", 0)
        self._built: dict[Hashable, Variable] = {}

    def build(self, function: str, arguments: tuple[Any, ...], copy: int = 0) -> Variable:
        """The result of a builder. Each `copy` is a variable of its own."""
        key = function, arguments, copy
        variable = self._built.get(key)
        if variable is None:
            with self.handle.turn():
                net = self.handle.pointer
                pointer = getattr(lib, function)(net, *map(_to_argument, arguments))
                try:
                    check(lib.iso_net_status(net))
                finally:
                    lib.iso_net_recover(net)
                variable = self._built[key] = Variable(
                    pointer, function == "iso_nn_dropout" or _is_random(arguments)
                )
        return variable

    def call(self, function: str, *arguments: Any) -> None:
        with self.handle.turn():
            check(getattr(lib, function)(self.handle.pointer, *map(_to_argument, arguments)))

    def freeze(self, parameter: Variable, frozen: bool) -> None:
        self.call("iso_net_freeze", parameter, frozen)
        (self.frozen.add if frozen else self.frozen.discard)(parameter)

    def clear_gradients(self) -> None:
        with self.handle.turn():
            lib.iso_net_clear_gradients(self.handle.pointer)

    def run(
        self, function: Any, variable: Variable, feeds: Mapping[Variable, NDArray[Any]], result: Any
    ) -> None:
        batch = self._batch
        with self.handle.turn():
            if len(feeds) > len(self._feeds):
                batch.feeds = self._feeds = ffi.new("iso_feed[]", len(feeds))
            examples = 1
            for place, (input, array) in enumerate(feeds.items()):
                self._feeds[place], examples = (input.pointer, ffi.from_buffer(array)), len(array)
            # Dropout that is off is left out of the graph, and such a run must not use up a draw.
            batch.examples, batch.feed_count, batch.training = examples, len(feeds), variable.is_random
            self.dropouts.clear()
            check(function(self.handle.pointer, variable.pointer, batch, result))
