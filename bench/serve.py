"""Puts `isobit serve` and llama.cpp's llama-server under the same load.

`throughput` times 16 clients, which send distinct prompts. Neither server speculates or reuses a prefix.
`editing` times one client's decoding with speculation, on replies that mostly repeat their prompts.
`sameness` counts the answers to 200 seeded requests that change when other requests run beside them.
"""

import argparse
import itertools
import json
import os
import random
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import llama_cpp
import probe
import speed
from serving import Json, Server, ask, ask_shuffled, mixed_requests, run_server, stream_chunks

PEER_TYPES = {"x16": ["f16", "bf16"], "x8": ["q8_0"]}
SERVERS = ["isobit", "llama-server"]
CONTEXT = 512
TABLE_HEAD = "| work | isobit | llama-server | ratio | its best setting |\n|---|---|---|---|---|"

EDITS = [
    """Rename the variable `total` to `result`, and repeat the whole function.

```python
def average_price(orders, tax_rate):
    if not orders:
        raise ValueError("there are no orders")
    total = 0.0
    count = 0
    for order in orders:
        if order.cancelled or order.quantity <= 0:
            continue
        total += order.price * order.quantity
        count += order.quantity
    if count == 0:
        return None
    return round(total * (1 + tax_rate) / count, 2)
```""",
    """Correct the spelling in this text, and repeat it in full.

The ferry leaves the harbour at seven each morning and reaches the island an hour later. Passengers with \
bicycles should arive early, because the lower deck fills quickly in summer. Tickets can be bought on \
board, but the office on the pier gives a discount for a return journey. In bad wether the crossing may \
be cancelled at short notice, and tickets are then valid on the next day.""",
]


def has_weights(model: Path) -> bool:
    return any(model.glob("*.safetensors"))


def isobit_command(options: argparse.Namespace, math: str, sequences: int, **more: object) -> list[object]:
    settings = {"model": options.model, "init": not has_weights(options.model), "math": math, "device": "cpu"}
    settings |= {"threads": options.threads, "sequences": sequences, "context": CONTEXT, **more}
    return [options.build / "isobit", "serve", "--no-generation-config", *probe.flags(settings)]


def peer_command(options: argparse.Namespace, dtype: str, sequences: int, *more: object) -> list[object]:
    source = options.llama_cpp or llama_cpp.build(options.cache, llama_cpp.SERVER)
    if has_weights(options.model):
        gguf = llama_cpp.convert(source, options.model, dtype, options.cache)
    else:
        gguf = llama_cpp.seeded(options.model, dtype, options.cache)
    sizes = ["-t", options.threads, "-np", sequences, "-c", sequences * CONTEXT]
    return [source / llama_cpp.SERVER, "-m", gguf, "--host", "127.0.0.1", "--offline", *sizes, *more]


def count_tokens(server: Server, request: Json) -> int:
    status, body = server.fetch("/v1/completions", request)
    if status != 200:
        raise RuntimeError(body)
    return int(json.loads(body)["usage"]["completion_tokens"])


def throughput(command: list[object], options: argparse.Namespace) -> speed.Sample:
    """New tokens a second, with the time for the prompts included. Replies differ in length."""
    count = options.clients * options.rounds
    prompts = speed.random_ids(options.model, count, options.prompt)
    chance = random.Random(0)
    sampling = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0, "ignore_eos": True}
    requests = [
        {
            "prompt": prompt,
            "max_tokens": round(options.new * chance.uniform(0.75, 1.25)),
            "seed": seed,
            **sampling,
        }
        for seed, prompt in enumerate(prompts)
    ]
    with run_server(command) as server, ThreadPoolExecutor(options.clients) as pool:
        send = partial(count_tokens, server)
        list(pool.map(send, [{"prompt": [5], "max_tokens": 2}] * options.clients))
        started = time.perf_counter()
        tokens = sum(pool.map(send, requests))
        return speed.Sample(tokens / (time.perf_counter() - started))


def report_throughput(options: argparse.Namespace) -> None:
    rows = []
    for math in options.math:
        ours = isobit_command(options, math, options.clients, draft_tokens=0, no_prefix_reuse=True)
        peers: dict[str, speed.Contender] = {}
        for dtype, flash, cache in itertools.product(PEER_TYPES[math], ["on", "off"], ["unified", "split"]):
            flags = ["-fa", flash, "-kvu" if cache == "unified" else "-no-kvu", "--cache-ram", 0]
            command = peer_command(options, dtype, options.clients, *flags, "--no-cache-prompt")
            peers[f"{dtype} flash {flash} {cache} cache"] = partial(throughput, command, options)
        work = f"{math}, {options.clients} clients, {options.prompt} + {options.new} tokens"
        rows += speed.compare(work, partial(throughput, ours, options), peers, options)
    print(TABLE_HEAD, *rows, sep="\n")


