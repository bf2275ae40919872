"""Writes llama.cpp's logits as raw f32, through the binding that its source distribution carries.

Usage: llama_logits.py SOURCE GGUF OUT ID...
"""

import importlib
import os
import sys
from pathlib import Path


def main() -> None:
    source, gguf, out, *ids = sys.argv[1:]
    os.environ["LLAMA_CPP_LIB_PATH"] = str(Path(source, "build/bin"))
    # The binding has the name of this folder's llama_cpp.py, so it takes the folder's place.
    sys.path[0] = str(Path(source).parents[1])
    binding = importlib.import_module("llama_cpp")
    model = binding.Llama(gguf, n_ctx=len(ids), logits_all=True, verbose=False)
    model.eval([int(token) for token in ids])
    model.scores[: len(ids)].tofile(out)


if __name__ == "__main__":
    main()
