"""Times a short and a long reply through the command, C, Python and HTTP, beside llama.cpp at 16 bits.

PYTHONPATH=python python bench/interfaces.py plays.txt

The commands are timed whole, loading included, and the servers from a client. The peer of C and Python is the
time that llama-server reports for its own work. Nothing speculates or reuses a prefix.
"""

import argparse
import json
import os
import statistics
import subprocess
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import llama_cpp
import probe
from serving import Server, run_server
from worker import Worker

import isobit

# Characters of the prompt, and new tokens.
JOBS = {"short": (30, 8), "long": (5000, 200)}
CONTEXT = 2048
Timer = Callable[[str, int], float]


def timed(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def by_command(command: list[object], count_flag: str, prompt: str, new: int) -> float:
    words = [*map(str, command), "--prompt", prompt, count_flag, str(new), "--ignore-eos"]
    return timed(partial(subprocess.run, words, stdin=subprocess.DEVNULL, capture_output=True, check=True))


def by_http(server: Server, prompt: str, new: int, reported: bool = False) -> float:
    request = {"prompt": prompt, "max_tokens": new, "temperature": 0, "ignore_eos": True}
    started = time.perf_counter()
    answer = json.loads(server.fetch("/v1/completions", request)[1])
    seconds = time.perf_counter() - started
    if answer["usage"]["completion_tokens"] != new:
        raise RuntimeError(answer)
    return (
        (answer["timings"]["prompt_ms"] + answer["timings"]["predicted_ms"]) / 1000 if reported else seconds
    )


def report(pairs: dict[str, tuple[Timer, Timer]], options: argparse.Namespace) -> None:
    print("| interface | isobit, ms | llama.cpp, ms | ratio |\n|---|---|---|---|")
    for job, (characters, new) in JOBS.items():
        prompt = options.text.read_text()[:characters]
        for name, pair in pairs.items():
            turns = [[timer(prompt, new) for timer in pair] for _ in range(options.turns)]
            ours, theirs = (1000 * statistics.median(side) for side in zip(*turns, strict=True))
            print(f"| {name}, {job} | {ours:,.0f} | {theirs:,.0f} | {theirs / ours:.2f}x |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path, help="the prompts come from its start")
    probe.add_arguments(parser)
    llama_cpp.add_arguments(parser)
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    source = options.llama_cpp
    for program in () if source else (llama_cpp.COMPLETION, llama_cpp.SERVER):
        source = llama_cpp.build(options.cache, program)
    gguf = llama_cpp.convert(source, options.model, "f16", options.cache)
    theirs = ["-m", gguf, "-t", options.threads, "-c", CONTEXT, "-fa", "on", "--fit", "off", "--offline"]
    ours = probe.flags(
        {"model": options.model, "device": "cpu", "threads": options.threads, "draft_tokens": 0}
    )
    command = options.build / "isobit"
    with (
        isobit.Model(
            options.model, device="cpu", threads=options.threads, draft_tokens=0, prefix_reuse=False
        ) as model,
        Worker([options.build / "isobit-probe", *ours, f"--seq-len={CONTEXT}"]) as library,
        run_server([command, "serve", *ours, "--no-prefix-reuse"]) as server,
        run_server(
            [source / llama_cpp.SERVER, *theirs, "-np", 1, "--no-cache-prompt", "--cache-ram", 0]
        ) as peer,
    ):

        def by_c(prompt: str, new: int) -> float:
            return float(
                library.ask({"prompt": list(map(int, model.tokenize(prompt))), "max_tokens": new})["seconds"]
            )

        def by_python(prompt: str, new: int) -> float:
            return timed(partial(model.generate, prompt, max_tokens=new, temperature=0, ignore_eos=True))

        completion = [source / llama_cpp.COMPLETION, *theirs, "--temp", 0, "--no-warmup", "-no-cnv"]
        pairs: dict[str, tuple[Timer, Timer]] = {
            "command": (
                partial(by_command, [command, "generate", *ours, "--temperature=0"], "--max-tokens"),
                partial(by_command, completion, "-n"),
            ),
            "C": (by_c, partial(by_http, peer, reported=True)),
            "Python": (by_python, partial(by_http, peer, reported=True)),
            "HTTP": (partial(by_http, server), partial(by_http, peer)),
        }
        report(pairs, options)


if __name__ == "__main__":
    main()
