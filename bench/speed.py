"""Times isobit beside PyTorch and llama.cpp on the same cores, and prints a table with the ratios.

Every setting of a peer runs once. The fastest then takes turns with isobit, so that drift in the machine's
speed reaches both, and the table shows the medians of those turns.
"""

import argparse
import ctypes.util
import itertools
import json
import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import llama_cpp
import probe

HERE = Path(__file__).resolve().parent
PEER_TYPES = {"x16": ["f16", "bf16"], "x8": ["q8_0"]}


@dataclass(frozen=True)
class Sample:
    tokens_per_second: float
    peak_mib: float = 0


Contender = Callable[[], Sample]


@dataclass(frozen=True)
class Training:
    model: Path
    init: bool
    batch_size: int
    seq_len: int
    warm_up: int
    steps: int
    lora_rank: int = 0

    def options(self, threads: int) -> dict[str, object]:
        shape = {"batch_size": self.batch_size, "seq_len": self.seq_len, "steps": self.steps}
        return {
            "model": self.model,
            "init": self.init,
            "threads": threads,
            "lora_rank": self.lora_rank or False,
            **shape,
        }

    def time(self, command: list[str], environment: dict[str, str]) -> Sample:
        run = probe.run_trainer(command, environment)
        step = statistics.median(run.step_seconds[self.warm_up :])
        return Sample(self.batch_size * self.seq_len / step, run.peak_mib)


@dataclass(frozen=True)
class Inference:
    """As in llama-bench, prefill ends at the last token's logits, and decoding starts from one token."""

    title: str
    prompt: int
    new: int = 0
    runs: int = 3


INFERENCE = {
    "prefill": Inference("prefill 512 tokens", 512),
    "decode": Inference("decode 128 tokens", 0, 128),
    "long-prefill": Inference("prefill 4,096 tokens", 4096, runs=1),
    "long-decode": Inference("decode 64 tokens after 4,096", 4096, 64, runs=1),
}
ROWS = ["train", "tiny", *INFERENCE]


