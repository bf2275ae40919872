"""Times an epoch of the example's classifier and CNN, from Python, beside PyTorch in each of its settings.

PYTHONPATH=python:examples/python python bench/layers.py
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


def with_isobit(kind: str, setting: str, threads: int) -> Learner:
    model = fashion.build(kind).to("cpu", math=setting, threads=threads, seed=1)
    optimizer = optim.Adam(model.parameters(), lr=1e-3)

    def step(images: Any, labels: Any) -> None:
        F.cross_entropy(model(images), labels).backward()
        optimizer.step()

    return step, lambda images: model(images).numpy()


def with_torch(kind: str, setting: str, threads: int) -> Learner:
    torch.set_num_threads(threads)
    torch.manual_seed(1)
    layout = torch.channels_last if kind == "cnn" else torch.contiguous_format
    model = fashion.build(kind, torch.nn).to(memory_format=layout)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3, fused=True)

    def loss(images: Any, labels: Any) -> Any:
        with torch.autocast("cpu", torch.bfloat16, enabled="bf16" in setting):
            return torch.nn.functional.cross_entropy(model(images.to(memory_format=layout)), labels)

    run = torch.compile(loss) if "compiled" in setting else loss

    def step(images: Any, labels: Any) -> None:
        optimizer.zero_grad()
        run(torch.from_numpy(images), torch.from_numpy(labels)).backward()
        optimizer.step()

    return step, lambda images: model(torch.from_numpy(images)).detach().numpy()


SETTINGS = {
    "x16": with_isobit,
    "f32": with_isobit,
    "torch-f32": with_torch,
    "torch-bf16": with_torch,
    "torch-f32-compiled": with_torch,
    "torch-bf16-compiled": with_torch,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Times small networks beside PyTorch.")
    parser.add_argument("--rows", nargs="+", choices=["classifier", "cnn"], default=["classifier", "cnn"])
    parser.add_argument("--settings", nargs="+", choices=SETTINGS, default=list(SETTINGS))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--examples", type=int, default=60000, help="in an epoch")
    options = parser.parse_args()
    # Both get ready batches in one order, so only the steps are timed.
    order = np.random.RandomState(1).permutation(60000)[: options.examples // fashion.BATCH * fashion.BATCH]
    images, labels = fashion.read(fashion.DEBIAN_FOLDER, "train")
    batches = [(images[chosen], labels[chosen]) for chosen in order.reshape(-1, fashion.BATCH)]
    test_images, test_labels = fashion.read(fashion.DEBIAN_FOLDER, "t10k")

    print("| network | setting | fastest epoch, s | test accuracy |\n|---|---|---|---|")
    for kind in options.rows:
        for setting in options.settings:
            step, predict = SETTINGS[setting](kind, setting, options.threads)
            step(*batches[0])  # plans or compiles
            seconds = []
            for _ in range(options.epochs):
                started = time.perf_counter()
                for batch in batches:
                    step(*batch)
                seconds.append(time.perf_counter() - started)
            guesses = np.concatenate([predict(part).argmax(1) for part in np.split(test_images, 100)])
            print(
                f"| {kind} | {setting} | {min(seconds):.3f} | {(guesses == test_labels).mean():.4f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
