"""Times `isobit tokenize` against Hugging Face's tokenizers, on one thread."""

import argparse
import json
import os
import subprocess
import timeit
from collections.abc import Callable
from pathlib import Path

import tokenizers


def best_seconds(work: Callable[[], object]) -> float:
    return min(timeit.repeat(work, number=1, repeat=5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a tokenizer.json")
    parser.add_argument("text", type=Path)
    parser.add_argument("--isobit", default="build/isobit")
    options = parser.parse_args()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    content, file = options.text.read_bytes(), str(options.model / "tokenizer.json")
    text, peer = content.decode(), tokenizers.Tokenizer.from_file(file)

    def isobit(stdin: bytes) -> bytes:
        return subprocess.check_output(
            [options.isobit, "tokenize", "--model", options.model, "--json"], input=stdin
        )

    if json.loads(isobit(content)) != peer.encode(text).ids:
        raise SystemExit("the ids differ")
    paragraphs = text.split("\n\n")
    rows = {
        "isobit, whole command, no text": lambda: isobit(b""),
        "isobit, whole command": lambda: isobit(content),
        "tokenizers, loading": lambda: tokenizers.Tokenizer.from_file(file),
        "tokenizers, encoding as one text": lambda: peer.encode_batch_fast([text]),
        "tokenizers, encoding as paragraphs": lambda: peer.encode_batch_fast(paragraphs),
    }
    for name, work in rows.items():
        print(f"{name:36} {1000 * best_seconds(work):6.0f} ms")


if __name__ == "__main__":
    main()
