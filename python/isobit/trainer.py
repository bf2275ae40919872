"""Training a live model one step at a time, on its own samples or any others."""

import hashlib
import itertools
import json
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from isobit._binding import Relay, StrPath, check, choose, create, ffi, from_c, lib, to_c
from isobit._folders import new_folder
from isobit._handle import Closable, Handle
from isobit.errors import InvalidError, MismatchError
from isobit.model import Model, _as_list
from isobit.sampling import (
    Distribution,
    Floats,
    Generation,
    Limits,
    Reply,
    Scores,
    Settings,
    Text,
    check_keywords,
    make_distribution,
)

if TYPE_CHECKING:
    from typing_extensions import Unpack

Weigh = Callable[[int, Floats], ArrayLike]

_STATE_FILE = "trainer.json"
_STATES = ("weights", "moment1", "moment2")


@dataclass(frozen=True, eq=False)
class Update:
    """One step. The arrays, one for each reply, are from before the weights changed."""

    step: int
    loss: float
    grad_norm: float
    tokens: int
    targets: int
    digest: str
    shaped_logprobs: list[Floats]
    entropies: list[Floats] | None


class _Batch:
    """Replies as iso_documents, with room for each target's weight."""

    def __init__(self, replies: list[tuple[list[int], list[int]]]):
        self.starts = [0, *itertools.accumulate(len(tokens) for _, tokens in replies)]
        self.weights = np.zeros(self.starts[-1], np.float32)
        weights = ffi.from_buffer("float[]", self.weights)
        self._memory = [
            (
                ffi.new("int32_t[]", prompt + tokens),
                ffi.new("uint8_t[]", bytes(len(prompt)) + b"\1" * len(tokens)),
            )
            for prompt, tokens in replies
        ]
        self.documents = ffi.new(
            "iso_document[]",
            [
                (ids, targets, len(ids), weights + start)
                for (ids, targets), start in zip(self._memory, self.starts, strict=False)
            ],
        )

    def split(self, values: Any, first: int, count: int) -> list[Floats]:
        """Copies the C array that starts with the targets of reply `first`."""
        starts = np.array(self.starts[first : first + count + 1]) - self.starts[first]
        return np.split(
            np.frombuffer(ffi.buffer(values, 4 * int(starts[-1])), np.float32).copy(), starts[1:-1]
        )

    def set_weights(self, index: int, values: ArrayLike, divisor: float) -> None:
        own, given = self.weights[self.starts[index] : self.starts[index + 1]], np.asarray(values, np.float64)
        if given.shape not in ((), own.shape):
            raise InvalidError(
                f"reply {index} has {len(own)} tokens, so it takes one weight or that many, "
                f"not an array of shape {given.shape}"
            )
        if not np.isfinite(given).all():
            raise InvalidError(f"a weight of reply {index} is not finite")
        own[:] = given / divisor


class _Weigher:
    """The function that the library calls between a step's passes. It must not keep its trainer alive."""

    def __init__(self) -> None:
        self.function: Callable[[int, int, Any], None] | None = None
        self.relay = Relay()
        self.pointer = self.relay.wrap("iso_weigh", self._call, on_error=False)

    def _call(self, first: int, count: int, logprobs: Any) -> bool:
        if self.function:
            self.function(first, count, logprobs)
        return True


