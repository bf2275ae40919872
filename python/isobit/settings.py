"""The settings of a run. The library's table is the only list of them."""

import itertools
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from isobit._binding import StrPath, check, create, ffi, from_c, lib, to_c
from isobit._rows import as_path
from isobit.errors import InvalidError
from isobit.runtime import Machine, Runtime


@dataclass(frozen=True)
class Setting:
    """A keyword of `train`. `value` is such as "N" or "x16|f32", or None for one that is true or false."""

    name: str
    aliases: tuple[str, ...]
    value: str | None
    default: str | None
    help: str


def list_settings() -> list[Setting]:
    """Every setting of a run, in the order of `isobit train --help`."""
    found = []
    for info in itertools.takewhile(bool, map(lib.iso_setting_at, itertools.count())):
        name, *aliases = (from_c(text).replace("-", "_") for text in (info.name, *info.aliases) if text)
        value, default = (from_c(text) if text else None for text in (info.value, info.fallback))
        found.append(Setting(name, tuple(aliases), value, default, from_c(info.help)))
    return found


def _as_text(name: str, value: Any) -> StrPath:
    if name in ("data", "eval_data"):
        return as_path(value)
    if isinstance(value, Mapping):
        return json.dumps(dict(value))
    if isinstance(value, list | tuple | set):
        return ",".join(sorted(value) if isinstance(value, set) else value)
    return value if isinstance(value, os.PathLike) else str(value)


class Settings:
    """Keywords, sorted into an iso_settings and the options of a runtime. None leaves one unset."""

    def __init__(self, keywords: Mapping[str, Any]):
        names = {alias: each.name for each in list_settings() for alias in (each.name, *each.aliases)}
        self.given: dict[str, Any] = {}
        self._machine: dict[str, Any] = {}
        for keyword, value in keywords.items():
            if keyword not in names and keyword not in Machine.__annotations__:
                raise InvalidError(f"there is no setting {keyword!r}; isobit.list_settings() lists them")
            if value is None:
                continue
            if keyword not in names:
                self._machine[keyword] = value
            elif names[keyword] in self.given:
                raise InvalidError(f"{keyword} gives {names[keyword]} a second time; keep one")
            else:
                self.given[names[keyword]] = value
        self.pointer = ffi.gc(create("iso_settings", lib.iso_settings_open), lib.iso_settings_close)
        # Rows come last: they may take long to read, and may be readable only once.
        for name in sorted(self.given, key=lambda name: name.endswith("data")):
            check(lib.iso_settings_set(self.pointer, to_c(name), to_c(_as_text(name, self.given[name]))))

    def load(self, recipe: StrPath) -> None:
        check(lib.iso_settings_load(self.pointer, to_c(recipe)))

    def open_runtime(self) -> Runtime:
        return Runtime(**self._machine)
