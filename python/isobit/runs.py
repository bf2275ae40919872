"""Whole training runs: making, replaying, comparing and showing them."""

import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isobit._binding import StrPath, check, ffi, free, from_c, lib, to_c, unpack
from isobit.callbacks import Audience, Callback, Step
from isobit.errors import InvalidError, Stopped
from isobit.reporters import reporters
from isobit.settings import Settings


@dataclass(frozen=True)
class Run:
    """A run's folder, which Model opens. It has no weights yet if a callback raised Stopped."""

    folder: Path
    weights: Path | None
    sha256: str | None
    steps: list[Step]

    def __fspath__(self) -> str:
        return str(self.folder)

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, {len(self.steps)} steps taken, sha256={self.sha256!r})"


@dataclass(frozen=True)
class Verified:
    """What a replay found equal."""

    first_step: int
    last_step: int
    checkpoints: int
    weights: bool


@dataclass(frozen=True)
class Difference:
    """`first_step` is the first that both runs logged differently, or 0."""

    same: bool
    first_step: int
    text: str


def train(
    *,
    recipe: StrPath | None = None,
    callbacks: Iterable[Callback] = (),
    report_to: str | Iterable[str] = (),
    **settings: Any,
) -> Run:
    """Does what `isobit train` does. Each of its flags is a keyword; `list_settings` describes them.

    `data` and `eval_data` may also be iterables of rows. Ctrl-C saves a checkpoint before it is raised.
    """
    chosen = Settings(settings)
    if "out" not in chosen.given:
        raise InvalidError("train needs `out`, the folder for the run")
    out = Path(chosen.given["out"])
    if recipe is None and chosen.given.get("resume") and not {"model", "data"} & chosen.given.keys():
        recipe = out / "run.json"
    if recipe is not None:
        chosen.load(recipe)
    audience, result = Audience([*reporters(report_to, out), *callbacks]), ffi.new("iso_train_result *")
    with chosen.open_runtime() as runtime, contextlib.ExitStack() as endings:
        for callback in audience.callbacks:
            endings.callback(callback.on_end)
        try:
            status = lib.iso_train(runtime._handle.pointer, chosen.pointer, audience.pointer, result)
            audience.relay.check(status)
        except Stopped:
            return Run(out, None, None, audience.steps)
    return Run(out, out / from_c(result.weights_file), from_c(result.sha256), audience.steps)


def verify(run: StrPath, *, first_step: int = 0, last_step: int = 0, **settings: Any) -> Verified:
    """Replays a run, or some of its steps. Raises MismatchError if a bit differs.

    Other keywords choose the machine, or name inputs that have moved.
    """
    chosen, audience, result = Settings(settings), Audience([]), ffi.new("iso_verify_result *")
    options = ffi.new("iso_verify_options *", [first_step, last_step, chosen.pointer])
    with chosen.open_runtime() as runtime:
        status = lib.iso_verify(runtime._handle.pointer, to_c(Path(run)), options, audience.pointer, result)
        audience.relay.check(status)
    return unpack(Verified, result)


def diff(a: StrPath, b: StrPath) -> Difference:
    """Where two runs part, and why."""
    result = ffi.new("iso_diff_result *")
    check(lib.iso_diff(to_c(Path(a)), to_c(Path(b)), result))
    try:
        return unpack(Difference, result)
    finally:
        free(result.text)


def report(run: StrPath, out: StrPath | None = None) -> Path:
    """Writes a page with the run's curves, by default report.html in its folder."""
    page = Path(run, "report.html") if out is None else Path(out)
    check(lib.iso_report(to_c(Path(run)), to_c(page)))
    return page
