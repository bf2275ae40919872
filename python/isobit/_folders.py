"""Writing a folder whole or not at all."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from isobit._binding import StrPath
from isobit.errors import InvalidError


@contextmanager
def new_folder(path: StrPath) -> Iterator[Path]:
    """Gives an empty folder to fill, which becomes `path` if nothing is raised."""
    target = Path(path).resolve()
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InvalidError(f"{path} is not empty; choose a new folder, or remove it")
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=".isobit-") as scratch:
        folder = Path(scratch, "new")
        folder.mkdir()
        yield folder
        folder.rename(target)
