"""The parts of the command that rest on Python's libraries."""

import argparse
import contextlib
import json
import signal
import subprocess
import sys
from pathlib import Path

from isobit.callbacks import Rewards, Step
from isobit.gguf import export
from isobit.reporters import reporters


def export_command(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        "isobit export", description="Writes model.gguf and an Ollama Modelfile."
    )
    parser.add_argument("--model", required=True, help="a folder, or a hub name")
    parser.add_argument("--adapter", help="a LoRA adapter to merge in")
    parser.add_argument("--out", required=True, metavar="FOLDER", help="a new or empty folder")
    parser.add_argument(
        "--dtype", choices=["f16", "q8_0"], type=str.lower, default="f16", help="(default f16)"
    )
    print(export(**vars(parser.parse_args(arguments))))
    return 0


def _read_step(line: str) -> Step:
    row = {"eval_loss": None} | json.loads(line)
    for prefix in ("", "eval_"):
        if f"{prefix}accuracy" in row:
            keys = ("chosen_reward", "rejected_reward", "accuracy")
            row[f"{prefix}rewards"] = Rewards(*(row.pop(prefix + key) for key in keys))
    return Step(**row)


def train_and_report(command: list[str], report_to: str, out: str) -> int:
    """Runs the C command, and passes the steps that it prints on to the reporters."""
    chosen = reporters(report_to, Path(out))
    with contextlib.ExitStack() as endings:
        for reporter in chosen:
            endings.callback(reporter.on_end)
        child = endings.enter_context(
            subprocess.Popen([*command, "--json"], stdout=subprocess.PIPE, text=True)
        )
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if signal.getsignal(number) != signal.SIG_IGN:
                signal.signal(number, lambda received, _: child.send_signal(received))
        for line in child.stdout or ():
            if "--json" in command:
                print(line, end="", flush=True)
            step = _read_step(line)
            for reporter in list(chosen):
                try:
                    reporter.on_step(step)
                except Exception as error:
                    print(
                        f"isobit: the run goes on without {type(reporter).__name__}: {error}", file=sys.stderr
                    )
                    chosen.remove(reporter)
    return child.returncode if child.returncode >= 0 else 128 - child.returncode
