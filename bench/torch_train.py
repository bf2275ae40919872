"""Times PyTorch's training steps, and prints each step's seconds as a line of JSON.

It is a program of its own so that speed.py can choose its allocator and read its peak memory.
"""

import argparse
import json
import time
from pathlib import Path

import torch
import transformers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--init", action="store_true", help="start from random weights")
    parser.add_argument("--batch-size", type=int, required=True)
    parser.add_argument("--seq-len", type=int, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--bf16", action="store_true", help="use bf16 autocast")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, on the loss too")
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    transformers.logging.disable_progress_bar()
    factory = transformers.AutoModelForCausalLM
    settings = {"dtype": torch.float32, "attn_implementation": "sdpa"}
    if options.init:
        model = factory.from_config(transformers.AutoConfig.from_pretrained(options.model), **settings)
    else:
        model = factory.from_pretrained(options.model, **settings)
    model.train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    forward = torch.compile(model, dynamic=False) if options.compile else model

    for _ in range(options.steps):
        ids = torch.randint(model.config.vocab_size, (options.batch_size, options.seq_len))
        start = time.perf_counter()
        with torch.autocast("cpu", torch.bfloat16, enabled=options.bf16):
            loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        print(json.dumps({"seconds": time.perf_counter() - start, "loss": loss.item()}), flush=True)


if __name__ == "__main__":
    main()
