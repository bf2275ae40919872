"""The rows of gpu.py's table that time generation, of one stream and of many: isobit beside transformers."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import probe
from gpu_training import MATHS
from speed import random_ids
from worker import Worker

HERE = Path(__file__).resolve().parent
NEW_TOKENS, TURNS, STREAMS = 40, 3, 64
Ask = Callable[[dict[str, object]], dict[str, float]]


def median_seconds(ask: Ask, prompt: list[int], max_tokens: int) -> float:
    request: dict[str, object] = {"prompts": [prompt], "max_tokens": max_tokens}
    return statistics.median(ask(request)["seconds"] for _ in range(TURNS))


def warm_up(ask: Ask, prompts: list[list[int]]) -> None:
    """Some kernels are chosen for each length of the cache, so every length is met once."""
    for prompt in prompts:
        ask({"prompts": [prompt], "max_tokens": NEW_TOKENS})


def rows(name: str, ask: Ask, prompts: list[list[int]]) -> list[str]:
    """A request for one token gives the time to the first; what a longer one adds is decoding."""
    table = []
    for prompt in prompts:
        first = median_seconds(ask, prompt, 1)
        whole = median_seconds(ask, prompt, NEW_TOKENS)
        figures = {
            f"prefill {len(prompt)}, to the first token": (len(prompt), first),
            f"prefill {len(prompt)} and {NEW_TOKENS} new tokens": (NEW_TOKENS, whole),
            f"decode a token after {len(prompt)}": (1, (whole - first) / (NEW_TOKENS - 1)),
        }
        for work, (tokens, seconds) in figures.items():
            table.append(
                f"| {work} | {name} | {tokens / seconds:,.0f} tokens/s | {1000 * seconds:.2f} ms | |"
            )
    return table


def time_isobit(work: dict[str, object], prompts: list[list[int]], options: argparse.Namespace) -> list[str]:
    with Worker([options.build / "isobit-probe", *probe.flags(work | {"init": True})]) as ours:
        warm_up(ours.ask, prompts)
        return rows(f"isobit {work['math']} ({ours.ask({})['runtime']})", ours.ask, prompts)


def ask_peer(peer: Worker, compiled: bool, options: argparse.Namespace) -> Ask:
    return lambda request: peer.ask(request | {"compiled": compiled}, options.timeout)


def time_peer(peer: Worker, prompts: list[list[int]], options: argparse.Namespace) -> list[str]:
    with peer:
        eager = rows("transformers, eager", ask_peer(peer, False, options), prompts)
        return eager + rows("transformers, compiled", ask_peer(peer, True, options), prompts)


def prepare(model: Path, options: argparse.Namespace) -> Iterator[Callable[[], list[str]]]:
    """Compiles the peer. Each function that it yields wants the GPU to itself, and returns rows."""
    prompts = [random_ids(model, 1, length)[0] for length in (13, options.seq_len // 2, options.seq_len)]
    work = {"model": model, "seq_len": options.seq_len + NEW_TOKENS, "device": options.device}
    for math in MATHS:
        yield partial(time_isobit, work | {"math": math}, prompts, options)
    if options.peers:
        peer = Worker([sys.executable, HERE / "torch_generate.py", *probe.flags(work)])
        for compiled in (False, True):
            warm_up(ask_peer(peer, compiled, options), prompts)
        yield partial(time_peer, peer, prompts, options)


def stream_row(name: str, prompts: list[list[int]], answer: dict[str, float]) -> str:
    rate = answer["decode_tokens"] / answer["decode_seconds"]
    work = f"decode {len(prompts)} streams after {len(prompts[0])}"
    return f"| {work} | {name} | {rate:,.0f} tokens/s | {1000 * len(prompts) / rate:.2f} ms | |"


def time_our_streams(
    model: Path, math: str, prompts: list[list[int]], options: argparse.Namespace
) -> list[str]:
    """The first streams decode while the others' prompts go in, which lengthens their contexts."""
    context = 2 * len(prompts[0]) + 2 * NEW_TOKENS
    work = {"model": model, "init": True, "seq_len": context, "batch_size": STREAMS, "device": options.device}
    with Worker([options.build / "isobit-probe", *probe.flags(work | {"math": math})]) as ours:
        request = {"prompts": prompts, "passes": NEW_TOKENS - 1}
        ours.ask(request)
        return [stream_row(f"isobit {math} ({ours.ask({})['runtime']})", prompts, ours.ask(request))]


def time_peer_streams(
    name: str, peer: Worker, prompts: list[list[int]], options: argparse.Namespace
) -> list[str]:
    with peer:
        answer = ask_peer(peer, True, options)({"prompts": prompts, "max_tokens": NEW_TOKENS})
    return [stream_row(name, prompts, answer)]


def prepare_streams(
    model: Path, length: int, attention: str | None, options: argparse.Namespace
) -> Iterator[Callable[[], list[str]]]:
    """As `prepare`: for isobit, or for the peer with that attention and a cache of just the size needed."""
    prompts = random_ids(model, STREAMS, length)
    if attention is None:
        for math in MATHS:
            yield partial(time_our_streams, model, math, prompts, options)
        return
    work = {"model": model, "seq_len": length + NEW_TOKENS, "device": options.device, "attention": attention}
    peer = Worker([sys.executable, HERE / "torch_generate.py", *probe.flags(work)])
    ask_peer(peer, True, options)({"prompts": prompts, "max_tokens": NEW_TOKENS})
    yield partial(time_peer_streams, f"transformers, compiled, {attention}", peer, prompts, options)
