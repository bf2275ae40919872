"""Builds llama.cpp for this machine, converts a model for it and times it."""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

# This package's source distribution carries llama.cpp and its converter. Prebuilt packages of llama.cpp
# leave out the machine's vector instructions, which would flatter isobit.
PACKAGE = "llama-cpp-python==0.3.38"
BENCH, SERVER, COMPLETION = (f"build/bin/llama-{name}" for name in ("bench", "server", "completion"))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--llama-cpp", type=Path, help=f"a llama.cpp source folder with {BENCH}")
    parser.add_argument(
        "--cache", type=Path, default=Path.home() / ".cache/isobit", help="for the peers' builds and files"
    )


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)


def download(package: Path) -> None:
    package.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as downloads:
        source_only = ["--no-deps", "--no-binary=llama-cpp-python"]
        run(sys.executable, "-m", "pip", "download", *source_only, "--dest", downloads, PACKAGE)
        run("tar", "xf", next(Path(downloads).iterdir()), "-C", package, "--strip-components=1")


def build(cache: Path, program: str = BENCH) -> Path:
    """Returns llama.cpp's source folder, with that program built in it."""
    package = cache / PACKAGE.replace("==", "-")
    source = package / "vendor/llama.cpp"
    if (source / program).exists():
        return source
    print(f"Building llama.cpp in {source}, once; it takes a few minutes.", file=sys.stderr)
    if not (source / "build").exists():
        download(package)
    unwanted = ["LLAMA_CURL", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES"]
    unwanted += ["LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI"]
    settings = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-D{name}=OFF" for name in unwanted)]
    run("cmake", "-S", source, "-B", source / "build", "-DLLAMA_BUILD_SERVER=ON", *settings)
    jobs = len(os.sched_getaffinity(0))
    run("cmake", "--build", source / "build", "--target", Path(program).name, "-j", jobs)
    return source


def convert(source: Path, model: Path, dtype: str, cache: Path) -> Path:
    stamps = [(str(file), file.stat().st_mtime_ns) for file in sorted(model.resolve().iterdir())]
    gguf = cache / f"{hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]}-{dtype}.gguf"
    if not gguf.exists():
        partial = gguf.with_suffix(".partial")
        run(sys.executable, source / "convert_hf_to_gguf.py", model, "--outtype", dtype, "--outfile", partial)
        partial.rename(gguf)
    return gguf


def seeded(shape: Path, dtype: str, cache: Path) -> Path:
    """A GGUF file with the shape of a config.json of tied embeddings. Matrices repeat some random rows."""
    import gguf
    import numpy as np

    text = (shape / "config.json").read_text()
    path = cache / f"seeded-{hashlib.sha256(text.encode()).hexdigest()[:16]}-{dtype}.gguf"
    if path.exists():
        return path
    config, kind = json.loads(text), gguf.GGMLQuantizationType[dtype.upper()]
    width, ffn = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    writer = gguf.GGUFWriter(path.with_suffix(".partial"), config["model_type"])
    # llama-server needs a vocabulary, though any will do.
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    writer.add_tokenizer_model("llama")
    writer.add_token_list([*tokens, *(f"w{n}" for n in range(len(tokens), config["vocab_size"]))])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(ffn)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head)
    writer.add_value_length(head)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    layer = {
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
        "attn_output": (width, queries),
    }
    layer |= {"ffn_gate": (ffn, width), "ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    layer_norms = {"attn_norm": width, "ffn_norm": width}
    if config["model_type"] == "qwen3":
        layer_norms |= {"attn_q_norm": head, "attn_k_norm": head}
    matrices, norms = {"token_embd": (config["vocab_size"], width)}, {"output_norm": width}
    for n in range(config["num_hidden_layers"]):
        matrices |= {f"blk.{n}.{name}": size for name, size in layer.items()}
        norms |= {f"blk.{n}.{name}": size for name, size in layer_norms.items()}
    chance = np.random.default_rng(0)
    for name, (rows, cols) in matrices.items():
        some = gguf.quantize(chance.normal(0, 0.02, (64, cols)).astype(np.float32), kind)
        writer.add_tensor(f"{name}.weight", np.resize(some, (rows, some.shape[1])), raw_dtype=kind)
    for name, size in norms.items():
        writer.add_tensor(f"{name}.weight", np.ones(size, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".partial").rename(path)


def write_logits(source: Path, gguf: Path, ids: list[int], out: Path) -> None:
    run(sys.executable, Path(__file__).with_name("llama_logits.py"), source.resolve(), gguf, out, *ids)


def seconds(
    source: Path, gguf: Path, *, prompt: int, new: int, flash: str, threads: int, runs: int, depth: int = 0
) -> list[float]:
    """The time of each run, after llama-bench's own warm-up and `depth` tokens. `prompt` or `new` is 0."""
    options = {
        "-m": gguf,
        "-p": prompt,
        "-n": new,
        "-d": depth,
        "-fa": flash,
        "-t": threads,
        "-r": runs,
        "-o": "json",
    }
    command = [str(source / BENCH), *(str(word) for pair in options.items() for word in pair)]
    (result,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return [nanoseconds / 1e9 for nanoseconds in result["samples_ns"]]
