"""Times the first token of a long prompt on the CPU alone, and with a helper whose memory is capped."""

import argparse
import contextlib
import json
import random
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import probe
from worker import Worker

CAPS = {"half": 0.5, "all": 1.0}


def feed_forward_seconds(worker: Worker, width: int, request: object) -> float:
    """The CPU's time in the feed-forward products, with their tails."""
    before, _, after = (worker.ask(each, 300) for each in ({}, request, {}))
    names = [name for name in after["kernels"] if name.startswith("product") and str(width) in name]
    return float(sum(after["kernels"][name] - before["kernels"][name] for name in names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=probe.BUILD)
    parser.add_argument("--shape", type=Path, default=Path(__file__).parent / "shapes/1b")
    parser.add_argument("--helper", default="cuda:0")
    parser.add_argument("--math", default="x16", choices=["x16", "x8"])
    parser.add_argument("--tokens", type=int, default=2048)
    parser.add_argument("--turns", type=int, default=3)
    options = parser.parse_args()
    config = json.loads((options.shape / "config.json").read_text())
    weights = 3 * config["hidden_size"] * config["intermediate_size"] * config["num_hidden_layers"]
    mib = weights * (1 if options.math == "x8" else 2) / 2**20
    prompt = random.Random(0).choices(range(config["vocab_size"]), k=options.tokens)
    request = {"prompt": prompt, "max_tokens": 1}
    shared = {"model": options.shape, "init": True, "device": "cpu", "math": options.math}
    settings: dict[str, dict[str, object]] = {"alone": {}}
    settings |= {
        name: {"helper": options.helper, "helper_memory": int(mib * cap)} for name, cap in CAPS.items()
    }

    with contextlib.ExitStack() as stack:

        def start(more: dict[str, object]) -> Worker:
            flags = probe.flags(shared | more | {"seq_len": options.tokens + 1})
            return stack.enter_context(Worker([options.build / "isobit-probe", *flags]))

        workers = {name: start(more) for name, more in settings.items()}
        profiled = start({"dispatch": "separate"})
        # The first helper calibrates undisturbed, and the others load side by side.
        workers["half"].ask(request, 300)
        with ThreadPoolExecutor() as pool:
            list(pool.map(lambda w: w.ask(request, 300), [workers["alone"], workers["all"], profiled]))
        in_products = feed_forward_seconds(profiled, config["intermediate_size"], request)
        turns = [{name: w.ask(request, 300) for name, w in workers.items()} for _ in range(options.turns)]
        helpers = {name: workers[name].ask({})["helper"] for name in CAPS}
        print(workers["alone"].ask({})["runtime"], "in", options.math)

    if len({answer["logprob"] for turn in turns for answer in turn.values()}) != 1:
        raise SystemExit("the log-probabilities differ")
    seconds = {name: statistics.median(turn[name]["seconds"] for turn in turns) for name in workers}
    host_rate, alone = weights * options.tokens / in_products, seconds["alone"]
    print("| the helper's memory | first token | speed-up | the rates allow | rates, CPU and helper |")
    print(f"|---|---|---|---|---|\n| none | {1e3 * alone:,.0f} ms | | | |")
    for name, cap in CAPS.items():
        rate = helpers[name]["multiply_adds"] / helpers[name]["seconds"]
        allowed = alone / (alone - in_products * min(cap, rate / (rate + host_rate)))
        print(
            f"| {helpers[name]['bytes'] >> 20:,} MiB, {name} of the feed-forward weights "
            f"| {1e3 * seconds[name]:,.0f} ms | {alone / seconds[name]:.2f}x | {allowed:.2f}x "
            f"| {2e-12 * host_rate:.2f} and {2e-12 * rate:.1f} TOP/s |"
        )


if __name__ == "__main__":
    main()
