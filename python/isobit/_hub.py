"""Finding a model's folders."""

from dataclasses import dataclass

from isobit._binding import Relay, StrPath, ffi, from_c, lib, to_c


@dataclass(frozen=True)
class Source:
    base: str
    adapter: str | None
    text: str  # where the tokenizer and the chat template are
    hub_name: str | None


def resolve(model: StrPath, adapter: StrPath | None = None, skip_weights: bool = False) -> Source:
    if model is None:
        raise TypeError("the model must be a folder or a hub name, not None")
    relay, found = Relay(), ffi.new("iso_model_source *")
    options = ffi.new("iso_hub_options *", [skip_weights, relay.download_progress()])
    relay.check(lib.iso_hub_resolve_model(to_c(model), to_c(adapter), options, found))
    adapter_folder = from_c(found.adapter.folder) if found.adapter_name else None
    return Source(
        from_c(found.base.folder), adapter_folder, from_c(found.text_folder), from_c(found.hub_name) or None
    )
