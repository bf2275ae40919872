"""Prints docs/api.md from the public headers. `make format` rewrites that page, and `make lint` checks it."""

import re
from pathlib import Path

HEADERS = Path(__file__).resolve().parents[1] / "include/isobit"
INTRODUCTION = """\
# The C API

`make format` writes this page from the headers. [install.md](install.md) shows how to link the library,
and Python's `help(isobit)` gives the reference for [the package](python.md).

A call that can fail returns an `iso_status`, which is 0 on success, and `iso_error_message` explains any
other. What an `_open` call makes, the `_close` call of the same name frees.
"""
# A comment that starts a line and that is not inside a declaration.
COMMENT = re.compile(r"^/\* (.*?) \*/\n", re.MULTILINE | re.DOTALL)
BOILERPLATE = re.compile(r"^#(?!define ISO_(?!API)).*\n|^ISO_API ", re.MULTILINE)


def prose(comment: str) -> str:
    text = re.sub(r"^ \*(?: |$)", "", comment, flags=re.MULTILINE)
    text = re.sub(r"([*<])", r"\\\1", text).replace("\n  ", "\n- ")
    return re.sub(r"^---- (.*?)\.? ----$", r"### \1", text)


def section(header: Path) -> str:
    blocks = [f"## {header.name}"]
    for paragraph in BOILERPLATE.sub("", header.read_text()).split("\n\n"):
        for index, part in enumerate(COMMENT.split(paragraph + "\n")):
            if part.strip():
                blocks.append(prose(part) if index % 2 else f"```c\n{part.strip()}\n```")
    return "\n\n".join(blocks).replace("\n```\n\n```c\n", "\n\n")


def main() -> None:
    headers = sorted(HEADERS.glob("*.h"))
    links = ", ".join(f"[{header.name}](#{header.stem}h)" for header in headers)
    print(INTRODUCTION, links, "", "\n\n".join(map(section, headers)), sep="\n")


if __name__ == "__main__":
    main()
