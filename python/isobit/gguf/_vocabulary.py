"""A tokenizer and a chat template in GGUF's terms. llama.cpp has a fixed set of tokenizers, known by name."""

import json
import re
from pathlib import Path
from typing import Any

from isobit._binding import lib
from isobit.errors import UnsupportedError
from isobit.model import Model

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)
# By the steps of the normalizer and the pre-tokenizer, as _steps spells them.
_BYTE_LEVEL_NAMES = {
    ("ByteLevel words",): "gpt-2",
    ("Digits", "ByteLevel words"): "smollm",
    (_LLAMA3_WORDS, "ByteLevel", "ignore_merges"): "llama-bpe",
    ("NFC", _LLAMA3_WORDS.replace("{1,3}", ""), "ByteLevel"): "qwen2",
}
_SENTENCEPIECE_STEPS = {("Prepend", "Replace"), ("Metaspace",)}


def _read_json(path: Path) -> Any:
    return json.loads(path.read_text(encoding="utf-8-sig"))


def _steps(step: dict[str, Any] | None) -> list[str]:
    match step:
        case None:
            return []
        case {"normalizers": parts} | {"pretokenizers": parts}:
            return [name for part in parts for name in _steps(part)]
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return [pattern]
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ["ByteLevel words" if step.get("use_regex", True) else "ByteLevel"]
        case (
            {"type": "NFC"}
            | {"type": "Digits", "individual_digits": True}
            | {"type": "Prepend", "prepend": "▁"}
            | {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
            | {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always" | "first", "split": False}
        ):
            return [step["type"]]
    return [json.dumps(step)]


def _add_tokens(gguf: Any, writer: Any, definition: dict[str, Any], size: int) -> list[str]:
    kinds = gguf.TokenType
    tokens, types = [f"[PAD{index}]" for index in range(size)], [kinds.UNUSED] * size
    has_bytes = definition["model"].get("byte_fallback")
    for token, index in definition["model"]["vocab"].items():
        # llama.cpp ends a token at a NUL, and aborts if two are then equal.
        if index < size and "\0" not in token:
            is_byte = has_bytes and re.fullmatch("<0x[0-9A-F]{2}>", token)
            tokens[index], types[index] = token, kinds.BYTE if is_byte else kinds.NORMAL
    for added in definition.get("added_tokens") or ():
        if added["id"] < size:
            tokens[added["id"]] = added["content"]
            types[added["id"]] = kinds.CONTROL if added["special"] else kinds.USER_DEFINED
    writer.add_token_list(tokens)
    writer.add_token_types(types)
    return tokens


def _add_merges(writer: Any, definition: dict[str, Any], tokens: list[str]) -> None:
    bpe = definition["model"]
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in bpe["merges"]]
    steps = (*_steps(definition.get("normalizer")), *_steps(definition.get("pre_tokenizer")))
    steps += ("ignore_merges",) if bpe.get("ignore_merges") else ()
    if steps in _BYTE_LEVEL_NAMES:
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_BYTE_LEVEL_NAMES[steps])
        writer.add_token_merges([" ".join(merge) for merge in merges])
    elif steps in _SENTENCEPIECE_STEPS and bpe.get("byte_fallback"):
        # This kind joins the pair that makes the token with the highest score, so scores stand for ranks.
        ranks = {"".join(merge): rank for rank, merge in reversed(list(enumerate(merges)))}
        writer.add_tokenizer_model("llama")
        writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
    else:
        raise UnsupportedError(f"llama.cpp has no tokenizer with the steps {', '.join(steps)}")


def _add_template(gguf: Any, writer: Any, folder: Path) -> None:
    template = gguf.SpecialVocab(folder).chat_template
    if (folder / "chat_template.jinja").exists():
        template = (folder / "chat_template.jinja").read_text(encoding="utf-8-sig")
    if isinstance(template, str) and (folder / "chat_settings.json").exists():
        # The variables that a run trained with become the template's defaults.
        for name, value in _read_json(folder / "chat_settings.json")["chat_template_kwargs"].items():
            if name.isidentifier():
                template = (
                    f"{{% if {name} is undefined %}}{{% set {name} = {value!r} %}}{{% endif %}}{template}"
                )
    if template:
        writer.add_chat_template(template)


def add_vocabulary(gguf: Any, writer: Any, model: Model) -> None:
    tokenizer, folder = model.tokenizer, Path(model._source.text)
    definition = _read_json(folder / "tokenizer.json")
    _add_merges(writer, definition, _add_tokens(gguf, writer, definition, model.vocab_size))
    _add_template(gguf, writer, folder)

    bos, eos = lib.iso_tokenizer_bos(tokenizer._pointer), lib.iso_tokenizer_eos(tokenizer._pointer)
    added = tokenizer.encode("")
    if added and (len(added) > 1 or tokenizer.encode("a")[0] != added[0]):
        raise UnsupportedError("export does not implement tokenizers that add more than a BOS token")
    writer.add_add_bos_token(bool(added))
    writer.add_add_eos_token(False)
    if added or bos >= 0:
        writer.add_bos_token_id(added[0] if added else bos)
    # GGUF has three places for tokens that end a reply.
    ends = dict.fromkeys(token for token in (eos, *model.end_tokens) if token >= 0)
    for add, token in zip(
        (writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends, strict=False
    ):
        add(token)
