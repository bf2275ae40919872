"""Where and how work runs. Nothing here changes a bit of any result."""

import re
from dataclasses import dataclass
from typing import Literal, TypedDict

from isobit._binding import choose, create, ffi, from_c, lib, unpack
from isobit._handle import Closable, Handle
from isobit.errors import InvalidError

Isa = Literal["auto", "reference", "avx2", "avx512", "neon"]
Dispatch = Literal["single", "separate", "reference", "compare"]


class Machine(TypedDict, total=False):
    """The keywords of Runtime, which Model, train and verify take too."""

    device: str
    threads: int
    isa: Isa
    dispatch: Dispatch


class HelpedMachine(Machine, total=False):
    """Those, and a second accelerator's, which Model takes."""

    helper: str
    helper_share: float
    helper_memory: int


@dataclass(frozen=True)
class HelperReport:
    """What a helper has done. If it has `trouble`, the CPU has taken over."""

    name: str
    trouble: str | None
    bytes: int
    products: int
    redone: int


@dataclass(frozen=True)
class Timing:
    name: str
    calls: int
    seconds: float


class Runtime(Closable):
    """A device, or a pool of threads. `device` is auto, cpu, cuda or cuda:N, and 0 threads is every core.

    `helper` is none, auto, cuda:N or opencl:N. Its share is measured if it is 0, and its memory is in MiB.
    """

    def __init__(
        self,
        device: str = "auto",
        *,
        threads: int = 0,
        isa: Isa = "auto",
        dispatch: Dispatch = "single",
        helper: str = "none",
        helper_share: float = 0,
        helper_memory: int = 0,
    ):
        if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,9})?", device):
            raise InvalidError(f"device takes auto, cpu, cuda or cuda:N, not {device!r}")
        if not re.fullmatch(r"none|auto|(cuda|opencl)(:[0-9]{1,9})?", helper):
            raise InvalidError(f"helper takes none, auto, cuda:N or opencl:N, not {helper!r}")
        kind, _, index = device.partition(":")
        helper_kind, _, helper_index = helper.partition(":")
        options = {
            "device": choose("device", "DEVICE", kind),
            "device_index": int(index or 0),
            "isa": choose("isa", "ISA", isa),
            "threads": threads,
            "dispatch": choose("dispatch", "DISPATCH", dispatch),
            "helper": choose("helper", "HELPER", helper_kind),
            "helper_index": int(helper_index or 0),
            "helper_share": helper_share,
            "helper_mib": helper_memory,
        }
        pointer = create("iso_runtime", lib.iso_runtime_open, ffi.new("iso_runtime_options *", options))
        self._handle = Handle("runtime", pointer, lib.iso_runtime_close).close_with(self)
        self._description = from_c(lib.iso_runtime_describe(pointer))

    def __str__(self) -> str:
        return self._description

    def helper(self) -> HelperReport | None:
        with self._handle.turn():
            report = lib.iso_runtime_helper(self._handle.pointer)
            trouble = from_c(report.trouble) if report.trouble else None
            return unpack(HelperReport, report, trouble=trouble) if report.name else None

    def timings(self) -> list[Timing]:
        """What dispatch="separate" has measured so far, by kernel and shape."""
        rows = ffi.new("iso_timing **")
        with self._handle.turn():
            count = lib.iso_runtime_timings(self._handle.pointer, rows)
            return [unpack(Timing, rows[0][i]) for i in range(count)]
