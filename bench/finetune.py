"""Fine-tunes on questions and answers with isobit and with TRL's SFTTrainer, and prints a table of both.

Each of TRL's settings first runs a few steps. The fastest then runs the whole recipe, as isobit does. The
time and the memory are those of the whole command, evaluating and saving included. transformers and PEFT then
load both results and score the same held-out tokens in f32.
"""

import argparse
import ctypes.util
import itertools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import probe

HERE = Path(__file__).resolve().parent
RECIPES: dict[str, dict[str, object]] = {"full": {"lr": 1e-4}, "lora": {"lr": 1e-3, "lora_rank": 16}}
PRECISIONS = ["f32", "autocast", "bf16"]
BATCHINGS = ["padded", "single", "grouped", "packed"]
BATCH_SIZE, TRIAL_STEPS = 8, 3


def measure(name: str, command: list[str], environment: dict[str, str]) -> probe.Run:
    run = probe.run_trainer(command, environment)
    steps = f"{sum(run.step_seconds):.1f} s of it in steps"
    print(f"{name}: {run.seconds:.1f} s, {steps}, {run.peak_mib:,.0f} MiB", file=sys.stderr)
    return run


def write_chats(options: argparse.Namespace, folder: Path) -> None:
    """Writes the file's first rows to train on, and its last to hold out."""
    rows = [
        json.loads(line) for line in options.data.read_text(encoding="utf-8-sig").split("\n") if line.strip()
    ]
    if len(rows) < options.steps * BATCH_SIZE + options.held_out:
        sys.exit(f"{options.data} has only {len(rows)} rows; lower --steps or --held-out")
    for name, part in ("train", rows[: options.steps * BATCH_SIZE]), ("held", rows[-options.held_out :]):
        chats = (
            {
                "prompt": [{"role": "user", "content": row["question"]}],
                "completion": [{"role": "assistant", "content": row["answer"]}],
            }
            for row in part
        )
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))


def run_isobit(flags: dict[str, object], options: argparse.Namespace) -> probe.Run:
    ours = {"no_shuffle": True, "eval_every": 0, "device": "cpu", "json": True}
    return measure("isobit", [str(options.build / "isobit"), "train", *probe.flags(flags | ours)], {})


def run_trl(flags: dict[str, object], setting: tuple[str, str]) -> probe.Run:
    environment = {"HF_HUB_OFFLINE": "1"}
    if tcmalloc := ctypes.util.find_library("tcmalloc_minimal"):
        environment |= {"LD_PRELOAD": tcmalloc, "THP_MEM_ALLOC_ENABLE": "1"}
    flags = flags | {"precision": setting[0], "batching": setting[1]}
    command = [sys.executable, str(HERE / "trl_finetune.py"), *probe.flags(flags)]
    return measure(f"TRL {' '.join(setting)}", command, environment)


def fastest_setting(flags: dict[str, object], options: argparse.Namespace, folder: Path) -> tuple[str, str]:
    # Without bf16 instructions, bf16 is many times slower than f32.
    precisions = PRECISIONS if "bf16" in Path("/proc/cpuinfo").read_text() else ["f32"]
    # Weights that are held in bf16 round most updates away, which is another recipe, and a worse one.
    if "lora_rank" not in flags and "bf16" not in options.peer.split():
        precisions = [precision for precision in precisions if precision != "bf16"]
    settings = [s for s in itertools.product(precisions, BATCHINGS) if set(options.peer.split()) <= set(s)]
    if not settings:
        sys.exit(f"--peer takes a word of {precisions}, of {BATCHINGS}, or one of each")
    if len(settings) == 1:
        return settings[0]
    # One whole epoch, so that every order of the rows holds the same work.
    rows = (folder / "train.jsonl").read_text().splitlines(keepends=True)
    (folder / "trial.jsonl").write_text("".join(rows[: TRIAL_STEPS * BATCH_SIZE]))
    trial = flags | {"data": folder / "trial.jsonl", "steps": TRIAL_STEPS, "eval_data": False}
    return min(settings, key=lambda setting: sum(run_trl(trial, setting).step_seconds))


def ask_isobit(options: argparse.Namespace, command: str, model: Path, data: Path) -> list[dict[str, Any]]:
    flags = probe.flags({"model": model, "data": data, "json": True})
    output = subprocess.check_output([str(options.build / "isobit"), command, *flags])
    return [json.loads(line) for line in output.splitlines()]


