"""Times one-thread ranks beside one process with as many threads, and beside PyTorch's DDP on those cores."""

import argparse
import contextlib
import ctypes.util
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import probe
from speed import log, random_ids
from worker import Worker

SEQ_LEN = 512
# bf16 autocast, torch.compile and tcmalloc are the fastest settings of one process; see speed.py.
DDP_SETTINGS = {
    "DDP": [],
    "DDP, bf16 gradients": ["--bf16-gradients"],
    "DDP, ZeRO": ["--zero"],
    "DDP, ZeRO, bf16 gradients": ["--zero", "--bf16-gradients"],
}

Contender = Callable[[], list[float]]  # the seconds of some steps, after a warm-up


def mpirun(options: argparse.Namespace) -> list[str]:
    return ["mpirun", "--allow-run-as-root", "--bind-to", "core", "-n", str(options.ranks)]


def timed_steps(batch_size: int) -> int:
    return max(1, 6 // batch_size)


def train_isobit(options: argparse.Namespace, batch_size: int, ranks: bool) -> list[float]:
    steps = 1 + timed_steps(batch_size)
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        rows = random_ids(options.model, steps * batch_size, SEQ_LEN)
        data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in rows))
        run = {"model": options.model, "data": data, "out": Path(folder, "run"), "lr": 1e-4, "steps": steps}
        shape = {"batch_size": batch_size, "seq_len": SEQ_LEN, "threads": 1 if ranks else options.ranks}
        command = [
            str(options.build / "isobit"),
            "train",
            "--json",
            "--device=cpu",
            *probe.flags(run | shape),
        ]
        return probe.run_trainer(mpirun(options) * ranks + command, {}).step_seconds[1:]


def start_ddp(
    options: argparse.Namespace, batch_size: int, setting: str, stack: contextlib.ExitStack
) -> Contender:
    environment = [f"TORCHINDUCTOR_CACHE_DIR={options.cache / 'inductor'}", "GLOO_SOCKET_IFNAME=lo"]
    if tcmalloc := ctypes.util.find_library("tcmalloc_minimal"):
        environment += [f"LD_PRELOAD={tcmalloc}", "THP_MEM_ALLOC_ENABLE=1"]
    else:
        log("tcmalloc is not installed, so PyTorch may be slower than it can be")
    shape = {"model": options.model, "batch_size": batch_size // options.ranks, "seq_len": SEQ_LEN}
    speed = {"threads": 1, "compile": True, "bf16": "bf16" in Path("/proc/cpuinfo").read_text()}
    meeting = Path(stack.enter_context(tempfile.TemporaryDirectory()), "ranks")
    program = [sys.executable, Path(__file__).with_name("torch_train.py"), "--ddp", meeting]
    flags = probe.flags(shape | speed) + DDP_SETTINGS[setting]
    worker = stack.enter_context(Worker([*mpirun(options), "env", *environment, *program, *flags]))
    worker.ask(2, timeout=3600)  # DDP arranges its buckets in the second step
    return lambda: [step["seconds"] for step in worker.ask(timed_steps(batch_size), timeout=600)]


def measure(name: str, contender: Contender, batch_size: int) -> float:
    speed = batch_size * SEQ_LEN / statistics.median(contender())
    log(f"  {name}: {speed:,.0f} tokens/s")
    return speed


def best_setting(options: argparse.Namespace, batch_size: int) -> str:
    speeds = {}
    for setting in DDP_SETTINGS:
        with contextlib.ExitStack() as stack:
            speeds[setting] = measure(setting, start_ddp(options, batch_size, setting, stack), batch_size)
    return max(speeds, key=lambda setting: speeds[setting])


def compare(options: argparse.Namespace, batch_size: int) -> str:
    log(f"{batch_size} x {SEQ_LEN}")
    setting = options.peer or best_setting(options, batch_size)
    with contextlib.ExitStack() as stack:
        contenders: dict[str, Contender] = {
            "ranks": partial(train_isobit, options, batch_size, True),
            "threads": partial(train_isobit, options, batch_size, False),
            setting: start_ddp(options, batch_size, setting, stack),
        }
        turns = [[measure(*item, batch_size) for item in contenders.items()] for _ in range(options.turns)]
    ranks, threads, ddp = (statistics.median(speeds) for speeds in zip(*turns, strict=True))
    cells = f"{ranks:,.0f} | {threads:,.0f} | {ranks / threads:.0%} | {ddp:,.0f} | {ranks / ddp:.2f}x"
    return f"| {batch_size} x {SEQ_LEN} | {cells} | {setting} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    probe.add_arguments(parser)
    parser.add_argument("--ranks", type=int, default=2, help="as many as the cores to use")
    parser.add_argument("--rows-per-rank", type=int, nargs="+", default=[1, 4], metavar="N")
    parser.add_argument("--turns", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument("--peer", choices=DDP_SETTINGS, help="try only this setting")
    parser.add_argument("--cache", type=Path, required=True, help="for PyTorch's compiled code")
    options = parser.parse_args()
    if len(os.sched_getaffinity(0)) < options.ranks:
        parser.error(f"{options.ranks} ranks need as many cores")

    rows = [compare(options, rows * options.ranks) for rows in options.rows_per_rank]
    print("| tokens/s | ranks | one process | share | PyTorch | ratio | its best setting |")
    print("|---|---|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