def log(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def random_ids(model: Path, count: int, length: int) -> list[list[int]]:
    vocabulary = json.loads((model / "config.json").read_text())["vocab_size"]
    chance = random.Random(0)
    return [chance.choices(range(vocabulary), k=length) for _ in range(count)]


def train_isobit(work: Training, math: str, options: argparse.Namespace) -> Sample:
    """The memory is that of the whole command, reading the data and saving the model included."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder, "data.jsonl")
        rows = random_ids(work.model, work.steps * work.batch_size, work.seq_len)
        data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in rows))
        run = {"data": data, "out": Path(folder, "run"), "lr": 1e-4, "device": "cpu", "isa": options.isa}
        command = [str(options.build / "isobit"), "train", "--json", f"--math={math}"]
        return work.time(command + probe.flags(work.options(options.threads) | run), {})


def pytorch_settings(work: Training, options: argparse.Namespace) -> dict[str, Contender]:
    allocators: dict[str, dict[str, str]] = {"malloc": {}}
    if tcmalloc := ctypes.util.find_library("tcmalloc_minimal"):
        allocators["tcmalloc"] = {"LD_PRELOAD": tcmalloc, "THP_MEM_ALLOC_ENABLE": "1"}
    else:
        log("tcmalloc is not installed, so PyTorch may be slower than it can be")
    # Without bf16 instructions, autocast is many times slower than f32.
    dtypes = ["f32", "bf16"] if "bf16" in Path("/proc/cpuinfo").read_text() else ["f32"]
    settings: dict[str, Contender] = {}
    for dtype, mode, allocator in itertools.product(dtypes, ["eager", "compiled"], allocators):
        choice = {"bf16": dtype == "bf16", "compile": mode == "compiled"}
        environment = {"TORCHINDUCTOR_CACHE_DIR": str(options.cache / "inductor"), **allocators[allocator]}
        flags = probe.flags(work.options(options.threads) | choice)
        settings[f"PyTorch {dtype} {mode} {allocator}"] = partial(
            work.time, [sys.executable, str(HERE / "torch_train.py"), *flags], environment
        )
    return settings


def infer_isobit(work: Inference, math: str, options: argparse.Namespace) -> Sample:
    (ids,) = random_ids(options.model, 1, work.prompt or 1)
    warm_up = {"prompt": ids[:512], "max_tokens": 2}
    request = {"prompt": ids, "max_tokens": work.new + 1}
    model = {"model": options.model, "init": options.init, "math": math, "seq_len": len(ids) + work.new + 1}
    machine = {"device": "cpu", "isa": options.isa, "threads": options.threads}
    _, *answers = probe.ask(options.build, [warm_up, *[request] * work.runs], **model, **machine)
    seconds = statistics.median(answer["decode_seconds" if work.new else "seconds"] for answer in answers)
    return Sample((work.new or work.prompt) / seconds)


def llama_cpp_settings(work: Inference, math: str, options: argparse.Namespace) -> dict[str, Contender]:
    source = options.llama_cpp or llama_cpp.build(options.cache)
    sizes = {"depth": work.prompt, "prompt": 0} if work.new else {"prompt": work.prompt}

    def run(dtype: str, flash: str) -> Sample:
        if options.init:
            gguf = llama_cpp.seeded(options.model, dtype, options.cache)
        else:
            gguf = llama_cpp.convert(source, options.model, dtype, options.cache)
        times = llama_cpp.seconds(
            source, gguf, **sizes, new=work.new, flash=flash, threads=options.threads, runs=work.runs
        )
        return Sample((work.new or work.prompt) / statistics.median(times))

    choices = itertools.product(PEER_TYPES[math], ["on", "off"])
    return {f"llama.cpp {dtype} flash {flash}": partial(run, dtype, flash) for dtype, flash in choices}


def measure(name: str, contender: Contender) -> Sample:
    sample = contender()
    memory = f", {sample.peak_mib:,.0f} MiB" if sample.peak_mib else ""
    log(f"  {name}: {sample.tokens_per_second:,.1f} tokens/s{memory}")
    return sample


def table_row(work: str, unit: str, ours: float, theirs: float, peer: str) -> str:
    return f"| {work} | {ours:,.0f} {unit} | {theirs:,.0f} {unit} | {ours / theirs:.2f}x | {peer} |"


def compare(
    work: str,
    isobit: Contender,
    peers: dict[str, Contender],
    options: argparse.Namespace,
    memory: bool = False,
) -> list[str]:
    """Returns the table's row for speed, and with `memory` one against the peer's leanest setting."""
    log(work)
    wanted = [name for name in peers if set(options.peer.split()) <= set(name.split())] or list(peers)
    samples = {name: measure(name, peers[name]) for name in wanted} if len(wanted) > 1 else {}
    best = max(samples, key=lambda name: samples[name].tokens_per_second, default=wanted[0])
    turns = [(measure("isobit", isobit), measure(best, peers[best])) for _ in range(options.turns)]
    ours, theirs = (statistics.median(turn[side].tokens_per_second for turn in turns) for side in (0, 1))
    rows = [table_row(work, "tokens/s", ours, theirs, best)]
    if memory:
        # A first run may have compiled, which later runs need no memory for.
        samples[best] = turns[-1][1]
        leanest = min(samples, key=lambda name: samples[name].peak_mib)
        peak = max(sample.peak_mib for sample, _ in turns)
        rows.append(table_row("peak memory of that run", "MiB", peak, samples[leanest].peak_mib, leanest))
    return rows


def training_rows(name: str, math: str, options: argparse.Namespace) -> list[str]:
    if name == "tiny":
        title, work = "train a tiny Llama", Training(HERE / "tiny", True, 16, 128, warm_up=10, steps=50)
    else:
        steps = {"warm_up": options.steps // 2, "steps": options.steps, "lora_rank": options.lora_rank}
        title = f"LoRA rank {options.lora_rank}" if options.lora_rank else "train"
        work = Training(options.model, options.init, options.batch_size, options.seq_len, **steps)
    title = f"`{math}` {title}, {work.batch_size} x {work.seq_len}"
    isobit = partial(train_isobit, work, math, options)
    return compare(title, isobit, pytorch_settings(work, options), options, memory=name == "train")


def inference_rows(name: str, math: str, options: argparse.Namespace) -> list[str]:
    work = replace(INFERENCE[name], runs=options.runs or INFERENCE[name].runs)
    isobit = partial(infer_isobit, work, math, options)
    return compare(f"`{math}` {work.title}", isobit, llama_cpp_settings(work, math, options), options)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    probe.add_arguments(parser)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--math", nargs="+", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--init", action="store_true", help="random weights, for a folder of bench/shapes")
    parser.add_argument("--batch-size", type=int, default=2, help="of the row `train`, like the next three")
    parser.add_argument("--seq-len", type=int, default=512)
    parser.add_argument("--steps", type=int, default=6, help="the first half warm up")
    parser.add_argument("--lora-rank", type=int, default=0, help="on all projections")
    parser.add_argument("--runs", type=int, help="of inference in each turn (default 3, or 1 if it is long)")
    parser.add_argument("--turns", type=int, choices=range(1, 100), default=3, metavar="N")
    parser.add_argument(
        "--peer", default="", help='try only settings with these words, such as "bf16 compiled"'
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--isa", default="auto", help="isobit's kernels")
    llama_cpp.add_arguments(parser)
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)

    rows = []
    for math, name in itertools.product(options.math, options.rows):
        rows += (inference_rows if name in INFERENCE else training_rows)(name, math, options)
    print(f"{options.threads} threads\n\n| work | isobit | peer | ratio | the peer's best setting |")
    print("|---|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
