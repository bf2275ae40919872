"""Times greedy generation in transformers, with bf16 and random weights.

Each line of input is {"prompts": [[ids], ...], "max_tokens": N, "compiled": bool}, or
{"prompts": [[ids], ...], "scores": bool} for one compiled pass that keeps no cache.
The prompts have one length. Each line of output is as isobit-probe's.
"""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
import transformers

PREFILL_TOKENS = 32768  # in one pass, which bounds its memory


class Generator:
    """A bare loop, which is faster than transformers' own. Like isobit, it hands each token to the host."""

    def __init__(self, options: argparse.Namespace) -> None:
        config = transformers.AutoConfig.from_pretrained(options.model)
        self.device = options.device
        with torch.device(self.device):
            factory = transformers.AutoModelForCausalLM
            self.model = factory.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()
            if options.lora_rank:
                self.add_adapter(options.lora_rank)
        self.attention = options.attention
        self.static_cache = transformers.StaticCache(config=config, max_cache_len=options.seq_len)
        self.compiled_step = torch.compile(self.step, mode="reduce-overhead", dynamic=False)
        self.compiled_read = torch.compile(self.read, mode="reduce-overhead", dynamic=False)

    def add_adapter(self, rank: int) -> None:
        import peft

        projections = [f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")]
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=projections)
        peft.inject_adapter_in_model(config, self.model).to(torch.bfloat16).eval()

    def read(self, ids: torch.Tensor, scores: bool) -> torch.Tensor:
        """The log-probability of each token after the first, or else the likeliest next token."""
        logits: torch.Tensor = self.model(
            input_ids=ids, use_cache=False, logits_to_keep=int(not scores)
        ).logits
        if not scores:
            return logits.argmax(-1)
        return logits.float().log_softmax(-1).gather(-1, ids.roll(-1, 1)[..., None])[:, :-1, 0]

    def time_reading(self, prompts: list[list[int]], scores: bool) -> dict[str, float]:
        ids = torch.tensor(prompts)
        started = time.perf_counter()
        self.compiled_read(ids.to(self.device), scores).cpu()
        return {"seconds": time.perf_counter() - started}

    def step(self, ids: torch.Tensor, positions: torch.Tensor, cache: Any) -> torch.Tensor:
        output = self.model(input_ids=ids, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        logits: torch.Tensor = output.logits
        return logits.argmax(-1)

    def generate(self, prompts: list[list[int]], max_tokens: int, compiled: bool) -> dict[str, float]:
        """As in transformers' `generate`, only the steps after the prompts are compiled."""
        times = [time.perf_counter()]
        cache: Any = self.static_cache if compiled else transformers.DynamicCache(config=self.model.config)
        if compiled:
            cache.reset()
        ids = torch.tensor(prompts, device=self.device)
        positions = torch.arange(ids.shape[1], device=self.device)[None]
        chunk = PREFILL_TOKENS // len(prompts)
        self.model.config._attn_implementation = "sdpa"
        while ids.shape[1] > chunk:
            self.step(ids[:, :chunk], positions[:, :chunk], cache)
            ids, positions = ids[:, chunk:], positions[:, chunk:]
        for made in range(max_tokens):
            step = self.compiled_step if compiled and made else self.step
            if compiled and made == 1:
                self.model.config._attn_implementation = self.attention
            ids = step(ids, positions, cache).clone()
            positions = (positions[0, -1] + 1).view(1, 1)
            ids.tolist()
            times.append(time.perf_counter())
        return {
            "seconds": times[-1] - times[0],
            "decode_seconds": times[-1] - times[1],
            "decode_tokens": len(prompts) * (max_tokens - 1),
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, required=True)
    parser.add_argument("--seq-len", type=int, required=True, help="the length of the static cache")
    parser.add_argument("--device", choices=["cpu", "cuda"], required=True)
    parser.add_argument("--attention", default="sdpa", help="transformers' name for the compiled steps' kind")
    parser.add_argument("--lora-rank", type=int, help="of an unmerged adapter on all projections")
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    generator = Generator(parser.parse_args())
    for line in sys.stdin:
        request = json.loads(line)
        run = generator.time_reading if "scores" in request else generator.generate
        print(json.dumps(run(**request)), flush=True)


if __name__ == "__main__":
    main()
