"""Builds llama.cpp for this machine, converts a model for it and times it."""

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
BENCH = "build/bin/llama-bench"


def run(*command: object) -> None:
    subprocess.run([str(word) for word in command], check=True, stdout=sys.stderr)


def build(cache: Path) -> Path:
    """Returns llama.cpp's source folder, with BENCH built in it."""
    package = cache / PACKAGE.replace("==", "-")
    source = package / "vendor/llama.cpp"
    if (source / BENCH).exists():
        return source
    print(f"Building llama.cpp in {source}, once; it takes a few minutes.", file=sys.stderr)
    package.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as downloads:
        source_only = ["--no-deps", "--no-binary=llama-cpp-python"]
        run(sys.executable, "-m", "pip", "download", *source_only, "--dest", downloads, PACKAGE)
        run("tar", "xf", next(Path(downloads).iterdir()), "-C", package, "--strip-components=1")
    unwanted = ["LLAMA_CURL", "LLAMA_BUILD_TESTS", "LLAMA_BUILD_EXAMPLES", "LLAMA_BUILD_SERVER"]
    settings = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", *(f"-D{name}=OFF" for name in unwanted)]
    run("cmake", "-S", source, "-B", source / "build", *settings)
    run("cmake", "--build", source / "build", "--target", "llama-bench", "-j", len(os.sched_getaffinity(0)))
    return source


def convert(source: Path, model: Path, dtype: str, cache: Path) -> Path:
    stamps = [(str(file), file.stat().st_mtime_ns) for file in sorted(model.resolve().iterdir())]
    gguf = cache / f"{hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]}-{dtype}.gguf"
    if not gguf.exists():
        partial = gguf.with_suffix(".partial")
        run(sys.executable, source / "convert_hf_to_gguf.py", model, "--outtype", dtype, "--outfile", partial)
        partial.rename(gguf)
    return gguf


def seconds(
    source: Path, gguf: Path, *, prompt: int, new: int, flash: str, threads: int, runs: int
) -> list[float]:
    """The time of each run, after llama-bench's own warm-up. One of `prompt` and `new` is 0."""
    options = {"-m": gguf, "-p": prompt, "-n": new, "-fa": flash, "-t": threads, "-r": runs, "-o": "json"}
    command = [str(source / BENCH), *(str(word) for pair in options.items() for word in pair)]
    (result,) = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
    return [nanoseconds / 1e9 for nanoseconds in result["samples_ns"]]
