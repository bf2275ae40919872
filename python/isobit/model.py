"""A language model: generation, scoring, saving and merging."""

import contextlib
import functools
import operator
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

from isobit._binding import StrPath, check, choose, create, ffi, from_c, lib, to_c
from isobit._engine import Engine, Request
from isobit._folders import new_folder
from isobit._handle import Closable, Handle
from isobit._hub import Source, resolve
from isobit._reply import ReplyRequest
from isobit.errors import InvalidError, Stopped
from isobit.runtime import HelpedMachine, Runtime
from isobit.sampling import (
    Distribution,
    Floats,
    Generation,
    Piece,
    Reply,
    Sampling,
    Scores,
    Settings,
    Text,
    make_distribution,
)
from isobit.tokenizer import Messages, Template, Tokenizer

if TYPE_CHECKING:
    from typing_extensions import Unpack

# A call into the library scores about this many tokens, and Ctrl-C is seen between calls.
_BATCH_TOKENS = 4096


@dataclass(frozen=True)
class Lora:
    """A new adapter, under the names of PEFT's LoraConfig. An alpha of 0 is twice the rank."""

    rank: int
    alpha: float = 0
    target_modules: str | Sequence[str] = "all-linear"
    modules_to_save: str | Sequence[str] = ()
    use_rslora: bool = False


def _names(modules: str | Sequence[str]) -> Any:
    return to_c((modules if isinstance(modules, str) else ",".join(modules)) or None)


def _as_list(texts: Iterable[Text]) -> list[Text]:
    if isinstance(texts, str):
        raise TypeError("a list of texts is needed here; put a single one in brackets")
    return list(texts)


