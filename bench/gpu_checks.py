"""The checks of gpu.py. Each returns a few words about what it saw, or raises."""

import argparse
import hashlib
import json
import os
import random
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import probe
from gpu_training import MATHS
from speed import random_ids

ROOT = Path(__file__).resolve().parents[1]
TINY = ROOT / "bench/tiny"
# Each makes a CUDA graph with other edges.
WAYS: list[dict[str, int | str]] = [
    {"micro_batch": 1, "moments": "bf16"},
    {"micro_batch": 7, "recompute": True},
    {"math": "f32"},
    {"lora_rank": 8},
    {"math": "x8", "micro_batch": 7, "recompute": True},
    {"math": "x8", "lora_rank": 8},
    {"isa": "avx2"},
    {"isa": "avx2", "math": "x8"},
]
# A GPU that lacks a path takes the best that it has.
C_TESTS = [
    *(
        (
            f"every {math} op on the {path} path equals the reference",
            f"test_ops /{math}/",
            {"ISOBIT_CUDA_PATH": path},
        )
        for math in MATHS
        for path in ("wgmma", "mma", "fma")
    ),
    *(
        (
            f"{math} products equal the reference on two blocks of threads",
            f"test_ops /{math}/",
            {"ISOBIT_CUDA_PAIRS": "1"},
        )
        for math in MATHS
    ),
    ("every f32 op equals the reference", "test_ops /f32/", {}),
    ("the layer library equals the reference", "test_layers", {}),
    ("attention's two forms are equal", "test_attention_forms", {}),
    ("decoding equals the CPU's", "test_decoding", {}),
    ("sampling equals the reference", "test_sampling", {}),
    ("ranks on the GPU and the CPU equal one process", "test_ranks /x16/", {}),
    ("inexact tensor cores are not used", "test_exactness", {}),
]
# Their kernels are those above, and their thousands of passes would take the sanitizer too long.
LONG_C_TESTS = [
    ("a request's company changes no bit", "test_engine"),
    ("weights and shared prompts in training equal the CPU's", "test_weigh"),
    ("keeping the packs of weights changes no bit", "test_kept_packs"),
    ("as a helper, the GPU changes no bit", "test_helper every*"),
]
# NCCL probes for kernels with calls that fail, and isobit checks the results of its own calls.
SANITIZER = ["compute-sanitizer", "--error-exitcode=1", "--report-api-errors=no"]
# Several checks and compilers share the cores.
THREADS = max(1, len(os.sched_getaffinity(0)) // 4)


class CheckFailed(Exception):
    pass


def run(command: list[object], options: argparse.Namespace, **environment: str) -> str:
    """Returns standard output and then standard error."""
    finished = subprocess.run(
        ["nice", *map(str, command)],  # the peers' compilation takes longest
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=options.timeout,
    )
    output = finished.stdout + finished.stderr
    if finished.returncode:
        lines = [line for line in output.splitlines() if not re.match(r"\[ +(RUN|OK) +\]", line)]
        raise CheckFailed("\n".join([f"exit status {finished.returncode}", *lines[:40]]))
    return output


def c_test(command: str, environment: dict[str, str], tool: list[str], options: argparse.Namespace) -> str:
    program, *arguments = command.split()
    words: list[object] = [*tool, options.build / program, *arguments]
    return f"{run(words, options, ISOBIT_TEST_BACKEND='cuda', **environment).count(' OK ]')} cases"


def demo(options: argparse.Namespace) -> str:
    output = run([ROOT / "examples/demo/run.sh", options.build / "isobit", options.device], options)
    return str(re.findall("([0-9a-f]{64})  README.md", output)[0])


def golden(options: argparse.Namespace) -> str:
    on_device = ["sh", "-c", f'exec "$0" "$@" --device={options.device}', options.build / "isobit"]
    digests = run([ROOT / "tests/golden.sh", *on_device], options)
    if digests != (ROOT / "tests/fixtures/golden.txt").read_text():
        raise CheckFailed(digests)
    return f"{len(digests.splitlines())} digests"


def same_on_both(result: Callable[[str], str], options: argparse.Namespace) -> str:
    on_device, on_cpu = result(options.device), result("cpu")
    if on_device != on_cpu:
        raise CheckFailed(f"{options.device}: {on_device[:500]}\ncpu: {on_cpu[:500]}")
    return on_cpu


def weights(model: Path, options: argparse.Namespace, **recipe: int | str) -> str:
    """Trains from seeded weights, on documents of full and of ragged lengths."""
    chance = random.Random(0)
    documents = random_ids(model, int(recipe["steps"]) * int(recipe["batch_size"]), int(recipe["seq_len"]))
    documents[1::2] = [ids[: chance.randrange(2, len(ids))] for ids in documents[1::2]]

    def digest(device: str) -> str:
        with tempfile.TemporaryDirectory() as folder:
            data, out = Path(folder, "data.jsonl"), Path(folder, "run")
            data.write_text("".join(json.dumps({"input_ids": ids}) + "\n" for ids in documents))
            settings = {"model": model, "init": True, "data": data, "out": out, "lr": 1e-3, **recipe}
            isa = recipe.get("isa", "auto") if device == "cpu" else "auto"
            flags = probe.flags(settings | {"device": device, "isa": isa, "threads": THREADS})
            run([options.build / "isobit", "train", *flags], options)
            (saved,) = out.glob("*model.safetensors")
            return hashlib.sha256(saved.read_bytes()).hexdigest()

    return same_on_both(digest, options)


def long_document(head_size: int, options: argparse.Namespace) -> str:
    length = 16 * options.seq_len
    shape = {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": head_size}
    with tempfile.TemporaryDirectory() as folder:
        config = json.loads((TINY / "config.json").read_text()) | shape | {"max_position_embeddings": length}
        Path(folder, "config.json").write_text(json.dumps(config))
        return weights(Path(folder), options, steps=1, batch_size=1, seq_len=length)


def tokens(model: Path, math: str, options: argparse.Namespace) -> str:
    prompt = ",".join(map(str, random_ids(model, 1, options.seq_len // 8 + 45)[0]))
    settings = {"model": model, "init": True, "prompt_ids": prompt, "max_tokens": 40, "temperature": 0.8}

    def generate(device: str) -> str:
        flags = probe.flags(
            settings | {"math": math, "ignore_eos": True, "json": True, "device": device, "threads": THREADS}
        )
        return run([options.build / "isobit", "generate", *flags], options).splitlines()[0]

    return f"{len(json.loads(same_on_both(generate, options))['logprobs'])} sampled tokens"


def checks(small: Path, large: Path, options: argparse.Namespace) -> Iterator[tuple[str, Callable[[], str]]]:
    for name, command, environment in C_TESTS if options.device == "cuda" else []:
        yield name, partial(c_test, command, environment, [], options)
        yield f"under compute-sanitizer, {name}", partial(c_test, command, environment, SANITIZER, options)
    for name, command in LONG_C_TESTS if options.device == "cuda" else []:
        yield name, partial(c_test, command, {}, [], options)
    yield "the demo gives the README's digest", partial(demo, options)
    yield "every arithmetic gives its golden digests", partial(golden, options)
    three_steps = partial(weights, small, options, steps=3, batch_size=4, seq_len=options.seq_len)
    for math in MATHS:
        name = f"three steps of {small.name} in {math} give the CPU's model.safetensors"
        yield name, partial(three_steps, math=math)
    for way in WAYS:
        train = partial(weights, TINY, options, steps=3, batch_size=20, seq_len=300, **way)
        yield f"training with {' '.join(probe.flags(way))} gives the CPU's weights", train
    for size in (64, 128):
        name = f"a document of {16 * options.seq_len} tokens, with heads of {size}, gives the CPU's weights"
        yield name, partial(long_document, size, options)
    for math in MATHS:
        yield (
            f"{large.name} in {math} gives the CPU's tokens and log-probs",
            partial(tokens, large, math, options),
        )
