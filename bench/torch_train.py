"""Times PyTorch's training steps, and prints each step's seconds as a line of JSON.

It is a program of its own so that speed.py can choose its allocator and read its peak memory. Without
--steps, each line of input asks for a number of steps, and each line of output lists them.
"""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import torch
import transformers


def train(options: argparse.Namespace) -> Iterator[dict[str, float]]:
    factory = transformers.AutoModelForCausalLM
    dtype = torch.bfloat16 if options.bf16_weights else torch.float32
    settings = {"dtype": dtype, "attn_implementation": "sdpa"}
    with torch.device(options.device):
        if options.init:
            model = factory.from_config(transformers.AutoConfig.from_pretrained(options.model), **settings)
        else:
            model = factory.from_pretrained(options.model, **settings)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    forward = torch.compile(model, dynamic=False) if options.compile else model

    while True:
        ids = torch.randint(model.config.vocab_size, (options.batch_size, options.seq_len))
        start = time.perf_counter()
        ids = ids.to(options.device)
        with torch.autocast(options.device, torch.bfloat16, enabled=options.bf16):
            loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        step = {"loss": loss.item()}  # which waits for a GPU
        step["seconds"] = time.perf_counter() - start
        yield step | {"peak_gpu_gib": torch.cuda.max_memory_allocated() / 2**30}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--init", action="store_true", help="start from random weights")
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--seq-len", type=int, required=True)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--bf16", action="store_true", help="use bf16 autocast")
    parser.add_argument("--bf16-weights", action="store_true", help="hold weights and moments in bf16")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, on the loss too")
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    steps = train(options)
    if options.steps is not None:
        for step in itertools.islice(steps, options.steps):
            print(json.dumps(step), flush=True)
        return
    for line in sys.stdin:
        answer = list(itertools.islice(steps, int(line)))
        torch.cuda.empty_cache()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
