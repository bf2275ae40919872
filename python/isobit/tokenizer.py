"""Text and conversations to token ids, and back."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypedDict

from isobit._binding import StrPath, check, create, ffi, free, lib, to_c
from isobit._hub import resolve

if TYPE_CHECKING:
    from typing_extensions import Unpack

Messages = Sequence[Mapping[str, Any]]


class Template(TypedDict, total=False):
    """How a conversation is laid out, under the names of the command's flags."""

    chat_template: StrPath
    chat_template_kwargs: Mapping[str, Any]
    date: str


def template_strings(
    chat_template: StrPath | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
    date: str | None = None,
) -> list[Any]:
    """The members of an iso_chat_options."""
    arguments = None if chat_template_kwargs is None else json.dumps(dict(chat_template_kwargs))
    return [to_c(chat_template), to_c(arguments), to_c(date)]


def _collect(kind: str, function: Callable[..., int], *arguments: Any) -> Any:
    """Calls a function whose last parameter is a growable result."""
    result = ffi.new(f"{kind} *")
    try:
        check(function(*arguments, result))
        return ffi.unpack(result.items, result.count) if result.count else b""
    finally:
        free(result.items)


class Tokenizer:
    """A model's tokenizer and chat template, without its weights. Threads may share one."""

    def __init__(self, model: StrPath):
        self._folder = resolve(model, skip_weights=True).text
        pointer = create("iso_tokenizer", lib.iso_tokenizer_open, to_c(self._folder))
        self._pointer = ffi.gc(pointer, lib.iso_tokenizer_close)

    def __len__(self) -> int:
        return int(lib.iso_tokenizer_size(self._pointer))

    def encode(self, text: str, *, add_special: bool = True, parse_special: bool = False) -> list[int]:
        """Adds the usual tokens, such as BOS. A special token's spelling stays text unless it is parsed."""
        data = str.encode(text)
        flags = lib.ISO_ADD_SPECIAL * bool(add_special) | lib.ISO_PARSE_SPECIAL * bool(parse_special)
        return list(_collect("iso_ids", lib.iso_encode, self._pointer, data, len(data), flags))

    def decode(self, ids: Sequence[int]) -> str:
        """The text of the ids, with the spellings of special tokens."""
        return bytes.decode(_collect("iso_text", lib.iso_decode, self._pointer, list(ids), len(ids)))

    def encode_chat(
        self, messages: Messages, tools: Messages | None = None, **template: "Unpack[Template]"
    ) -> list[int]:
        """The ids of a conversation, and of the opening of the assistant's next turn."""
        row = json.dumps({"messages": messages, "tools": tools}).encode()
        strings = template_strings(**template)
        chat = create(
            "iso_chat", lib.iso_chat_open, to_c(self._folder), ffi.new("iso_chat_options *", strings)
        )
        with ffi.gc(chat, lib.iso_chat_close):
            return list(_collect("iso_ids", lib.iso_chat_prompt_json, chat, self._pointer, row, len(row)))


class Decoder:
    """Turns generated ids into whole characters as they come. Special tokens give no text."""

    def __init__(self, tokenizer: Tokenizer, prompt: list[int], stops: Sequence[str] = ()):
        self._tokenizer = tokenizer  # must outlive the decoder
        pointer = create("iso_decoder", lib.iso_decoder_open, tokenizer._pointer, prompt, len(prompt), True)
        self._pointer = ffi.gc(pointer, lib.iso_decoder_close)
        for stop in map(str.encode, stops):
            check(lib.iso_decoder_add_stop(pointer, stop, len(stop)))

    @property
    def stopped(self) -> bool:
        return bool(lib.iso_decoder_stopped(self._pointer))

    def push(self, tokens: Sequence[int]) -> str:
        return bytes.decode(_collect("iso_text", self._push_all, tokens))

    def _push_all(self, tokens: Sequence[int], text: Any) -> int:
        push, pointer = lib.iso_decoder_push, self._pointer
        return int(next(filter(None, (push(pointer, token, text) for token in tokens)), lib.ISO_OK))

    def flush(self) -> str:
        return bytes.decode(_collect("iso_text", lib.iso_decoder_flush, self._pointer))