class Trainer(Closable):
    """AdamW on a Model's own weights, in place, or on its adapter if it has one.

    `sample`, `score` and `step` share one distribution, and give a token the same log-probability.
    """

    def __init__(
        self,
        model: Model,
        *,
        lr: float,
        batch_size: int,
        seq_len: int = lib.ISO_DEFAULT_SEQ_LEN,
        weight_decay: float = 0.0,
        max_grad_norm: float = 1.0,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        moments: Literal["f32", "bf16-m", "bf16"] = "f32",
        groups: int = 8,
        overlap: int = 4,
        seed: int = 0,
        entropy: bool = False,
        weighs_in_step: bool = False,
        micro_batch: int = 0,
        recompute: bool = False,
        **distribution: "Unpack[Distribution]",
    ):
        self.model, self.lr, self.steps = model, lr, 0
        self._seed, self._prompts, self._entropy = seed, 0, entropy
        self._distribution: Any = make_distribution(distribution)
        self._weigher = _Weigher() if weighs_in_step else None
        options = {
            "seq_len": min(seq_len, model.max_positions),
            "batch_size": batch_size,
            "groups": groups,
            "overlap": overlap,
            "seed": seed,
            "beta1": betas[0],
            "beta2": betas[1],
            "epsilon": eps,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
            "moments": choose("moments", "MOMENTS", moments.replace("-", "_")),
            "distribution": self._distribution,
            "weigh": self._weigher.pointer if self._weigher else ffi.NULL,
            "micro_batch": micro_batch,
            "recompute": recompute,
            "entropy": entropy,
        }
        with model._engine.paused():
            # The cache is sized by the memory that is free, so the trainer takes its share first.
            model._engine.release()
            pointer = create(
                "iso_trainer",
                lib.iso_trainer_open,
                model._model.pointer,
                ffi.new("iso_trainer_options *", options),
            )
            self._handle = Handle("trainer", pointer, lib.iso_trainer_close, model._model).close_with(self)

    def sample(self, prompts: Iterable[Text], *, n: int = 1, **limits: "Unpack[Limits]") -> list[Generation]:
        """As Model.sample, with nothing from generation_config.json, and a fresh seed for every prompt."""
        check_keywords(limits, Limits)
        texts = _as_list(prompts)
        given = {"entropy": self._entropy, **limits, **self._distribution}
        settings = Settings(given, ffi.new("iso_sampling_defaults *"), self.model.max_positions)
        # An odd multiple keeps the seeds of trainers with nearby seeds apart.
        first = self._seed * 0x9E3779B97F4A7C15 + self._prompts
        replies = self.model._sample(texts, n, [(first + i) % 2**64 for i in range(len(texts))], settings)
        self._prompts += len(texts)
        return replies

    def score(self, replies: Iterable[Reply], *, adapter: bool = True) -> list[Scores]:
        """With `adapter=False`, the scores are the reference model's."""
        return self.model.score_replies(replies, entropy=self._entropy, adapter=adapter, **self._distribution)

    def step(
        self,
        replies: Iterable[Reply],
        weights: Collection[ArrayLike] | Weigh | None = None,
        *,
        divisor: float | None = None,
    ) -> Update:
        """One update on the loss -sum(weight * shaped log-probability) / divisor, over the replies' tokens.

        `weights` holds a number or an array for each reply, and is all ones if left out. It may be a function
        of a reply's index and its shaped log-probabilities. The divisor is the number of tokens by default.
        """
        pairs = list(map(self.model._reply_ids, replies))
        batch = _Batch(pairs)
        by = max(len(batch.weights), 1) if divisor is None else divisor
        if not 0 < by < np.inf:
            raise InvalidError(f"the divisor is {by}, but must be positive and finite")
        weigh = weights if callable(weights) else None
        if weigh and not self._weigher:
            weights, weigh = (
                [weigh(i, scores.shaped_logprobs) for i, scores in enumerate(self.score(pairs))],
                None,
            )
        if not callable(weights):
            given = [1.0] * len(pairs) if weights is None else weights
            if len(given) != len(pairs):
                raise InvalidError(f"there are {len(pairs)} replies and weights for {len(given)}")
            for index, values in enumerate(given):
                batch.set_weights(index, values, by)

        def weigh_some(first: int, count: int, logprobs: Any) -> None:
            if weigh:
                for index, values in enumerate(batch.split(logprobs, first, count), first):
                    batch.set_weights(index, weigh(index, values), by)

        with self.model._engine.paused():
            return self._update(batch, weigh_some)

    def _update(self, batch: _Batch, weigh_some: Callable[[int, int, Any], None]) -> Update:
        result, count = ffi.new("iso_step_result *"), len(batch.documents)
        arguments = self._handle.pointer, batch.documents, count, self.steps + 1, self.lr, result
        if self._weigher:
            self._weigher.function, self._weigher.relay.error = weigh_some, None
        try:
            status = lib.iso_trainer_step(*arguments)
        finally:
            # Ctrl-C is raised as the call returns, when the update has been made. The digest comes last.
            self.steps += result.digest[0] != b"\0"
        if self._weigher and self._weigher.relay.error:
            raise self._weigher.relay.error
        check(status)
        return Update(
            self.steps,
            result.loss,
            result.grad_norm,
            result.tokens,
            result.targets,
            from_c(result.digest),
            batch.split(result.logprobs, 0, count),
            batch.split(result.entropies, 0, count) if self._entropy else None,
        )

    def save_state(self, out: StrPath) -> None:
        """Writes all that `load_state` needs, to a new folder. Model.save writes a model to use."""
        digest, digests = ffi.new("char[65]"), {}
        with new_folder(out) as folder, self._handle.turn():
            for name in _STATES:
                path = to_c(folder / f"{name}.safetensors")
                check(
                    lib.iso_trainer_save(self._handle.pointer, choose("state", "STATE", name), path, digest)
                )
                digests[name] = from_c(digest)
            state = {"steps": self.steps, "prompts": self._prompts, "sha256": digests}
            (folder / _STATE_FILE).write_text(json.dumps(state, indent=2) + "\n", encoding="utf-8")

    def load_state(self, folder: StrPath) -> None:
        """A trainer with the same model and keywords then goes on as the saved one would have."""
        paths = {name: Path(folder, f"{name}.safetensors") for name in _STATES}
        try:
            state = json.loads(Path(folder, _STATE_FILE).read_bytes())
            steps, prompts = int(state["steps"]), int(state["prompts"])
            digests = {name: state["sha256"][name] for name in _STATES}
        except (ValueError, KeyError, TypeError) as error:
            raise InvalidError(f"{Path(folder, _STATE_FILE)} is not what save_state writes") from error
        for name, path in paths.items():
            if _sha256(path) != digests[name]:
                raise MismatchError(f"{path} has changed since it was saved")
        with self.model._engine.paused():
            for name, path in paths.items():
                check(lib.iso_trainer_load(self._handle.pointer, choose("state", "STATE", name), to_c(path)))
            self.steps, self._prompts = steps, prompts


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
