"""Checks that a GPU gives the CPU's bits, then times it beside transformers.

The checks and the peers' compilation run side by side, and the timings one at a time. Results are printed as
they arrive, and a failure stops nothing else.
"""

import argparse
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import gpu_checks
import gpu_inference
import gpu_shapes
import gpu_training
import probe

HERE = Path(__file__).resolve().parent
PARTS = ["checks", "training", "inference", "streams"]
Timing = Callable[[], list[str]]


class Report:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.failures: list[str] = []

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:3.0f} s] {text}\n", end="", flush=True)

    def attempt(self, name: str, task: Callable[[], object]) -> None:
        try:
            task()
        except (gpu_checks.CheckFailed, subprocess.SubprocessError, OSError) as error:
            self.failures.append(name)
            self.say(f"FAILED: {name}: {error}")


def run_all(parts: set[str], options: argparse.Namespace, report: Report) -> list[str]:
    shapes = HERE / "shapes"
    small, large = (HERE / "tiny",) * 2 if options.tiny else (shapes / "135m", shapes / "1b")
    preparations: dict[str, Iterator[Timing]] = {}
    for step in options.training if "training" in parts else []:
        shape, _, batch = step.partition(":")
        model = gpu_shapes.model_of(shape, options)
        preparations[f"training {step}"] = gpu_training.prepare(model, batch, options)
    if "inference" in parts:
        preparations["inference"] = gpu_inference.prepare(large, options)
    if "streams" in parts:
        for length in (options.seq_len // 16, 2 * options.seq_len):
            for attention in (None, "sdpa", "flex_attention") if options.peers else (None,):
                name = f"streams after {length} tokens, {attention or 'isobit'}"
                preparations[name] = gpu_inference.prepare_streams(large, length, attention, options)
    for shape in parts & set(options.shapes):
        preparations |= gpu_shapes.preparations(shape, options)
    timings: dict[str, list[Timing]] = {name: [] for name in preparations}
    rows: list[str] = []

    def check(name: str, task: Callable[[], str]) -> None:
        report.say(f"ok: {name} ({task()})")

    def prepare(name: str, ready: Iterable[Timing]) -> None:
        timings[name].extend(ready)
        report.say(f"ready: {name}")

    def measure(timing: Timing) -> None:
        for row in timing():
            report.say(row)
            rows.append(row)

    tasks = {name: partial(prepare, name, ready) for name, ready in preparations.items()}
    if "checks" in parts:
        tasks |= {name: partial(check, name, task) for name, task in gpu_checks.checks(small, large, options)}
    with ThreadPoolExecutor(len(tasks) + 1) as pool:
        list(pool.map(report.attempt, tasks, tasks.values()))
    for name, ready in timings.items():
        for timing in ready:
            report.attempt(name, partial(measure, timing))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--build", type=Path, default=probe.BUILD, help="the folder with isobit, its probe and the C tests"
    )
    parser.add_argument("--parts", nargs="+", choices=[*PARTS, "shapes"], default=PARTS)
    parser.add_argument(
        "--shapes",
        nargs="+",
        default=gpu_shapes.SHAPES,
        help="folders of bench/shapes; +lora adds an adapter",
    )
    parser.add_argument("--works", nargs="+", choices=gpu_shapes.WORKS, default=list(gpu_shapes.WORKS))
    parser.add_argument(
        "--training",
        nargs="+",
        default=gpu_training.STEP_SHAPES,
        metavar="SHAPE:BATCH",
        help="the steps to time, such as qwen3:4x2048 or 1b+lora:4x2048",
    )
    parser.add_argument("--training-maths", nargs="+", choices=gpu_training.MATHS, default=gpu_training.MATHS)
    parser.add_argument("--no-peers", dest="peers", action="store_false", help="time isobit alone")
    parser.add_argument(
        "--timeout", type=float, default=240, help="seconds that a check or a compilation may take"
    )
    parser.add_argument("--tiny", action="store_true", help="use a tiny model, to try out this script")
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for that too")
    options = parser.parse_args()
    options.seq_len = 128 if options.tiny else 2048

    report = Report()
    # The peers of "streams", and of each shape, would not fit in memory beside the others.
    phases = [set(options.parts) - {"streams", "shapes"}, set(options.parts) & {"streams"}]
    phases += [{shape} for shape in options.shapes if "shapes" in options.parts]
    if rows := [row for parts in phases for row in run_all(parts, options, report)]:
        print("\n| work | run by | speed | time | peak memory |\n|---|---|---|---|---|", *rows, sep="\n")
    if report.failures:
        sys.exit("These failed:\n  " + "\n  ".join(report.failures))


if __name__ == "__main__":
    main()
