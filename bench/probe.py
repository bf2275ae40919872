"""Talks to isobit-probe (tools/probe.c) and to trainers, for the benchmarks and the tests."""

import argparse
import json
import os
import subprocess
import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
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


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float
    step_seconds: list[float]


def run_trainer(command: list[str], environment: Mapping[str, str]) -> Run:
    """Runs a trainer that prints a line of JSON with each step's "seconds"."""
    started = time.perf_counter()
    with subprocess.Popen(command, env={**os.environ, **environment}, stdout=subprocess.PIPE) as child:
        assert child.stdout
        steps = [json.loads(line)["seconds"] for line in child.stdout]
        _, status, usage = os.wait4(child.pid, 0)
        child.returncode = os.waitstatus_to_exitcode(status)
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return Run(time.perf_counter() - started, usage.ru_maxrss / 1024, steps)
