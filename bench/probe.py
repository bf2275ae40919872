"""Talks to isobit-probe (tools/probe.c), for the benchmarks and the tests."""

import argparse
import json
import subprocess
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

BUILD = Path(__file__).resolve().parents[1] / "build"


def find_model(name: str) -> Path:
    if Path(name).is_dir():
        return Path(name)
    import huggingface_hub

    return Path(huggingface_hub.snapshot_download(name, allow_patterns=["*.json", "*.safetensors", "*.txt"]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--build", type=Path, default=BUILD, help="the folder with isobit and isobit-probe")
    parser.add_argument(
        "--model", type=find_model, default="HuggingFaceTB/SmolLM2-135M", help="a folder or a hub name"
    )


def flags(options: Mapping[str, object]) -> list[str]:
    """{"seq_len": 8, "init": True, "json": False} gives ["--seq-len=8", "--init"]."""
    return [
        "--" + name.replace("_", "-") + ("" if value is True else f"={value}")
        for name, value in options.items()
        if value is not False
    ]


def ask(build: Path, requests: Iterable[Mapping[str, object]], **options: object) -> list[dict[str, Any]]:
    """Runs the probe in `build` once, and returns its answer to each request."""
    finished = subprocess.run(
        [str(build / "isobit-probe"), *flags(options)],
        input="".join(json.dumps(request, default=str) + "\n" for request in requests),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    )
    return [json.loads(line) for line in finished.stdout.splitlines()]
