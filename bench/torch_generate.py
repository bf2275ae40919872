"""Times greedy generation in transformers, with bf16 and random weights.

Each line of input is {"prompt": [ids], "max_tokens": N, "compiled": bool}, and each line of output holds the
request's "seconds".
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers


class Generator:
    """A bare loop, which is faster than transformers' own. Like isobit, it hands each token to the host."""

    def __init__(self, options: argparse.Namespace) -> None:
        config = transformers.AutoConfig.from_pretrained(options.model)
        self.device = options.device
        with torch.device(self.device):
            factory = transformers.AutoModelForCausalLM
            self.model = factory.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
        self.static_cache = transformers.StaticCache(config=config, max_cache_len=options.seq_len)
        self.compiled_step = torch.compile(self.step, mode="reduce-overhead", dynamic=False)

    def step(self, ids: torch.Tensor, positions: torch.Tensor, cache: Any) -> torch.Tensor:
        output = self.model(input_ids=ids, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        logits: torch.Tensor = output.logits
        return logits.argmax(-1)

    def generate(self, prompt: list[int], max_tokens: int, compiled: bool) -> list[int]:
        """As in transformers' `generate`, only the steps after the prompt are compiled."""
        cache: Any = self.static_cache if compiled else transformers.DynamicCache(config=self.model.config)
        if compiled:
            cache.reset()
        ids = torch.tensor([prompt], device=self.device)
        positions = torch.arange(len(prompt), device=self.device)[None]
        tokens: list[int] = []
        while len(tokens) < max_tokens:
            step = self.compiled_step if compiled and tokens else self.step
            ids = step(ids, positions, cache).clone()
            positions = (positions[0, -1] + 1).view(1, 1)
            tokens.append(int(ids))
        return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--seq-len", type=int, required=True, help="the length of the static cache")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    generator = Generator(parser.parse_args())
    for line in sys.stdin:
        request = json.loads(line)
        start = time.perf_counter()
        generator.generate(**request)
        print(json.dumps({"seconds": time.perf_counter() - start}), flush=True)


if __name__ == "__main__":
    main()
