"""Starting small training runs, and reading what they leave."""

import hashlib
import json
import random

from small_models import VOCABULARY, write_jsonl

TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"


def write_ids(path, rows, seed=0, longest=24):
    """Rows of random tokens, each of another length while there are lengths left."""
    chance = random.Random(seed)
    lengths = [2 + i % (longest - 1) for i in range(rows)]
    return write_jsonl(path, [{"input_ids": chance.choices(range(3, VOCABULARY), k=n)} for n in lengths])


def flags(**settings):
    """Keywords as flags. True is a bare flag, and None leaves one out."""
    words = []
    for name, value in settings.items():
        if value is not None:
            words += ["--" + name.replace("_", "-")] + ([] if value is True else [str(value)])
    return words


def read_log(run):
    return [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]


def read_record(run):
    return json.loads((run / "run.json").read_text())


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def outcome(run):
    """The bytes that a recipe promises."""
    return sha256(run / "model.safetensors"), (run / "log.jsonl").read_text()


def snapshot(folder):
    return {str(path.relative_to(folder)): sha256(path) for path in folder.rglob("*") if path.is_file()}


def checkpoint_steps(run):
    return sorted(int(path.name.removeprefix("step-")) for path in run.glob("checkpoints/step-*"))


def flip_last_bit(path):
    data = bytearray(path.read_bytes())
    data[-4] ^= 1
    path.write_bytes(data)


class Trainer:
    """Trains into folders under `root`. Keywords are flags, which add to or replace the usual ones."""

    def __init__(self, isobit, model, root):
        self.isobit, self.root = isobit, root
        self.model, self.data = model, write_ids(root / "rows.jsonl", 10)

    def arguments(self, out, **settings):
        usual = {"model": self.model, "data": self.data, "batch_size": 2, "seq_len": 32, "lr": 1e-2}
        return ["train", *flags(**{**usual, "out": self.root / out, **settings})]

    def __call__(self, out="run", **settings):
        self.result = self.isobit(*self.arguments(out, **settings))
        return self.root / out

    def fails(self, out="run", **settings):
        return self.isobit.fails(*self.arguments(out, **settings))
