"""The rows of gpu.py's table that time many kinds of inference on each shape: isobit beside transformers."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import probe
from gpu_inference import NEW_TOKENS, TURNS, Ask
from speed import random_ids
from worker import Worker

HERE = Path(__file__).resolve().parent
SHAPES = ["135m", "odd", "qwen2", "qwen3", "1b+lora"]
LORA_RANK = 16
GREEDY: dict[str, object] = {"temperature": 0, "top_k": 0, "top_p": 0, "repetition": 0}
SAMPLED: dict[str, object] = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "repetition": 1.1}


@dataclass(frozen=True)
class Work:
    kind: Literal["prefill", "score", "decode"]
    streams: int
    length: int
    sampled: bool = False  # the peer is always greedy, which is faster


WORKS = {
    "prefill": Work("prefill", 1, 2048),
    "score": Work("score", 4, 2048),
    "decode": Work("decode", 1, 128),
    "decode-sampled": Work("decode", 1, 128, sampled=True),
    "decode-long": Work("decode", 1, 16384),
    "2-streams": Work("decode", 2, 16384),
    "8-streams": Work("decode", 8, 4096),
    "64-streams": Work("decode", 64, 128),
    "64-sampled": Work("decode", 64, 128, sampled=True),
}


def model_of(shape: str, options: argparse.Namespace) -> dict[str, object]:
    """A folder of bench/shapes, with an unmerged adapter on all projections if "+lora" follows its name."""
    name, adapted, _ = shape.partition("+lora")
    folder = HERE / "tiny" if options.tiny else HERE / "shapes" / name
    return {"model": folder, "lora_rank": bool(adapted) and LORA_RANK, "device": options.device}


def prompts_of(model: dict[str, object], work: Work, options: argparse.Namespace) -> list[list[int]]:
    return random_ids(Path(str(model["model"])), work.streams, work.length // (16 if options.tiny else 1))


def rate(ask: Ask, request: dict[str, object], work: Work, prompts: list[list[int]]) -> float:
    """In tokens a second."""
    answers = [ask(request) for _ in range(TURNS)]
    if work.kind == "decode":
        return statistics.median(answer["decode_tokens"] / answer["decode_seconds"] for answer in answers)
    return sum(map(len, prompts)) / statistics.median(answer["seconds"] for answer in answers)


def row(shape: str, name: str, runner: str, tokens_a_second: float) -> str:
    work = WORKS[name]
    tokens = work.streams * (1 if work.kind == "decode" else work.length)
    milliseconds = 1000 * tokens / tokens_a_second
    return f"| {name}, {shape} | {runner} | {tokens_a_second:,.0f} tokens/s | {milliseconds:.3f} ms | |"


def time_isobit(shape: str, ours: Worker, options: argparse.Namespace) -> list[str]:
    rows = []
    with ours:
        for name in options.works:
            work = WORKS[name]
            prompts = prompts_of(model_of(shape, options), work, options)
            requests: dict[str, dict[str, object]] = {
                "prefill": {"prompts": prompts, "max_tokens": 1},
                "score": {"score": prompts},
                "decode": {"prompts": prompts, "passes": NEW_TOKENS - 1},
            }
            # The first streams decode while the others' prompts go in, which lengthens their contexts.
            ours.ask({"context": len(prompts[0]) + 8 * NEW_TOKENS, "sequences": work.streams})
            ours.ask(SAMPLED if work.sampled else GREEDY)
            ours.ask(requests[work.kind])
            rows.append(row(shape, name, "isobit x16", rate(ours.ask, requests[work.kind], work, prompts)))
    return rows


def prepare_isobit(shape: str, options: argparse.Namespace) -> Iterator[Callable[[], list[str]]]:
    """Loads the model. The function that it yields wants the GPU to itself, and returns rows."""
    sizes = {
        "seq_len": max(work.length for work in WORKS.values()) + 8 * NEW_TOKENS,
        "batch_size": max(work.streams for work in WORKS.values()),
    }
    flags = probe.flags(model_of(shape, options) | sizes | {"init": True})
    ours = Worker([options.build / "isobit-probe", *flags])
    ours.ask({"context": 1, "sequences": 1}, options.timeout)
    yield partial(time_isobit, shape, ours, options)


def prepare_peer(
    shape: str, name: str, attention: str, options: argparse.Namespace
) -> Iterator[Callable[[], list[str]]]:
    """As `prepare_isobit`, but for one kind of work, which it compiles."""
    model, work = model_of(shape, options), WORKS[name]
    prompts = prompts_of(model, work, options)
    flags = probe.flags(model | {"seq_len": len(prompts[0]) + NEW_TOKENS, "attention": attention})
    peer = Worker([sys.executable, HERE / "torch_generate.py", *flags])
    request: dict[str, object] = {"prompts": prompts, "scores": work.kind == "score"}
    if work.kind == "decode":
        request = {"prompts": prompts, "max_tokens": NEW_TOKENS, "compiled": True}
    for _ in range(TURNS):  # compiles, and then records its CUDA graph
        peer.ask(request, options.timeout)

    def measure() -> list[str]:
        with peer:
            return [
                row(
                    shape,
                    name,
                    f"transformers, compiled, {attention}",
                    rate(peer.ask, request, work, prompts),
                )
            ]

    yield measure


def preparations(shape: str, options: argparse.Namespace) -> dict[str, Iterator[Callable[[], list[str]]]]:
    found = {f"{shape}, isobit": prepare_isobit(shape, options)}
    for name in options.works if options.peers else []:
        kinds = ["sdpa", "flex_attention"] if WORKS[name].kind == "decode" else ["sdpa"]
        for attention in [] if WORKS[name].sampled else kinds:
            found[f"{name}, {shape}, {attention}"] = prepare_peer(shape, name, attention, options)
    return found
