"""A tiny Llama, written from layers, that learns the bytes of a text file.

python examples/python/tiny_llama.py README.md --steps 500
"""

import argparse
from pathlib import Path

import numpy as np

from isobit import nn, optim
from isobit.nn import functional as F

WIDTH, CONTEXT, BATCH = 64, 64, 16


class FeedForward(nn.Module):
    def __init__(self) -> None:
        self.gate_proj = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.up_proj = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.down_proj = nn.Linear(3 * WIDTH, WIDTH, bias=False)

    def forward(self, x: nn.Tensor) -> nn.Tensor:
        result: nn.Tensor = self.down_proj(F.silu(self.gate_proj(x)) * self.up_proj(x))
        return result


def llama(layers: int) -> nn.Module:
    model = nn.Sequential(nn.Embedding(256, WIDTH))
    for _ in range(layers):
        model.append(nn.Residual(nn.RMSNorm(WIDTH, 1e-5), nn.CausalSelfAttention(WIDTH, heads=4, kv_heads=2)))
        model.append(nn.Residual(nn.RMSNorm(WIDTH, 1e-5), FeedForward()))
    model.append(nn.RMSNorm(WIDTH, 1e-5))
    model.append(nn.Linear(WIDTH, 256, bias=False))
    return model


def complete(model: nn.Module, prompt: bytes) -> bytes:
    """Fills the context. Later bytes do not affect earlier ones, so one shape serves every step."""
    ids = np.zeros((1, CONTEXT), np.uint8)
    ids[0, : len(prompt)] = list(prompt)
    for position in range(len(prompt), CONTEXT):
        ids[0, position] = model(ids).argmax(-1)[0, position - 1]
    return ids.tobytes()


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a tiny Llama on the bytes of a file.")
    parser.add_argument("text", type=Path)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()

    text = np.fromfile(options.text, np.uint8)
    windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
    model = llama(layers=2).to(options.device, seed=1)
    optimizer = optim.AdamW(model.parameters(), lr=1e-2, decay_vectors=False, max_grad_norm=1)
    schedule = optim.Schedule(optimizer, "cosine", options.steps, warmup_steps=options.steps // 10)
    chance = np.random.RandomState(1)
    print(sum(parameter.numel() for parameter in model.parameters()), "parameters")
    for step in range(1, options.steps + 1):
        batch = windows[chance.randint(len(windows), size=BATCH)]
        loss = F.cross_entropy(model(batch[:, :-1]), batch[:, 1:])
        loss.backward()
        optimizer.step()
        schedule.step()
        if step % 50 == 0 or step == options.steps:
            print(f"step {step}: loss {loss.item():.4f}")
    print(complete(model, text[:16].tobytes()).decode(errors="replace"))


if __name__ == "__main__":
    main()
