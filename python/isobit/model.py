"""A language model: generation, scoring and merging."""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypedDict

import numpy as np
from numpy.typing import NDArray

from isobit._binding import Relay, StrPath, check, choose, create, ffi, from_c, lib, to_c
from isobit._handle import Closable, Handle
from isobit._hub import resolve
from isobit.errors import DivergedError, InvalidError, Stopped
from isobit.runtime import Machine, Runtime
from isobit.tokenizer import Decoder, Messages, Template, Tokenizer

if TYPE_CHECKING:
    from typing_extensions import Unpack

Text = str | Sequence[int] | NDArray[np.integer[Any]]

# A call into the library scores about this many tokens, and Ctrl-C is seen between calls.
_BATCH_TOKENS = 4096
# An engine is made for a multiple of this context, so that a growing conversation seldom needs another.
_CONTEXT_STEP = 256


class Sampling(TypedDict, total=False):
    """The keywords of Model.generate."""

    max_tokens: int
    temperature: float
    seed: int
    ignore_eos: bool
    on_text: Callable[[str], object]


@dataclass(frozen=True)
class Generation:
    """What `isobit generate --json` prints. The text is empty if the model has no tokenizer."""

    text: str
    prompt_tokens: list[int]
    tokens: list[int]
    logprobs: list[float]
    finish_reason: Literal["stop", "length"]

    def __str__(self) -> str:
        return self.text


