"""Times attention, in both forms and dispatches, beside PyTorch's scaled_dot_product_attention.

python bench/attention.py --device cpu
"""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from dataclasses import astuple, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import probe
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

SHAPES = {
    "2,2,256": (2, 2, 128),
    "12,12,768": (12, 12, 64),
    "32,8,2048": (32, 8, 64),
    "14,2,1120": (14, 2, 80),
}
LENGTHS = [256, 1024, 4096, 16384, 32768]
# Tokens in a batch, and the most scores in one for the data-flow form and layer by layer.
DEFAULTS = {"cpu": (1, 2**32, 2**24), "cuda": (16384, 2**36, 2**28)}
MOST_TURNS = 101


@dataclass(frozen=True)
class Shape:
    batch: int
    tokens: int
    heads: int
    kv_heads: int
    size: int

    @property
    def scores(self) -> int:
        return self.batch * self.heads * self.tokens**2


def median_seconds(turn: Callable[[], float], limit: float) -> float:
    """The first turn only warms up, unless it takes over a second."""
    first = turn()
    seconds = [first if first > 1 else turn()]
    while len(seconds) < MOST_TURNS and sum(seconds) < limit:
        seconds.append(turn())
    return statistics.median_low(seconds)


def on_clock(work: Callable[[], None]) -> Callable[[], float]:
    def turn() -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    return turn


def as_cuda_graph(work: Callable[[], None]) -> Callable[[], float]:
    """Timed as isobit's plans are: one graph between two events."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
        graph.capture_begin()
        work()
        graph.capture_end()
    torch.cuda.synchronize()
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def turn() -> float:
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000

    return turn


def by_stages(q: Any, k: Any, v: Any, mask: Any) -> Any:
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    return (scores if mask is None else scores.masked_fill_(mask, -torch.inf)).softmax(-1) @ v


def time_torch(s: Shape, dtype: Any, layered: bool, backward: bool, options: argparse.Namespace) -> float:
    q, k, v, d_out = (
        torch.randn(s.batch, heads, s.tokens, s.size, dtype=dtype, device=options.device)
        for heads in (s.heads, s.kv_heads, s.kv_heads, s.heads)
    )
    operands = [x.requires_grad_(backward) for x in (q, k, v)]
    attend = partial(
        torch.nn.functional.scaled_dot_product_attention,
        is_causal=not options.unmasked,
        enable_gqa=s.heads != s.kv_heads,
    )
    if layered:
        later = torch.ones(s.tokens, s.tokens, dtype=torch.bool, device=options.device).triu(1)
        attend = partial(by_stages, mask=None if options.unmasked else later)

    def work() -> None:
        y = attend(q, k, v)
        if backward:
            torch.autograd.grad(y, operands, d_out)

    if options.device == "cpu":
        return median_seconds(on_clock(work), options.seconds)
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION if options.cudnn else SDPBackend.FLASH_ATTENTION):
        return median_seconds(as_cuda_graph(work), options.seconds)


def time_isobit(timer: Any, s: Shape, backward: bool, packs_apart: bool, options: argparse.Namespace) -> Any:
    request = {"shape": astuple(s), "causal": not options.unmasked, "layered": options.layered}
    request |= {"backward": backward, "packs_apart": packs_apart}
    request |= {"threads": options.threads, "seconds": options.seconds}
    print(json.dumps(request), file=timer.stdin, flush=True)
    answer = json.loads(timer.stdout.readline())
    if "error" in answer:
        raise SystemExit(answer["error"])
    return answer


def measure(timer: Any, s: Shape, backward: bool, options: argparse.Namespace) -> list[str]:
    ours = time_isobit(timer, s, backward, False, options)
    peers = {
        name: time_torch(s, getattr(torch, name), options.layered, backward, options)
        for name in options.dtypes
    }
    best = min(peers, key=peers.__getitem__)
    ops = ours["ops"]
    if any(name.startswith("pack_attention") for name, _ in ops):
        ops = time_isobit(timer, s, backward, True, options)["ops"]
    kernels = sum(seconds for name, seconds in ops if name.startswith("attention"))
    cells = [f"{seconds * 1000:.4g}" for seconds in (ours["single"], ours["separate"], peers[best])]
    return [
        *cells,
        best,
        f"{peers[best] / ours['single']:.2f}x",
        f"{peers[best] / kernels:.2f}x" if kernels else "",
    ]


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Times attention beside PyTorch.")
    parser.add_argument("--build", type=Path, default=probe.BUILD, help="holds isobit-attention-timer")
    parser.add_argument("--device", choices=DEFAULTS, default="cpu")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=list(SHAPES))
    parser.add_argument("--lengths", nargs="+", type=int, default=LENGTHS)
    parser.add_argument("--passes", nargs="+", choices=["forward", "both"], default=["forward", "both"])
    parser.add_argument("--unmasked", action="store_true", help="in place of causal")
    parser.add_argument("--batch-tokens", type=int, help="shorter sequences are batched up to this")
    parser.add_argument("--scores", type=int, help="leave out rows with more scores than this")
    parser.add_argument("--layered", action="store_true", help="both go stage by stage, and keep the scores")
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16", "float32"], help="PyTorch's")
    parser.add_argument("--cudnn", action="store_true", help="on a GPU, in place of PyTorch's flash kernel")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--seconds", type=float, default=0.3, help="of turns for each figure")
    device, layered = parser.parse_args().device, parser.parse_args().layered
    batch_tokens, scores, layered_scores = DEFAULTS[device]
    parser.set_defaults(batch_tokens=batch_tokens, scores=layered_scores if layered else scores)
    parser.set_defaults(dtypes=["bfloat16", "float32" if device == "cpu" else "float16"])
    return parser.parse_args()


def main() -> None:
    options = parse()
    torch.set_num_threads(options.threads)
    columns = ["heads, KV heads, width", "batch x tokens", "pass", "isobit, ms", "separate"]
    columns += ["PyTorch", "in", "ratio", "from packed heads"]
    print("| " + " | ".join(columns) + " |\n" + "|---" * len(columns) + "|")
    command = [options.build / "isobit-attention-timer", options.device]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as timer:
        for name, tokens, which in itertools.product(options.shapes, options.lengths, options.passes):
            s = Shape(max(1, options.batch_tokens // tokens), tokens, *SHAPES[name])
            if s.scores <= options.scores:
                cells = measure(timer, s, which == "both", options)
                print(f"| {name} | {s.batch} x {tokens} | {which} | " + " | ".join(cells) + " |", flush=True)


if __name__ == "__main__":
    main()
