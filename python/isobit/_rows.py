"""Data that the library does not read itself becomes JSON Lines in the cache, where `verify` finds it too."""

import datetime
import hashlib
import json
import os
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from isobit._binding import StrPath
from isobit._extras import require
from isobit.errors import InvalidError

Rows = Iterable[Mapping[str, Any]]
Data = StrPath | Rows | Mapping[str, Rows]

_HUB_NAME = re.compile(r"(?P<path>\w[\w.-]*/\w[\w.-]*)(:(?P<name>[\w.-]+))?(@(?P<revision>[\w./-]+))?")
_FILE_SUFFIXES = {".txt", ".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet"}
_SPLITS_READ = re.compile(
    r"(train|training|valid|validation|val|dev|eval)([-_.0-9][-_.0-9of]*)?", re.IGNORECASE
)


def _to_json(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    # An image, say, does no harm in a column that is ignored. In one that is read, this is refused.
    return {"not JSON": type(value).__name__}


def _write(path: Path, rows: Rows) -> bytes:
    digest, encoder = hashlib.sha256(), json.JSONEncoder(ensure_ascii=False, default=_to_json)
    with path.open("wb") as file:
        for number, row in enumerate(rows, 1):
            if not isinstance(row, Mapping):
                raise InvalidError(
                    f'row {number} is a {type(row).__name__}, but must be a mapping such as {{"text": "..."}}'
                )
            line = encoder.encode(row).encode() + b"\n"
            digest.update(line)
            file.write(line)
        file.flush()
        os.fsync(file.fileno())
    return digest.digest()


def _store(files: Mapping[str, Rows]) -> Path:
    """Returns a folder that only this user can read, named after its content."""
    caches = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    root = Path(os.environ.get("ISOBIT_CACHE") or caches / "isobit").absolute() / "rows"
    root.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root) as scratch:
        digest = hashlib.sha256()
        for name in sorted(files):
            digest.update(name.encode() + _write(Path(scratch, f"{name}.jsonl"), files[name]))
        folder = root / digest.hexdigest()[:32]
        folder.mkdir(mode=0o700, exist_ok=True)
        for file in Path(scratch).iterdir():
            file.replace(folder / file.name)
    return folder


def _store_splits(splits: Mapping[str, Rows], where: object) -> Path:
    wanted = {name: rows for name, rows in splits.items() if _SPLITS_READ.fullmatch(name)}
    if not any(name.lower().startswith("train") for name in wanted):
        raise InvalidError(
            f"{where} has no train split, only {', '.join(splits)}; give the rows of one split"
        )
    return _store(wanted)


def _read_parquet(path: Path) -> Iterator[Mapping[str, Any]]:
    parquet, arrow = require("pyarrow.parquet", "parquet"), require("pyarrow", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            for batch in file.iter_batches(1024):
                yield from batch.to_pylist()
    except arrow.ArrowException as error:
        raise InvalidError(f"{path}: {error}") from error


def _is_parquet(path: Path) -> bool:
    return path.suffix.lower() == ".parquet" and path.is_file()


def _convert_named(name: StrPath) -> StrPath:
    path = Path(name)
    if _is_parquet(path):
        return _store({path.stem: _read_parquet(path)}) / f"{path.stem}.jsonl"
    if path.is_dir():
        files = [file for file in path.iterdir() if _SPLITS_READ.fullmatch(file.stem) and file.is_file()]
        if files and all(map(_is_parquet, files)):
            return _store_splits({file.stem: _read_parquet(file) for file in files}, path)
        return name
    # What looks like a mistyped path is not sent to the hub.
    hub = _HUB_NAME.fullmatch(name) if isinstance(name, str) else None
    if not hub or Path(path.parts[0]).exists() or path.suffix.lower() in _FILE_SUFFIXES:
        return name
    return _store_splits(require("datasets", "datasets").load_dataset(**hub.groupdict()), name)


def as_path(data: Data) -> StrPath:
    """Where the library can read the data."""
    if isinstance(data, str | os.PathLike):
        return _convert_named(data)
    if isinstance(data, Mapping):
        return _store_splits(data, "the data")
    return _store({"rows": data}) / "rows.jsonl"
