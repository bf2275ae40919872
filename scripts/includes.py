"""Fails if an #include goes against the table of folders in docs/architecture.md."""

import re
import sys
from pathlib import Path

rows = re.findall(r"^\| `(\S+)/` \|.*\|(.*)\|$", Path("docs/architecture.md").read_text(), re.MULTILINE)
folders = {Path(folder) for folder, _ in rows}
faults = [f"{folder} is not in the table" for folder in set(Path("src").glob("*/")) - folders]
reach: dict[str, set[str]] = {}
for folder, uses in rows:
    name = Path(folder).name
    reach[name] = {name}.union(*(reach[used] for used in re.findall(r"\w+", uses)))
    for file in (f for f in Path(folder).rglob("*") if f.suffix in (".c", ".h", ".cu", ".cuh", ".inc")):
        for used in re.findall(r'^#include "(?:\.\./)*(\w+)/', file.read_text(), re.MULTILINE):
            if used not in reach[name]:
                faults.append(f"{file} includes {used}/, which {folder}/ may not use")
sys.exit("\n".join(faults) or 0)
