"""Following a training run."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isobit._binding import Relay, ffi, from_c, unpack

_log = logging.getLogger("isobit")

_DATA_NOTES = {
    "truncated": "are truncated; a larger seq_len would keep them whole",
    "skipped": "are skipped, for having no target within seq_len",
    "spelled": "spell a special token, which stays text unless parse_special=True",
    "empty_answers": "have an empty answer",
    "plain_prompts": 'are joined as plain text; prompt_style="chat" would use the chat template',
}


@dataclass(frozen=True)
class Plan:
    """A run, once its data is read. `first_step` is above 1 if it is resumed."""

    steps: int
    first_step: int
    steps_per_epoch: int
    parameters: int
    adapter_parameters: int
    examples: int
    held_out: int
    batch_size: int
    seq_len: int
    learning_rate: float


@dataclass(frozen=True)
class Rewards:
    """DPO's means over pairs. `accuracy` is the share whose chosen answer has the higher reward."""

    chosen: float
    rejected: float
    accuracy: float


@dataclass(frozen=True)
class Step:
    """A line of log.jsonl, and the time that its update took."""

    step: int
    loss: float
    learning_rate: float
    grad_norm: float
    tokens: int
    targets: int
    eval_loss: float | None
    digest: str
    seconds: float
    rewards: Rewards | None = None
    eval_rewards: Rewards | None = None


class Callback:
    """Override any of these. An exception in one saves a checkpoint and ends the run."""

    def on_start(self, plan: Plan) -> None:
        """Before the first step."""

    def on_step(self, step: Step) -> None:
        """After each update."""

    def on_evaluate(self, step: int, loss: float) -> None:
        """After each held-out loss."""

    def on_save(self, step: int, checkpoint: Path) -> None:
        """After each checkpoint."""

    def on_end(self) -> None:
        """When the run ends, in whatever way."""


class Audience:
    """Passes the library's calls on to callbacks, and to the logger "isobit"."""

    def __init__(self, callbacks: Iterable[Callback]):
        self.callbacks = list(callbacks)
        if not all(isinstance(callback, Callback) for callback in self.callbacks):
            raise TypeError("callbacks must be instances of subclasses of isobit.Callback")
        self.steps: list[Step] = []
        self.relay = relay = Relay()
        members = {
            "download": relay.download_progress(),
            "start": relay.wrap("void(void *, iso_run_plan *)", self._start),
            "step": relay.wrap("void(void *, iso_run_step *)", self._step),
            "save": relay.wrap("void(void *, int64_t, char *)", self._save),
            "notice": relay.wrap("void(void *, char *)", lambda text: _log.warning("%s", from_c(text))),
            "stop": relay.wrap("bool(void *)", lambda: relay.error is not None, on_error=True),
        }
        self.pointer = ffi.new("iso_run_callbacks *", members)

    def _start(self, plan: Any) -> None:
        for name, note in _DATA_NOTES.items():
            if count := getattr(plan.data, name):
                _log.warning("%d of %d rows %s", count, plan.data.rows, note)
        for callback in self.callbacks:
            callback.on_start(unpack(Plan, plan))

    def _step(self, row: Any) -> None:
        step = unpack(
            Step,
            row,
            eval_loss=row.eval_loss if row.evaluated else None,
            rewards=unpack(Rewards, row.rewards) if row.paired else None,
            eval_rewards=unpack(Rewards, row.eval_rewards) if row.paired and row.evaluated else None,
        )
        self.steps.append(step)
        _log.info("step %d: loss %.4f", step.step, step.loss)
        for callback in self.callbacks:
            callback.on_step(step)
            if step.eval_loss is not None:
                callback.on_evaluate(step.step, step.eval_loss)

    def _save(self, step: int, checkpoint: Any) -> None:
        for callback in self.callbacks:
            callback.on_save(step, Path(from_c(checkpoint)))
