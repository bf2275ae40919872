"""Times a training step and a forward pass of networks that no kernel was tuned for, beside PyTorch.

PYTHONPATH=python python bench/networks.py
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import isobit.nn
from isobit import optim
from isobit.nn import functional as F

CLASSES, WORDS, TOKENS = 10, 5003, 200
Work = dict[str, Callable[[], object]]


def wrap(nn: Any, function: Callable[..., Any], *modules: Any) -> Any:
    """A module of either library that calls function(x, *modules)."""

    class Wrapped(nn.Module):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__()
            self.parts = nn.ModuleList(modules)

        def forward(self, x: Any) -> Any:
            return function(x, *self.parts)

    return Wrapped()


def residual(nn: Any, *layers: Any) -> Any:
    return wrap(nn, lambda x, inner: x + inner(x), nn.Sequential(*layers))


def mlp(nn: Any, width: int, hidden: int) -> list[Any]:
    return [nn.Linear(width, hidden), nn.GELU(), nn.Linear(hidden, width)]


def policy(nn: Any) -> list[Any]:
    return [nn.Linear(17, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, CLASSES)]


def wide(nn: Any) -> list[Any]:
    blocks = [residual(nn, nn.LayerNorm(500), *mlp(nn, 500, 1500), nn.Dropout(0.1)) for _ in range(2)]
    return [*blocks, nn.Linear(500, CLASSES)]


def convolutions(nn: Any) -> list[Any]:
    layers = []
    for inputs, outputs, stride in [(3, 24, 1), (24, 48, 2), (48, 96, 2), (96, 96, 1)]:
        layers += [nn.Conv2d(inputs, outputs, 3, stride, 1), nn.GroupNorm(4, outputs), nn.SiLU()]
    return [*layers, nn.AvgPool2d(8), nn.Flatten(), nn.Linear(96, CLASSES)]


def mixer(nn: Any) -> list[Any]:
    turn = partial(wrap, nn, lambda x: x.transpose(1, 2))
    across = residual(nn, nn.LayerNorm(120), turn(), *mlp(nn, 49, 100), turn())
    return [across, residual(nn, nn.LayerNorm(120), *mlp(nn, 120, 360)), *pooled(nn, 120)]


def pooled(nn: Any, width: int) -> list[Any]:
    return [wrap(nn, lambda x: x.sum(1) * 0.01), nn.Linear(width, CLASSES)]


def encoder(nn: Any, layered: bool = False) -> list[Any]:
    """Layered, it adds a learned bias to the scores, which no fused kernel of isobit takes."""
    heads, size = 4, 48

    def attend(x: Any, *parts: Any) -> Any:
        q, k, v = (part(x).view(-1, TOKENS, heads, size) for part in parts[:3])
        if nn is isobit.nn and layered:
            y = F.mix(F.partial_softmax(F.scores(q, k) / math.sqrt(size) + parts[3].weight), v)
        elif nn is isobit.nn:
            y = F.attention(q, k, v)
        else:
            by_head = (each.transpose(1, 2) for each in (q, k, v))
            bias = parts[3].weight if layered else None
            y = torch.nn.functional.scaled_dot_product_attention(*by_head, bias).transpose(1, 2)
        return y.reshape(-1, TOKENS, heads * size)

    width = heads * size
    bias = [nn.Embedding(TOKENS, TOKENS)] * layered
    attention = wrap(nn, attend, *(nn.Linear(width, width) for _ in "qkv"), *bias)
    first = residual(nn, nn.LayerNorm(width), attention, nn.Linear(width, width))
    second = residual(nn, nn.LayerNorm(width), *mlp(nn, width, 2 * width))
    return [nn.Embedding(WORDS, width), first, second, *pooled(nn, width)]


@dataclass(frozen=True)
class Network:
    layers: Callable[[Any], list[Any]]
    batch: tuple[int, ...]
    takes_words: bool = False


NETWORKS = {
    "policy": Network(policy, (64, 17)),
    "wide": Network(wide, (250, 500)),
    "convolutions": Network(convolutions, (32, 3, 32, 32)),
    "mixer": Network(mixer, (50, 49, 120)),
    "encoder": Network(encoder, (10, TOKENS), True),
    "biased-encoder": Network(partial(encoder, layered=True), (10, TOKENS), True),
}


def with_isobit(network: Network, x: Any, labels: Any, options: argparse.Namespace) -> Work:
    model = isobit.nn.Sequential(*network.layers(isobit.nn))
    model.to(options.device, threads=options.threads, seed=1)
    optimizer = optim.Adam(model.parameters(), lr=1e-3)

    def step() -> None:
        F.cross_entropy(model(x), labels).backward()
        optimizer.step()

    return {"step": step, "forward": lambda: model(x).numpy()}


def with_torch(network: Network, x: Any, labels: Any, options: argparse.Namespace, setting: str) -> Work:
    layout = torch.channels_last if x.ndim == 4 else torch.contiguous_format
    model = torch.nn.Sequential(*network.layers(torch.nn)).to(options.device, memory_format=layout)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)
    mode = "reduce-overhead" if options.device == "cuda" else None
    run = torch.compile(model, mode=mode, dynamic=False) if "compiled" in setting else model

    def logits() -> Any:
        with torch.autocast(options.device, torch.bfloat16, enabled="bf16" in setting):
            return run(torch.from_numpy(x).to(options.device, memory_format=layout)).float()

    def step() -> None:
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(logits(), torch.from_numpy(labels).to(options.device))
        loss.backward()
        optimizer.step()
        loss.item()

    return {"step": step, "forward": torch.no_grad()(lambda: logits().cpu().numpy())}


def seconds_each(work: Callable[[], object]) -> float:
    time.sleep(0.05)  # the last contender's threads spin for a while
    work()
    started, count = time.perf_counter(), 0
    while (elapsed := time.perf_counter() - started) < 0.1:
        work()
        count += 1
    return elapsed / count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    settings = ["f32", "bf16", "f32-compiled", "bf16-compiled"]
    parser.add_argument("--peers", nargs="*", choices=settings, default=settings, help="PyTorch's settings")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_flush_denormal(True)
    chance = np.random.default_rng(0)

    print("| network | isobit, ms | PyTorch, ms | ratio | its setting |\n|---|---|---|---|---|")
    for name in options.rows:
        torch.compiler.reset()  # it stops compiling after eight models
        network = NETWORKS[name]
        words, values = chance.integers(WORDS, size=network.batch), chance.normal(size=network.batch)
        x = words if network.takes_words else values.astype(np.float32)
        given = network, x, chance.integers(CLASSES, size=len(x)), options
        contenders = {"isobit": with_isobit(*given)} | {
            peer: with_torch(*given, peer) for peer in options.peers
        }
        for kind in ("step", "forward"):
            for work in [*contenders.values()] * 3:
                work[kind]()
            turns = [
                {who: seconds_each(w[kind]) for who, w in contenders.items()} for _ in range(options.turns)
            ]
            ms = {who: 1e3 * statistics.median(turn[who] for turn in turns) for who in contenders}
            best = min(options.peers, key=ms.__getitem__, default="isobit")
            ours = ms["isobit"]
            print(
                f"| {name}, {kind} | {ours:.3g} | {ms[best]:.3g} | {ms[best] / ours:.2f}x | {best} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
