"""Where and how work runs. Nothing here changes a bit of any result."""

import re
from dataclasses import dataclass
from typing import Literal, TypedDict

from isobit._binding import choose, create, ffi, from_c, lib, unpack
from isobit._handle import Closable, Handle
from isobit.errors import InvalidError

Isa = Literal["auto", "reference", "avx2", "avx512"]
Dispatch = Literal["single", "separate", "reference", "compare"]


class Machine(TypedDict, total=False):
    """The keywords of Runtime, which Model, train and verify take too."""

    device: str
    threads: int
    isa: Isa
    dispatch: Dispatch


@dataclass(frozen=True)
class Timing:
    name: str
    calls: int
    seconds: float


class Runtime(Closable):
    """A device, or a pool of threads. `device` is auto, cpu, cuda or cuda:N, and 0 threads is every core."""

    def __init__(
        self, device: str = "auto", *, threads: int = 0, isa: Isa = "auto", dispatch: Dispatch = "single"
    ):
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,9})?", device):
            raise InvalidError(f"device takes auto, cpu, cuda or cuda:N, not {device!r}")
        kind, _, index = device.partition(":")
        options = {
            "device": choose("device", "DEVICE", kind),
            "device_index": int(index or 0),
            "isa": choose("isa", "ISA", isa),
            "threads": threads,
            "dispatch": choose("dispatch", "DISPATCH", dispatch),
        }
        pointer = create("iso_runtime", lib.iso_runtime_open, ffi.new("iso_runtime_options *", options))
        self._handle = Handle("runtime", pointer, lib.iso_runtime_close).close_with(self)
        self._description = from_c(lib.iso_runtime_describe(pointer))

    def __str__(self) -> str:
        return self._description

    def timings(self) -> list[Timing]:
        """What dispatch="separate" has measured so far, by kernel and shape."""
        rows = ffi.new("iso_timing **")
        with self._handle.turn():
            count = lib.iso_runtime_timings(self._handle.pointer, rows)
            return [unpack(Timing, rows[0][i]) for i in range(count)]