class Model(Closable):
    """A model from a folder or the hub, perhaps with a LoRA adapter. Threads that share one take turns."""

    def __init__(
        self,
        model: StrPath,
        adapter: StrPath | None = None,
        *,
        math: Literal["x16", "f32", "x8"] = "x16",
        init: bool = False,
        seed: int = 0,
        **machine: "Unpack[Machine]",
    ):
        self.runtime = Runtime(**machine)
        self._source = resolve(model, adapter, skip_weights=init)
        folder, adapter_folder = to_c(self._source.base), to_c(self._source.adapter)
        options = ffi.new("iso_model_options *", [choose("math", "MATH", math), init, seed, adapter_folder])
        self._handle = self.runtime._handle
        pointer = create("iso_model", lib.iso_model_open, self._handle.pointer, folder, options)
        self._model = Handle("model", pointer, lib.iso_model_close, self._handle).close_with(self)
        self._engine: Handle | None = None
        self._context = 0

        info = lib.iso_model_describe(pointer)
        self.vocab_size: int = info.vocabulary
        self.max_positions: int = info.max_positions
        self.num_parameters: int = info.parameters
        self.end_tokens: list[int] = [info.end_tokens[i] for i in range(info.end_token_count)]

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer(self._source.text)

    def tokenize(self, text: str) -> list[int]:
        """The ids that `generate` and `score` give the text."""
        return self.tokenizer.encode(text)

    def generate(
        self,
        prompt: Text,
        *,
        max_tokens: int = 256,
        temperature: float = 0.0,
        seed: int = 0,
        ignore_eos: bool = False,
        on_text: Callable[[str], object] | None = None,
    ) -> Generation:
        """Continues a text or a list of ids. `on_text` gets each new piece, and may raise Stopped."""
        ids = self._ids(prompt)
        if len(ids) >= self.max_positions:
            raise InvalidError(
                f"the prompt has {len(ids)} tokens and the model's context holds {self.max_positions}, "
                "new ones included; shorten the prompt"
            )
        if max_tokens < 1:
            raise InvalidError(f"max_tokens is {max_tokens}, but must be at least 1")
        limit = min(max_tokens, self.max_positions - len(ids))
        has_text = on_text or Path(self._source.text, "tokenizer.json").exists()
        decoder = Decoder(self.tokenizer, ids) if has_text else None
        tokens, logprobs, pieces = [], [], []

        def add_text(piece: str) -> None:
            pieces.append(piece)
            if piece and on_text:
                on_text(piece)

        def add_token(event: Any) -> bool:
            nonlocal stopped
            token, stopped = event.id, event.finish == lib.ISO_FINISH_STOP
            tokens.append(token)
            logprobs.append(event.logprob)
            if decoder and (ignore_eos or token not in self.end_tokens):
                add_text(decoder.push(token))
            return True

        relay, prompt_ids, stopped = Relay(), ffi.new("int32_t[]", ids), False
        callback = relay.wrap("iso_event_callback", add_token, on_error=False)
        request = ffi.new("iso_request *", [prompt_ids, len(ids), limit, [temperature]])
        request.seed, request.ignore_end = seed, ignore_eos
        with self._use_engine(len(ids) + limit) as engine:
            relay.check(lib.iso_generate(engine, request, 1, callback, ffi.NULL))
        if decoder and relay.error is None:
            with contextlib.suppress(Stopped):
                add_text(decoder.flush())
        stopped |= relay.error is not None
        return Generation("".join(pieces), ids, tokens, logprobs, "stop" if stopped else "length")

    def chat(
        self,
        messages: str | Messages,
        *,
        tools: Messages | None = None,
        template: Template | None = None,
        **sampling: "Unpack[Sampling]",
    ) -> Generation:
        """The assistant's next turn. A string is one turn of the user."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.generate(self.tokenizer.encode_chat(turns, tools, **(template or Template())), **sampling)

    def score(self, texts: Iterable[Text]) -> list[NDArray[np.float32]]:
        """For each text or list of ids, the log-probabilities of all its tokens but the first."""
        if isinstance(texts, str):
            raise TypeError("score takes a list of texts; put a single one in brackets")
        sequences = [ffi.new("int32_t[]", self._ids(text)) for text in texts]
        results = [np.empty(len(ids) - 1, np.float32) for ids in sequences]
        batch, tokens = [], 0
        with self._use_engine(max(map(len, sequences), default=1)) as engine:
            for ids, result in zip(sequences, results, strict=True):
                batch.append((ids, len(ids), ffi.from_buffer("float[]", result)))
                tokens += len(ids)
                if tokens >= _BATCH_TOKENS or result is results[-1]:
                    check(lib.iso_score(engine, ffi.new("iso_scored[]", batch), len(batch)))
                    batch, tokens = [], 0
        if not all(np.isfinite(result).all() for result in results):
            raise DivergedError("a log-probability is not finite; the model's weights may be damaged")
        return results

    def logits(self, text: Text) -> NDArray[np.float32]:
        """A row of the vocabulary's size for each token."""
        ids = self._ids(text)
        with self._use_engine(len(ids)) as engine:
            result = np.empty((len(ids), self.vocab_size), np.float32)
            check(lib.iso_logits(engine, ids, len(ids), ffi.from_buffer("float[]", result)))
        return result

    def merge(self, out: StrPath, *, save_dtype: Literal["f32", "bf16"] = "f32") -> str:
        """Writes the model with its adapter added in to a new folder, and returns the weights' SHA-256."""
        digest, dtype = ffi.new("char[65]"), choose("save_dtype", "SAVE", save_dtype)
        with self._model.turn():
            check(lib.iso_model_merge(self._model.pointer, to_c(Path(out)), dtype, digest))
        return from_c(digest)

    def _ids(self, text: Text) -> list[int]:
        if isinstance(text, bytes):
            raise TypeError("a text must be a str or a list of token ids, not bytes")
        ids = self.tokenize(text) if isinstance(text, str) else [operator.index(token) for token in text]
        if not ids:
            raise InvalidError("the text has no tokens, and the model needs at least one")
        return ids

    @contextlib.contextmanager
    def _use_engine(self, length: int) -> Iterator[Any]:
        if length > self.max_positions:
            raise InvalidError(f"the text has {length} tokens, but the context holds {self.max_positions}")
        with self._model.turn():
            model = self._model.pointer
            if self._engine and length > self._context:
                engine, self._engine = self._engine, None
                engine.release()
            if not self._engine:
                self._context = min(length + -length % _CONTEXT_STEP, self.max_positions)
                options = ffi.new("iso_engine_options *", [self._context, 64])
                pointer = create("iso_engine", lib.iso_engine_open, model, options)
                self._engine = Handle("model", pointer, lib.iso_engine_close, self._model)
            yield self._engine.pointer
