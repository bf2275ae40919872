"""Export to GGUF, for llama.cpp and Ollama."""

import tempfile
from pathlib import Path
from typing import Any, Literal

import numpy as np

from isobit._binding import StrPath, check, ffi, from_c, lib, to_c
from isobit._extras import require
from isobit.errors import InvalidError, UnsupportedError
from isobit.gguf._modelfile import modelfile
from isobit.gguf._vocabulary import add_vocabulary
from isobit.model import Model


def _add_architecture(gguf: Any, writer: Any, model: Model, shape: Any) -> None:
    # llama.cpp attends to every key in these families, which is the same only within the window.
    writer.add_context_length(min(model.max_positions, shape.window or model.max_positions))
    writer.add_vocab_size(model.vocab_size)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.ffn_width)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_key_length(shape.head_size)
    writer.add_value_length(shape.head_size)
    writer.add_layer_norm_rms_eps(shape.norm_eps)
    writer.add_rope_dimension_count(shape.head_size)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    divisors = np.array(ffi.unpack(shape.rope_divisors, shape.head_size // 2), np.float32)
    is_scaled = (divisors != 1).any()
    if shape.rope_magnitude != 1 or (is_scaled and writer.arch != "llama"):
        raise UnsupportedError("export does not implement this model's rope_scaling")
    if is_scaled:
        writer.add_tensor("rope_freqs.weight", divisors)


def _add_weights(gguf: Any, writer: Any, path: Path, shape: Any, dtype: str) -> None:
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[writer.arch.upper()], shape.layers)
    with require("safetensors", "gguf").safe_open(path, "numpy") as file:
        for name in sorted(file.keys()):
            values = file.get_tensor(name)
            if writer.arch == "llama" and (".q_proj." in name or ".k_proj." in name):
                # Its RoPE turns neighbouring channels, where transformers' pairs the two halves of a head.
                halves = values.reshape(-1, 2, shape.head_size // 2, *values.shape[1:])
                values = halves.swapaxes(1, 2).reshape(values.shape)
            kind = gguf.GGMLQuantizationType["F32" if values.ndim == 1 else dtype.upper()]
            if values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]:
                kind = gguf.GGMLQuantizationType.F16
            if values.ndim > 1 and not np.abs(values).max() <= np.finfo(np.float16).max:
                raise UnsupportedError(f"{name} has values that do not fit in f16")
            new_name = names.get_name(name, try_suffixes=(".weight", ".bias"))
            writer.add_tensor(new_name, gguf.quantize(values, kind), raw_dtype=kind)


def _save_whole(model: Model, folder: Path) -> None:
    """One file in f32, whatever shards, types and adapter the model came in."""
    if model._source.adapter:
        model.merge(folder)
    else:
        folder.mkdir()
        check(lib.iso_model_save(model._model.pointer, to_c(folder), lib.ISO_SAVE_F32, ffi.new("char[65]")))


def export(
    model: StrPath, out: StrPath, *, adapter: StrPath | None = None, dtype: Literal["f16", "q8_0"] = "f16"
) -> Path:
    """Writes model.gguf and a Modelfile into a new or empty folder, and returns the first one's path."""
    gguf, folder = require("gguf", "gguf"), Path(out)
    if dtype not in ("f16", "q8_0"):
        raise InvalidError(f"dtype takes f16 or q8_0, not {dtype!r}")
    if folder.exists() and any(folder.iterdir()):
        raise InvalidError(f"{folder} is not empty, and export replaces no file; choose another folder")
    with Model(model, adapter, math="f32", device="cpu") as opened:
        shape = ffi.new("iso_architecture *")
        lib.iso_model_architecture(opened._model.pointer, shape)
        family = from_c(shape.family)
        writer = gguf.GGUFWriter(None, "llama" if family == "mistral" else family)
        writer.add_name(Path(model).name or Path(model).resolve().name)
        writer.add_file_type(gguf.LlamaFileType[f"MOSTLY_{dtype.upper()}"])
        _add_architecture(gguf, writer, opened, shape)
        add_vocabulary(gguf, writer, opened)
        recipe = modelfile(opened)
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            _save_whole(opened, Path(scratch, "whole"))
            opened.close()
            _add_weights(gguf, writer, Path(scratch, "whole/model.safetensors"), shape, dtype)
            writer.write_header_to_file(Path(scratch, "model.gguf"))
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
            writer.close()
            Path(scratch, "model.gguf").rename(folder / "model.gguf")
    (folder / "Modelfile").write_text(recipe, encoding="utf-8")
    return folder / "model.gguf"