class Model(Closable):
    """A model from a folder or the hub, perhaps with a LoRA adapter, existing or new.

    Requests from all threads share its passes. Of the keywords, only `math`, `init` and `seed` change a bit.
    """

    def __init__(
        self,
        model: StrPath,
        adapter: StrPath | Lora | None = None,
        *,
        math: Literal["x16", "x8", "f32"] = "x16",
        init: bool = False,
        seed: int = 0,
        max_batch: int = 64,
        cache_tokens: int = 0,
        prefix_reuse: bool = True,
        draft: StrPath | None = None,
        draft_tokens: int = lib.ISO_MAX_DRAFT,
        **machine: "Unpack[HelpedMachine]",
    ):
        self.runtime = Runtime(**machine)
        self._handle = self.runtime._handle
        arithmetic = {"math": choose("math", "MATH", math)}
        # Handles close from the last to the first, and the model's engine needs the draft until then.
        drafter = self._open(resolve(draft), arithmetic).pointer if draft and draft_tokens else ffi.NULL
        lora, existing = (adapter, None) if isinstance(adapter, Lora) else (None, adapter)
        self._source = resolve(model, existing, skip_weights=init)
        self._model = self._open(self._source, arithmetic | {"init": init, "init_seed": seed}, lora)

        info = lib.iso_model_describe(self._model.pointer)
        self.vocab_size: int = info.vocabulary
        self.max_positions: int = info.max_positions
        self.num_parameters: int = info.parameters
        self.end_tokens: list[int] = [info.end_tokens[i] for i in range(info.end_token_count)]

        options = {
            "cache_tokens": cache_tokens,
            "no_prefix_reuse": not prefix_reuse,
            "draft": drafter,
            "draft_tokens": draft_tokens,
        }
        self._engine = Engine(self._model, self.max_positions, max_batch, options)

    def _open(self, source: Source, members: dict[str, Any], lora: Lora | None = None) -> Handle:
        strings = {"adapter": to_c(source.adapter), "hub_name": to_c(source.hub_name)}
        if lora:
            if lora.rank < 1:
                raise InvalidError(f"the adapter's rank is {lora.rank}, but must be at least 1")
            targets, whole = _names(lora.target_modules), _names(lora.modules_to_save)
            members = members | {"lora": [lora.rank, lora.alpha, lora.use_rslora, targets, whole]}
        options = ffi.new("iso_model_options *", members | strings)
        pointer = create("iso_model", lib.iso_model_open, self._handle.pointer, to_c(source.base), options)
        return Handle("model", pointer, lib.iso_model_close, self._handle)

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
        seed: int = 0,
        on_text: Callable[[str], object] | None = None,
        **sampling: "Unpack[Sampling]",
    ) -> Generation:
        """Continues a text or a list of ids. `on_text` gets each new piece, and may raise Stopped."""
        return self._generate(self._ids(prompt), seed, on_text, self._settings(sampling), is_answer=False)

    def _generate(
        self,
        ids: list[int],
        seed: int,
        on_text: Callable[[str], object] | None,
        settings: Settings,
        is_answer: bool,
    ) -> Generation:
        tokenizer = self.tokenizer if on_text else self._tokenizer_for(settings)
        request = ReplyRequest(ids, settings, seed, 0, tokenizer, is_answer)
        if not on_text:
            self._engine.run([request])
            return request.generation()
        pieces: list[Piece] = []
        with contextlib.closing(request.pieces(self._engine)) as stream:
            for piece in stream:
                pieces.append(piece)
                try:
                    if piece.text:
                        on_text(piece.text)
                except Stopped:
                    break
        return request.cut(len(pieces), "".join(map(str, pieces)), pieces[-1].finish_reason or "stop")

    def chat(
        self,
        messages: str | Messages,
        *,
        tools: Messages | None = None,
        template: Template | None = None,
        seed: int = 0,
        on_text: Callable[[str], object] | None = None,
        **sampling: "Unpack[Sampling]",
    ) -> Generation:
        """The assistant's next turn. A string is one turn of the user."""
        ids = self._ids(self.chat_prompt(messages, tools, template))
        return self._generate(ids, seed, on_text, self._settings(sampling), is_answer=True)

    def chat_prompt(
        self, messages: str | Messages, tools: Messages | None = None, template: Template | None = None
    ) -> list[int]:
        """The ids that `chat` continues, for `sample` and `stream`."""
        turns = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        return self.tokenizer.encode_chat(turns, tools, **(template or Template()))

    def stream(
        self, prompt: Text, *, seed: int = 0, **sampling: "Unpack[Sampling]"
    ) -> Generator[Piece, None, None]:
        """What `generate` gives, token by token. Closing or dropping the stream ends the work."""
        settings = self._settings(sampling)
        request = ReplyRequest(self._ids(prompt), settings, seed, 0, self._tokenizer_for(settings))
        return request.pieces(self._engine)

    def sample(
        self,
        prompts: Iterable[Text],
        *,
        n: int = 1,
        seed: int | Sequence[int] = 0,
        **sampling: "Unpack[Sampling]",
    ) -> list[Generation]:
        """`n` replies to the first prompt, then `n` to the second, and so on, all computed together.

        Each prompt's first reply is what `generate` gives. `seed` may be a list, with one for each prompt.
        """
        return self._sample(prompts, n, seed, self._settings(sampling))

    def score(self, texts: Iterable[Text]) -> list[Floats]:
        """For each text or list of ids, the log-probabilities of all its tokens but the first."""
        sequences = [ffi.new("int32_t[]", self._ids(text)) for text in _as_list(texts)]
        results = [np.empty(len(ids) - 1, np.float32) for ids in sequences]
        batch, tokens = [], 0
        with self._engine.idle(max(map(len, sequences), default=1), len(sequences)) as engine:
            for ids, result in zip(sequences, results, strict=True):
                batch.append((ids, len(ids), ffi.from_buffer("float[]", result)))
                tokens += len(ids)
                if tokens >= _BATCH_TOKENS or result is results[-1]:
                    check(lib.iso_score(engine, ffi.new("iso_scored[]", batch), len(batch)))
                    batch, tokens = [], 0
        return results

    def score_replies(
        self,
        replies: Iterable[Reply],
        *,
        entropy: bool = False,
        adapter: bool = True,
        **distribution: "Unpack[Distribution]",
    ) -> list[Scores]:
        """Scores the replies' tokens alone. Each reply is a Generation, or a prompt and what follows it."""
        members = {
            "distribution": make_distribution(distribution),
            "entropy": entropy,
            "without_adapter": not adapter,
        }
        requests = [
            Request(prompt + tokens, members | {"score_from": len(prompt)})
            for prompt, tokens in map(self._reply_ids, replies)
        ]
        self._engine.run(requests)
        columns = (
            np.array([row[1:] for row in r.rows], np.float32).reshape(-1, 3).T.copy() for r in requests
        )
        return [Scores(own, shaped, entropies if entropy else None) for own, shaped, entropies in columns]

    def logits(self, text: Text) -> Floats:
        """A row of the vocabulary's size for each token."""
        ids = self._ids(text)
        with self._engine.idle(len(ids), 1) as engine:
            result = np.empty((len(ids), self.vocab_size), np.float32)
            check(lib.iso_logits(engine, ids, len(ids), ffi.from_buffer("float[]", result)))
        return result

    def save(self, out: StrPath, *, save_dtype: Literal["f32", "bf16"] = "f32") -> str:
        """Writes the weights as they are now, or just the adapter, to a new folder. Returns their SHA-256."""
        with new_folder(out) as folder:
            return self._write(lib.iso_model_save, folder, save_dtype)

    def merge(self, out: StrPath, *, save_dtype: Literal["f32", "bf16"] = "f32") -> str:
        """Writes the model with its adapter added in to a new folder, and returns the weights' SHA-256."""
        return self._write(lib.iso_model_merge, Path(out), save_dtype)

    def _write(self, function: Callable[..., int], folder: Path, save_dtype: str) -> str:
        digest, dtype = ffi.new("char[65]"), choose("save_dtype", "SAVE", save_dtype)
        with self._model.turn():
            check(function(self._model.pointer, to_c(folder), dtype, digest))
        return from_c(digest)

    def _ids(self, text: Text) -> list[int]:
        if isinstance(text, bytes):
            raise TypeError("a text must be a str or a list of token ids, not bytes")
        ids = self.tokenize(text) if isinstance(text, str) else list(map(operator.index, text))
        if not ids:
            raise InvalidError("the text has no tokens, and the model needs at least one")
        return ids

    def _reply_ids(self, reply: Reply) -> tuple[list[int], list[int]]:
        if isinstance(reply, Generation):
            return reply.prompt_tokens, reply.tokens
        if isinstance(reply, str) or len(reply) != 2:
            raise TypeError("a reply must be a Generation, or a pair of a prompt and what follows it")
        prompt, rest = reply
        if isinstance(rest, str):
            return self._ids(prompt), self.tokenizer.encode(rest, add_special=False)
        return self._ids(prompt), list(map(operator.index, rest))

    @functools.cached_property
    def _defaults(self) -> Any:
        defaults = ffi.new("iso_sampling_defaults *")
        with self._model.turn():
            check(lib.iso_model_sampling(self._model.pointer, defaults))
        return defaults

    def _settings(self, sampling: Mapping[str, Any]) -> Settings:
        return Settings(sampling, self._defaults, self.max_positions)

    def _tokenizer_for(self, settings: Settings) -> Tokenizer | None:
        return (
            self.tokenizer if settings.stops or Path(self._source.text, "tokenizer.json").exists() else None
        )

    def _sample(
        self, prompts: Iterable[Text], n: int, seed: int | Sequence[int], settings: Settings
    ) -> list[Generation]:
        texts, tokenizer = _as_list(prompts), self._tokenizer_for(settings)
        seeds = list(seed) if isinstance(seed, Iterable) else [seed] * len(texts)
        if n < 1:
            raise InvalidError(f"n is {n}, but must be at least 1")
        if len(seeds) != len(texts):
            raise InvalidError(f"there are {len(texts)} prompts and {len(seeds)} seeds")
        requests = [
            ReplyRequest(ids.copy(), settings, own_seed, choice, tokenizer)
            for ids, own_seed in zip(map(self._ids, texts), seeds, strict=True)
            for choice in range(n)
        ]
        self._engine.run(requests)
        return [request.generation() for request in requests]