def transformers_loss(folder: Path, examples: list[dict[str, Any]]) -> float:
    import peft
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    is_adapter = (folder / "adapter_config.json").exists()
    factory = peft.AutoPeftModelForCausalLM if is_adapter else transformers.AutoModelForCausalLM
    model = factory.from_pretrained(folder, dtype=torch.float32)
    total, targets = 0.0, 0
    with torch.no_grad():
        for example in examples:
            ids, labels = (torch.tensor([example[key]]) for key in ("input_ids", "labels"))
            count = int((labels[0, 1:] != -100).sum())
            total += count * float(model(input_ids=ids, labels=labels).loss)
            targets += count
    return total / targets


def isobit_loss(options: argparse.Namespace, model: Path, data: Path) -> float:
    rows = ask_isobit(options, "score", model, data)
    return float(sum(row["loss"] * row["targets"] for row in rows) / sum(row["targets"] for row in rows))


def time_both(kind: str, options: argparse.Namespace, folder: Path) -> list[str]:
    data = {"model": options.model, "data": folder / "train.jsonl", "eval_data": folder / "held.jsonl"}
    flags = (
        RECIPES[kind] | data | {"steps": options.steps, "batch_size": BATCH_SIZE, "threads": options.threads}
    )
    theirs_flags = flags | {"out": folder / f"trl-{kind}"}
    setting = fastest_setting(theirs_flags, options, folder)
    ours = run_isobit(flags | {"out": folder / f"isobit-{kind}", "overwrite": True}, options)
    theirs = run_trl(theirs_flags, setting)
    our_steps, their_steps = sum(ours.step_seconds), sum(theirs.step_seconds)
    return [
        f"| {kind}: whole command | {ours.seconds:.1f} s | {theirs.seconds:.1f} s ({', '.join(setting)}) "
        f"| {theirs.seconds / ours.seconds:.2f}x as fast |",
        f"| {kind}: updates alone | {our_steps:.1f} s | {their_steps:.1f} s "
        f"| {their_steps / our_steps:.2f}x as fast |",
        f"| {kind}: peak memory | {ours.peak_mib:,.0f} MiB | {theirs.peak_mib:,.0f} MiB "
        f"| {ours.peak_mib / theirs.peak_mib:.2f}x |",
    ]


def score_both(kind: str, options: argparse.Namespace, folder: Path) -> list[str]:
    held, results = folder / "held.jsonl", [folder / f"isobit-{kind}", folder / f"trl-{kind}"]
    examples = ask_isobit(options, "data", options.model, held)
    losses = {
        "transformers": [transformers_loss(result, examples) for result in results],
        "`isobit score`": [isobit_loss(options, result, held) for result in results],
    }
    return [
        f"| {kind}: held-out loss by {scorer} | {ours:.4f} | {theirs:.4f} | {ours / theirs - 1:+.2%} |"
        for scorer, (ours, theirs) in losses.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help='JSON Lines with "question" and "answer", such as GSM8K')
    probe.add_arguments(parser)
    parser.set_defaults(model="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kinds", nargs="+", choices=list(RECIPES), default=list(RECIPES))
    parser.add_argument("--steps", type=int, default=24, help=f"updates of {BATCH_SIZE} rows each")
    parser.add_argument("--held-out", type=int, default=32, help="rows")
    parser.add_argument(
        "--peer", default="", help='try only settings with these words, such as "bf16 single"'
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--keep", type=Path, help="a folder to leave the results in")
    parser.add_argument(
        "--only", choices=["time", "score"], help="do one half; scoring reads an earlier --keep"
    )
    options = parser.parse_args()
    if options.steps < 1 or options.held_out < 1 or (options.only == "score" and not options.keep):
        parser.error("--steps and --held-out must be positive, and --only score needs --keep")

    # A child's peak memory counts what it was forked from, so all timing comes before PyTorch is imported.
    halves = [
        half for name, half in (("time", time_both), ("score", score_both)) if options.only in (None, name)
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = (options.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        write_chats(options, folder)
        rows = [row for half in halves for kind in options.kinds for row in half(kind, options, folder)]
    print(f"{options.threads} threads\n\n| | isobit | TRL | ratio |\n|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