def editing_speed(command: list[object]) -> speed.Sample:
    """Tokens a second after each reply's first."""
    tokens, seconds = 0, 0.0
    settings = {
        "temperature": 0,
        "max_tokens": 200,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    with run_server(command) as server:
        ask(server, {"prompt": "Hello", "max_tokens": 20})
        for edit in EDITS:
            request = {"messages": [{"role": "user", "content": edit}], **settings}
            with closing(server.send("/v1/chat/completions", request)) as connection:
                lines = [(time.perf_counter(), line.decode()) for line in connection.getresponse()]
            chunks = stream_chunks("".join(line for _, line in lines))
            first = next(n for n, chunk in enumerate(chunks) if chunk["choices"][0]["delta"].get("content"))
            tokens += chunks[-1]["usage"]["completion_tokens"] - 1
            seconds += lines[-1][0] - lines[2 * first][0]
    return speed.Sample(tokens / seconds)


def report_editing(options: argparse.Namespace) -> None:
    plain: dict[str, list[object]] = {"none": ["none"]}
    methods: dict[str, list[object]] = {kind: [kind] for kind in ["ngram-simple", "ngram-map-k", "ngram-mod"]}
    for match, draft in [(3, 7), (3, 15), (6, 15)]:
        sizes = ["--spec-ngram-simple-size-n", match, "--spec-ngram-simple-size-m", draft]
        methods[f"ngram-simple n={match} m={draft}"] = ["ngram-simple", *sizes]
    rows = []
    for math in options.math:
        ours = partial(editing_speed, isobit_command(options, math, 1))
        for title, choices in [("plain", plain), ("speculating", methods)]:
            peers: dict[str, speed.Contender] = {}
            for dtype, name in itertools.product(PEER_TYPES[math], choices):
                command = peer_command(options, dtype, 1, "--spec-type", *choices[name])
                peers[f"{dtype} {name}"] = partial(editing_speed, command)
            rows += speed.compare(f"{math}, editing, beside a {title} peer", ours, peers, options)
    print(TABLE_HEAD, *rows, sep="\n")


def count_changes(expected: list[list[Json]], found: list[list[Json]]) -> str:
    pairs = list(zip(expected, found, strict=True))
    texts = sum([a["text"] for a in first] != [a["text"] for a in second] for first, second in pairs)
    return f"{texts} ({sum(first != second for first, second in pairs)})"


def report_sameness(options: argparse.Namespace) -> None:
    words = options.text.read_text(encoding="utf-8-sig").split()

    def excerpt(length: int, seed: int) -> str:
        start = random.Random(seed).randrange(len(words) - length)
        return " ".join(words[start : start + length]) + " "

    requests = mixed_requests(200, excerpt)
    math = options.math[0]
    servers: Mapping[str, list[list[object]]] = {
        "isobit": [isobit_command(options, math, 32, draft_tokens=tokens) for tokens in [0, 15]],
        "llama-server": [
            peer_command(options, PEER_TYPES[math][0], 32, "--spec-type", kind)
            for kind in ["none", "ngram-simple"]
        ],
    }
    print(
        "Answers whose text differs (or whose text or log-probabilities do) from those given one at a time\n"
    )
    print("| server | speculation |", *(f"{n} at once |" for n in options.at_once))
    print("|---" * (2 + len(options.at_once)) + "|")
    for name in options.servers:
        commands = servers[name]
        with run_server(commands[0]) as server:
            expected = [ask(server, request) for request in requests]
        for speculation, command in zip(["off", "on"], commands, strict=True):
            cells = []
            for clients in options.at_once:
                with run_server(command) as server:
                    cells.append(
                        count_changes(expected, ask_shuffled(server, requests, clients, seed=clients))
                    )
            print(f"| {name} | {speculation} |", " | ".join(cells), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"throughput": report_throughput, "editing": report_editing, "sameness": report_sameness}
    parser.add_argument("part", choices=parts)
    probe.add_arguments(parser)
    llama_cpp.add_arguments(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--math", nargs="+", choices=PEER_TYPES, default=list(PEER_TYPES))
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--clients", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=1, help="requests for each client")
    parser.add_argument("--prompt", type=int, default=128, help="tokens in each prompt")
    parser.add_argument("--new", type=int, default=128, help="tokens in a reply, on average")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument(
        "--peer", default="", help='try only settings with these words, such as "bf16 on split"'
    )
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=SERVERS, help="for `sameness`")
    parser.add_argument("--at-once", type=int, nargs="+", default=[1, 8, 32], help="clients for `sameness`")
    parser.add_argument(
        "--text", type=Path, default=speed.HERE.parent / "LICENSE", help="the source of its prompts"
    )
    options = parser.parse_args()
    options.cache.mkdir(parents=True, exist_ok=True)
    parts[options.part](options)


if __name__ == "__main__":
    main()
