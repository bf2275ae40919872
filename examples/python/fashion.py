"""Trains a 784-128-10 classifier or a small CNN on files in MNIST's format.

apt-get install dataset-fashion-mnist
python examples/python/fashion.py cnn --epochs 2
"""

import argparse
import gzip
import hashlib
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isobit import nn, optim
from isobit.nn import functional as F

DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")
BATCH = 100


def read(folder: Path, split: str, most: int | None = None) -> tuple[NDArray[np.float32], NDArray[np.int64]]:
    images, labels = (
        np.frombuffer(
            gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes()), np.uint8, offset=header
        )
        for name, header in (("images-idx3", 16), ("labels-idx1", 8))
    )
    return images.reshape(-1, 1, 28, 28)[:most].astype(np.float32) / np.float32(255), labels[:most].astype(
        np.int64
    )


def build(kind: str, nn: Any = nn) -> Any:
    """`nn` may be torch.nn too."""
    if kind == "classifier":
        return nn.Sequential(nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10))
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(16, 32, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(32 * 7 * 7, 10)),
    )


def accuracy(model: nn.Module, images: NDArray[np.float32], labels: NDArray[np.int64]) -> float:
    guesses = [model(images[start : start + BATCH]).argmax(1) for start in range(0, len(images), BATCH)]
    return float((np.concatenate(guesses) == labels).mean())


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a small network on files in MNIST's format.")
    parser.add_argument("kind", choices=["classifier", "cnn"])
    parser.add_argument("--data", type=Path, default=DEBIAN_FOLDER)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--examples", type=int, help="use only this many of each split")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    images, labels = read(options.data, "train", options.examples)
    test = read(options.data, "t10k", options.examples)
    model = build(options.kind).to(options.device, seed=1)
    optimizer = optim.Adam(model.parameters(), lr=1e-3)
    shuffler = np.random.RandomState(1)  # whose sequence is the same in every version of NumPy
    for epoch in range(1, options.epochs + 1):
        order = shuffler.permutation(len(images))
        for start in range(0, len(order), BATCH):
            chosen = order[start : start + BATCH]
            loss = F.cross_entropy(model(images[chosen]), labels[chosen])
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}: loss {loss.item():.4f}, test accuracy {accuracy(model, *test):.4f}")
    weights = b"".join(values.tobytes() for values in model.state_dict().values())
    print("SHA-256 of the weights:", hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    main()
