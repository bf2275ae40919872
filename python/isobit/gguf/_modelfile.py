"""Ollama lays chats out with Go's templates. This derives one from what the model's own template writes."""

import json
import logging

from isobit.errors import Error
from isobit.model import Model

_MARK = "MESSAGE\N{SECTION SIGN}"


def _between(model: Model, *roles: str) -> list[str] | None:
    """The texts around the messages of a conversation, or None if the template refuses or drops one."""
    try:
        ids = model.tokenizer.encode_chat([{"role": role, "content": _MARK} for role in roles])
    except Error:
        return None
    bos = model.tokenize("")  # which Ollama adds itself
    text = model.tokenizer.decode(ids[len(bos) :] if ids[: len(bos)] == bos else ids)
    parts = text.split(_MARK)
    return parts if len(parts) == len(roles) + 1 else None


def _go_template(model: Model) -> str | None:
    plain, with_system = _between(model, "user", "assistant", "user"), _between(model, "system", "user")
    if not plain:
        return None

    def write(text: str) -> str:
        """A quoted string, so that braces and quotes in the text stay text."""
        return "{{ " + json.dumps(text, ensure_ascii=False) + " }}"

    opening, after_user, after_assistant, prompt = map(write, plain)
    if with_system:
        before, after, _ = map(write, with_system)
        opening = "{{ if .System }}" + before + "{{ .System }}" + after + "{{ else }}" + opening + "{{ end }}"
    return (
        opening
        + "{{ range $i, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $i)) 1 }}"
        + (
            '{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}'
            + prompt
            + "{{ else }}"
            + after_user
            + "{{ end }}"
        )
        + (
            '{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}'
            + after_assistant
            + "{{ end }}"
        )
        + "{{ end }}{{ end }}"
    )


def modelfile(model: Model) -> str:
    template = _go_template(model)
    if not template:
        logging.getLogger("isobit").warning(
            "no chat template applies, so Ollama will pass prompts on as they are"
        )
    return f'FROM ./model.gguf\nTEMPLATE """{template or "{{ .Prompt }}"}"""\n'
