"""The rows of gpu.py's table that time training: isobit beside transformers, eager and compiled."""

import argparse
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import probe
from speed import random_ids
from worker import Worker

HERE = Path(__file__).resolve().parent
WARM_UP, STEPS = 2, 5
MATHS = ("x16", "x8")
STEP_SHAPES = ["135m:16x2048", "1b:4x2048"]


def used_gib(options: argparse.Namespace) -> float:
    """All of the GPU's memory that is in use, by the driver's count."""
    if options.device == "cpu":
        return 0
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query)) / 1024


def row(work: dict[str, object], name: str, seconds: list[float], gib: float) -> str:
    step = statistics.median(seconds[WARM_UP:])
    tokens = int(str(work["batch_size"])) * int(str(work["seq_len"]))
    adapter = " with LoRA" if work["lora_rank"] else ""
    title = f"train {Path(str(work['model'])).name}{adapter}, {work['batch_size']} x {work['seq_len']}"
    return f"| {title} | {name} | {tokens / step:,.0f} tokens/s | {1000 * step:.1f} ms | {gib:.1f} GiB |"


def time_isobit(work: dict[str, object], ids: list[list[int]], options: argparse.Namespace) -> list[str]:
    """Like PyTorch's count, its memory leaves out the CUDA context."""
    with Worker(
        [options.build / "isobit-probe", *probe.flags(work | {"lr": 1e-4, "max_grad_norm": 1})]
    ) as ours:
        name = f"isobit {work['math']} ({ours.ask({})['runtime']})"
        before = used_gib(options)
        seconds = [ours.ask({"step": ids})["seconds"] for _ in range(WARM_UP + STEPS)]
        return [row(work, name, seconds, used_gib(options) - before)]


def time_peer(work: dict[str, object], name: str, peer: Worker) -> list[str]:
    with peer:
        steps = peer.ask(WARM_UP + STEPS)
    return [row(work, name, [step["seconds"] for step in steps], steps[-1]["peak_gpu_gib"])]


def prepare(
    model: dict[str, object], batch: str, options: argparse.Namespace
) -> Iterator[Callable[[], list[str]]]:
    """Compiles the peer for a batch such as "4x2048". Each function that it yields wants the GPU to itself,
    and returns rows."""
    batch_size, seq_len = map(int, batch.split("x"))
    seq_len = min(seq_len, options.seq_len) if options.tiny else seq_len
    work = model | {"init": True, "batch_size": batch_size, "seq_len": seq_len}
    ids = random_ids(Path(str(model["model"])), batch_size, seq_len)
    for math in options.training_maths:
        yield partial(time_isobit, work | {"math": math}, ids, options)
    if options.peers:
        # Weights in bf16 lose small updates, which isobit's do not, but they are PyTorch's fastest setting.
        flags = probe.flags(work | {"bf16_weights": True, "threads": 4})
        command = [sys.executable, HERE / "torch_train.py", *flags]
        eager, compiled = Worker(command), Worker([*command, "--compile"])
        compiled.ask(1, options.timeout)
        # The compiled one goes first, which frees its memory for the other.
        yield partial(time_peer, work, "transformers, compiled", compiled)
        yield partial(time_peer, work, "transformers, eager", eager)
