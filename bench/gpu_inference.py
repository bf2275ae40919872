"""The rows of gpu.py's table that time one stream of generation: isobit beside transformers."""

import argparse
import statistics
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import probe
from speed import random_ids
from worker import Worker

HERE = Path(__file__).resolve().parent
NEW_TOKENS, TURNS = 40, 3
Ask = Callable[[dict[str, object]], dict[str, float]]


def median_seconds(ask: Ask, prompt: list[int], max_tokens: int) -> float:
    request: dict[str, object] = {"prompt": prompt, "max_tokens": max_tokens}
    return statistics.median(ask(request)["seconds"] for _ in range(TURNS))


def warm_up(ask: Ask, prompts: list[list[int]]) -> None:
    """Some kernels are chosen for each length of the cache, so every length is met once."""
    for prompt in prompts:
        ask({"prompt": prompt, "max_tokens": NEW_TOKENS})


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
        return rows(f"isobit ({ours.ask({})['runtime']})", ours.ask, prompts)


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
    yield partial(time_isobit, work, prompts, options)
    if options.peers:
        peer = Worker([sys.executable, HERE / "torch_generate.py", *probe.flags(work)])
        for compiled in (False, True):
            warm_up(ask_peer(peer, compiled, options), prompts)
        yield partial(time_peer, peer, prompts, options)
