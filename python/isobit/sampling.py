"""The settings of sampling, and what sampling and scoring return."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from isobit._binding import ffi
from isobit.errors import InvalidError

Text = str | Sequence[int] | NDArray[np.integer[Any]]
Floats = NDArray[np.float32]
FinishReason = Literal["stop", "length"]

_DEFAULT_MAX_TOKENS = 256


class Distribution(TypedDict, total=False):
    """What tokens are drawn from, scored under or trained under. 0 switches each of the last three off."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float


class Limits(TypedDict, total=False):
    """Where a reply ends, and what is reported of it."""

    max_tokens: int
    stop: str | Sequence[str]
    ignore_eos: bool
    entropy: bool
    top_logprobs: int
    adapter: bool


class Sampling(Distribution, Limits, total=False):
    """Whatever is left out is as the model's generation_config.json says."""

    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: Mapping[int, float]


@dataclass(frozen=True)
class Generation:
    """One reply. The text is empty if the model has no tokenizer. Each list has a value for each token."""

    text: str
    prompt_tokens: list[int]
    tokens: list[int]
    logprobs: list[float]  # the model's own
    finish_reason: FinishReason
    shaped_logprobs: list[float]  # under the distribution that the tokens were drawn from
    entropies: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Piece:
    """One token of a stream, with the text that it completes, which may be none."""

    text: str
    token: int
    logprob: float
    shaped_logprob: float
    entropy: float | None
    top_logprobs: dict[int, float] | None
    finish_reason: FinishReason | None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True, eq=False)
class Scores:
    """Of the tokens of one reply. A token that truncation leaves out has a shaped log-probability of -inf."""

    logprobs: Floats
    shaped_logprobs: Floats
    entropies: Floats | None


Reply = Generation | tuple[Text, Text]


def check_keywords(given: Mapping[str, object], kind: Any) -> None:
    for name in given.keys() - kind.__annotations__.keys():
        raise TypeError(f"unexpected keyword {name!r}; the settings are {', '.join(kind.__annotations__)}")


def make_distribution(given: Mapping[str, Any]) -> dict[str, Any]:
    """The members of an iso_distribution. Whatever is left out leaves the model's own as it is."""
    check_keywords(given, Distribution)
    return {"temperature": 1.0, "top_k": 0, "top_p": 0.0, "min_p": 0.0, **given}


class Settings:
    """Sampling keywords over an iso_sampling_defaults, as the members of an iso_request."""

    def __init__(self, given: Mapping[str, Any], defaults: Any, max_positions: int):
        check_keywords(given, Sampling)
        self._max_tokens, self._max_positions = given.get("max_tokens"), max_positions
        if self._max_tokens is not None and self._max_tokens < 1:
            raise InvalidError(f"max_tokens is {self._max_tokens}, but must be at least 1")
        truncates = given.get("top_k", 0) > 1 or 0 < given.get("top_p", 0) < 1 or given.get("min_p", 0) > 0
        if truncates and "temperature" not in given and not defaults.distribution.temperature:
            logging.getLogger("isobit").warning(
                "this model takes the likeliest token, so top_k, top_p and min_p need a temperature"
            )
        self._defaults = defaults
        stop = given.get("stop", ())
        self.stops: list[str] = [stop] if isinstance(stop, str) else list(stop)
        penalties = {
            name: given.get(f"{name}_penalty", getattr(defaults.penalties, name))
            for name in ("repetition", "presence", "frequency")
        }
        biases, count = defaults.penalties.biases, defaults.penalties.bias_count
        if "logit_bias" in given:
            biases = ffi.new("iso_token_value[]", list(given["logit_bias"].items()))
            count = len(biases)
        self.members = {
            "distribution": {
                name: given.get(name, getattr(defaults.distribution, name))
                for name in Distribution.__annotations__
            },
            "penalties": penalties | {"biases": biases, "bias_count": count},
            "ignore_end": given.get("ignore_eos", False),
            "without_adapter": not given.get("adapter", True),
            "entropy": given.get("entropy", False),
            "alternatives": given.get("top_logprobs", 0),
        }

    def max_tokens(self, prompt_length: int) -> int:
        room = self._max_positions - prompt_length
        if room < 1:
            raise InvalidError(
                f"the prompt has {prompt_length} tokens and the model's context holds {self._max_positions}, "
                "new ones included; shorten the prompt"
            )
        left = max(self._defaults.max_length - prompt_length, 0)
        return min(room, int(self._max_tokens or self._defaults.max_tokens or left or _DEFAULT_MAX_TOKENS))
