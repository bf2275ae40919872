"""Times an epoch of the example's classifier and CNN, from Python, beside PyTorch in each of its settings.

PYTHONPATH=python:examples/python python bench/layers.py [--device cuda --seeded]
"""

import argparse
import os
import time
from collections.abc import Callable
from typing import Any

import fashion
import numpy as np
import torch

from isobit import optim
from isobit.nn import functional as F

# A function that takes one step on a batch, and one that gives a batch's logits.
Learner = tuple[Callable[[Any, Any], None], Callable[[Any], Any]]


def with_isobit(kind: str, setting: str, options: argparse.Namespace) -> Learner:
    model = fashion.build(kind).to(options.device, math=setting, threads=options.threads, seed=1)
    optimizer = optim.Adam(model.parameters(), lr=1e-3)

    def step(images: Any, labels: Any) -> None:
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step, lambda images: model(images).numpy()


def as_cuda_graph(step: Callable[[Any, Any], None]) -> Callable[[Any, Any], None]:
    """Records the whole step, after the three that recording needs, and then only copies and replays."""
    graph = torch.cuda.CUDAGraph()
    held: list[Any] = []

    def replay(*batch: Any) -> None:
        if not held:
            held.extend(part.cuda() for part in batch)
            torch.cuda.synchronize()
            with torch.cuda.stream(torch.cuda.Stream()):
                for _ in range(3):
                    step(*held)
            torch.cuda.synchronize()
            with torch.cuda.graph(graph):
                step(*held)
        for to, part in zip(held, batch, strict=True):
            to.copy_(part, non_blocking=True)
        graph.replay()

    return replay


def with_torch(kind: str, setting: str, options: argparse.Namespace) -> Learner:
    torch.set_num_threads(options.threads)
    torch.manual_seed(1)
    torch.backends.cudnn.benchmark = torch.backends.cuda.matmul.allow_tf32 = True
    device, graphed = options.device, "graphed" in setting
    layout = torch.channels_last if kind == "cnn" else torch.contiguous_format
    model = fashion.build(kind, torch.nn).to(device, memory_format=layout)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True, capturable=graphed)

    def loss(images: Any, labels: Any) -> Any:
        with torch.autocast(device, torch.bfloat16, enabled="bf16" in setting):
            return torch.nn.functional.cross_entropy(model(images.to(memory_format=layout)), labels)

    run = torch.compile(loss) if "compiled" in setting else loss

    def step(images: Any, labels: Any) -> None:
        optimizer.zero_grad()
        run(images.to(device, non_blocking=True), labels.to(device, non_blocking=True)).backward()
        optimizer.step()

    take = as_cuda_graph(step) if graphed else step
    return (
        lambda images, labels: take(torch.from_numpy(images), torch.from_numpy(labels)),
        lambda images: model(torch.from_numpy(images).to(device)).detach().cpu().numpy(),
    )


SETTINGS = {"x16": with_isobit, "f32": with_isobit} | {
    f"torch-{math}{way}": with_torch
    for way in ("", "-compiled", "-graphed", "-compiled-graphed")
    for math in ("f32", "bf16")
}


def read(split: str, options: argparse.Namespace) -> tuple[Any, Any]:
    if not options.seeded:
        return fashion.read(fashion.DEBIAN_FOLDER, split)
    chance, count = np.random.default_rng(1), 60000 if split == "train" else 10000
    return chance.random((count, 1, 28, 28), np.float32), chance.integers(10, size=count)


def main() -> None:
    parser = argparse.ArgumentParser(description="Times small networks beside PyTorch.")
    parser.add_argument("--rows", nargs="+", choices=["classifier", "cnn"], default=["classifier", "cnn"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, help="by default, all that the device has")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--seeded", action="store_true", help="random images in place of Fashion-MNIST")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--examples", type=int, default=60000, help="in an epoch")
    options = parser.parse_args()
    settings = options.settings or [s for s in SETTINGS if options.device == "cuda" or "graphed" not in s]
    # Both get ready batches in one order, so only the steps are timed.
    order = np.random.RandomState(1).permutation(60000)[: options.examples // fashion.BATCH * fashion.BATCH]
    images, labels = read("train", options)
    batches = [(images[chosen], labels[chosen]) for chosen in order.reshape(-1, fashion.BATCH)]
    test_images, test_labels = read("t10k", options)

    print("| network | setting | fastest epoch, s | test accuracy |\n|---|---|---|---|")
    for kind in options.rows:
        for setting in settings:
            step, predict = SETTINGS[setting](kind, setting, options)
            step(*batches[0])  # plans or compiles
            seconds = []
            for _ in range(options.epochs):
                started = time.perf_counter()
                for batch in batches:
                    step(*batch)
                if options.device == "cuda" and "torch" in setting:
                    torch.cuda.synchronize()
                seconds.append(time.perf_counter() - started)
            guesses = np.concatenate([predict(part).argmax(1) for part in np.split(test_images, 100)])
            print(
                f"| {kind} | {setting} | {min(seconds):.3f} | {(guesses == test_labels).mean():.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
