"""Callbacks that send a run's curves to TensorBoard or to Weights & Biases."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from isobit._extras import require
from isobit.callbacks import Callback, Step
from isobit.errors import InvalidError


def _scalars(step: Step) -> dict[str, float]:
    """Under the names that transformers uses."""
    scalars = {f"train/{name}": getattr(step, name) for name in ("loss", "learning_rate", "grad_norm")}
    scalars["train/tokens_per_second"] = step.tokens / step.seconds
    for stage, rewards in ("train", step.rewards), ("eval", step.eval_rewards):
        if rewards:
            scalars[f"{stage}/rewards/chosen"] = rewards.chosen
            scalars[f"{stage}/rewards/rejected"] = rewards.rejected
            scalars[f"{stage}/rewards/margins"] = rewards.chosen - rewards.rejected
            scalars[f"{stage}/rewards/accuracies"] = rewards.accuracy
    return scalars if step.eval_loss is None else {**scalars, "eval/loss": step.eval_loss}


class TensorBoard(Callback):
    def __init__(self, out: Path):
        self._library, self._folder = require("tensorboardX", "tensorboard"), out / "tensorboard"
        self._writer: Any = None

    def on_step(self, step: Step) -> None:
        if not self._writer:
            # Purging hides what an earlier run wrote for the steps that are now taken again.
            self._writer = self._library.SummaryWriter(str(self._folder), purge_step=step.step, flush_secs=10)
        for name, value in _scalars(step).items():
            self._writer.add_scalar(name, value, step.step)

    def on_end(self) -> None:
        if self._writer:
            self._writer.close()


class WandB(Callback):
    """Joins the active W&B run, or starts one that the WANDB_ variables configure."""

    def __init__(self, out: Path):
        self._library, self._out = require("wandb", "wandb"), out
        self._own_run: Any = None

    def on_step(self, step: Step) -> None:
        if not self._library.run:
            recipe = json.loads((self._out / "run.json").read_text(encoding="utf-8"))["recipe"]
            self._own_run = self._library.init(dir=self._out, config=recipe)
        self._library.run.log(_scalars(step), step=step.step)

    def on_end(self) -> None:
        if self._own_run:
            self._own_run.finish()


def reporters(names: str | Iterable[str], out: Path) -> list[Callback]:
    kinds: dict[str, type[TensorBoard | WandB]] = {"tensorboard": TensorBoard, "wandb": WandB}
    wanted = [name for name in (names.split(",") if isinstance(names, str) else names) if name != "none"]
    for name in wanted:
        if name not in kinds:
            raise InvalidError(f"report-to takes tensorboard, wandb or none, not {name!r}")
    return [kinds[name](out) for name in dict.fromkeys(wanted)]
