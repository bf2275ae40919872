"""The programs in examples/c learn, and the classifier as well as PyTorch does from the same start."""

import gzip
import re
import subprocess
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

FASHION = Path("/usr/share/datasets/fashion-mnist")
COUNTS = {"train": 10_000, "t10k": 2_050}


@pytest.fixture(scope="module")
def example(isobit):
    def run(name, *arguments):
        command = [isobit.path.parent / name, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, timeout=120)

    return run


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """The first examples of each file, unzipped."""
    if not FASHION.is_dir():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    folder = tmp_path_factory.mktemp("mnist")
    for path in FASHION.glob("*.gz"):
        count, (head, size) = COUNTS[path.name.split("-")[0]], (16, 784) if "images" in path.name else (8, 1)
        with gzip.open(path) as file:
            content = file.read(head + count * size)
        (folder / path.stem).write_bytes(content[:4] + count.to_bytes(4, "big") + content[8:])
    return folder


def read(folder, part):
    def values(name, head):
        return torch.frombuffer(
            bytearray((folder / f"{part}-{name}-ubyte").read_bytes()[head:]), dtype=torch.uint8
        )

    return values("images-idx3", 16).view(-1, 784) / 255, values("labels-idx1", 8).long()


def last(word, result):
    assert result.returncode == 0, result.stderr
    return float(re.findall(rf"{word} ([\d.]+)", result.stdout)[-1])


def test_classifier_matches_pytorch(example, data, tmp_path):
    example("mnist", "classifier", data, 0, tmp_path / "start.safetensors").check_returncode()
    p = {name: x.requires_grad_() for name, x in load_file(tmp_path / "start.safetensors").items()}

    def logits(x):
        hidden = F.linear(x, p["hidden.weight"], p["hidden.bias"]).relu()
        return F.linear(hidden, p["output.weight"], p["output.bias"])

    optimizer = torch.optim.Adam(p.values(), 1e-3)
    for images, labels in zip(*(x.split(100) for x in read(data, "train")), strict=True):
        optimizer.zero_grad()
        F.cross_entropy(logits(images), labels).backward()
        optimizer.step()
    images, labels = read(data, "t10k")
    expected = (logits(images).argmax(1) == labels).float().mean().item()
    assert expected > 0.7
    assert last("accuracy", example("mnist", "classifier", data)) == pytest.approx(expected, abs=0.005)


@pytest.mark.slow
def test_cnn_learns(example, data):
    assert last("accuracy", example("mnist", "cnn", data)) > 0.7


def test_zipped_files_are_explained(example):
    result = example("mnist", "cnn", FASHION)
    assert result.returncode == 1 and "unzip it first" in result.stderr


def test_tiny_llama_uses_its_context(example, tmp_path):
    """Knowing only the last byte, the best loss on this text is 0.64."""
    (tmp_path / "text").write_text("aab" * 200 + "abb" * 200)
    assert last("loss", example("tiny_llama", tmp_path / "text", 50)) < 0.3
