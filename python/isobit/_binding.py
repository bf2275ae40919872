"""The C library, with declarations that cffi reads from its public headers."""

import dataclasses
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import cffi

from isobit import errors

T = TypeVar("T")
StrPath = str | os.PathLike[str]


def _find_library() -> tuple[Path, Path]:
    """A wheel holds the headers and the library. In a checkout, they are where `make` leaves them."""
    package = Path(__file__).resolve().parent
    if (package / "include").is_dir():
        return package / "include", package / "lib/libisobit.so"
    return package.parents[1] / "include", package.parents[1] / "build/libisobit.so"


def _read_declarations(include: Path) -> str:
    """The headers, each after those that it includes, without the preprocessor's lines."""
    texts: dict[str, str] = {}

    def read(name: str) -> None:
        text = (include / name).read_text(encoding="utf-8")
        for included in re.findall(r'^#include "(.+)"', text, flags=re.MULTILINE):
            if included not in texts:
                read(included)
        texts[name] = re.sub(r"^#.*|^ISO_API ", "", text, flags=re.MULTILINE)

    for header in sorted(include.glob("isobit/*.h")):
        read(f"isobit/{header.name}")
    return "".join(texts.values())


INCLUDE, LIBRARY = _find_library()
if not LIBRARY.exists():
    raise ImportError(f"{LIBRARY} is missing; run make, or install isobit with pip")
ffi: Any = cffi.FFI()
ffi.cdef(_read_declarations(INCLUDE) + "void free(void *);")
# cffi releases the GIL for every call. The library is never unloaded, as the threads of a runtime that is
# still open at exit run its code.
lib: Any = ffi.dlopen(str(LIBRARY), ffi.RTLD_NOW | ffi.RTLD_NODELETE)
free: Callable[[Any], None] = ffi.dlopen(None).free

_EXCEPTIONS = {
    lib.ISO_INVALID: errors.InvalidError,
    lib.ISO_UNSUPPORTED: errors.UnsupportedError,
    lib.ISO_IO: errors.FileError,
    lib.ISO_NO_MEMORY: errors.NoMemoryError,
    lib.ISO_DEVICE: errors.DeviceError,
    lib.ISO_MISMATCH: errors.MismatchError,
    lib.ISO_DIVERGED: errors.DivergedError,
    lib.ISO_STOPPED: errors.Stopped,
}


def check(status: int) -> None:
    if status:
        raise _EXCEPTIONS[status](ffi.string(lib.iso_error_message()).decode(errors="replace"))


def create(kind: str, function: Callable[..., int], *arguments: Any) -> Any:
    """Calls a function whose last parameter receives a new object."""
    result = ffi.new(f"{kind} **")
    check(function(*arguments, result))
    return result[0]


def to_c(text: StrPath | None) -> Any:
    """A C string, which lasts as long as the returned object. A struct does not keep it alive."""
    if text is None:
        return ffi.NULL
    encoded = os.fspath(text).encode(errors="surrogateescape")
    if b"\0" in encoded:
        raise errors.InvalidError(f"{text!r} holds a NUL character")
    return ffi.new("char[]", encoded)


def from_c(text: Any) -> str:
    return str(ffi.string(text).decode(errors="surrogateescape"))


def choose(what: str, prefix: str, word: str) -> int:
    """The value of the constant ISO_<prefix>_<word>."""
    start = f"ISO_{prefix}_"
    choices = [name.removeprefix(start).lower() for name in dir(lib) if name.startswith(start)]
    if word not in choices:
        raise errors.InvalidError(f"{what} takes one of {', '.join(choices)}, not {word!r}")
    return int(getattr(lib, start + word.upper()))


def unpack(kind: type[T], struct: Any, **given: Any) -> T:
    """Fills a dataclass from the struct's members of the same names."""
    names = [field.name for field in dataclasses.fields(kind) if field.name not in given]  # type: ignore[arg-type]
    values = {name: getattr(struct, name) for name in names}
    return kind(**{k: from_c(v) if isinstance(v, ffi.CData) else v for k, v in values.items()}, **given)


class Relay:
    """Carries an exception from a callback across the C call, which stops at its next chance.

    Python handles Ctrl-C when a callback starts, so that takes the same way.
    """

    def __init__(self) -> None:
        self.error: BaseException | None = None
        self._callbacks: list[Any] = []

    def wrap(self, signature: str, function: Callable[..., object], on_error: bool | None = None) -> Any:
        """`function` does not get the first argument, the context."""
        callback = ffi.callback(signature, lambda _, *rest: function(*rest), on_error, self._remember)
        self._callbacks.append(callback)
        return callback

    def _remember(self, _kind: object, error: BaseException, _traceback: object) -> None:
        if self.error is None:
            self.error = error

    def download_progress(self) -> Any:
        return self.wrap("iso_download_progress", lambda *_: self.error is None, False)

    def check(self, status: int) -> None:
        self._callbacks.clear()
        if self.error is None or isinstance(self.error, errors.Stopped):
            return check(status)
        try:
            # A checkpoint that could not be saved matters more than the reason for stopping.
            check(status if status != lib.ISO_STOPPED else lib.ISO_OK)
        except errors.Error as failure:
            raise failure from self.error
        raise self.error
