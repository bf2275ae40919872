"""Measures how far x16 and x8 are from f32, beside PyTorch's bf16 autocast and llama.cpp's Q8_0.

`error` compares the next-token distributions and the gradients on the text's first 2 x 256 tokens.
`perplexity` scores the text's first --rows x 512 tokens, and compares their distributions.
`tune` fine-tunes on the same batches in both, then scores both results in f32 on held-out text.
"""

import argparse
import math
import statistics
import tempfile
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import llama_cpp
import probe
import safetensors.torch
import tokenizers
import torch
import transformers

LEARNING_RATE, MAX_GRAD_NORM, HELD_OUT = 1e-4, 1.0, 16


@dataclass(frozen=True)
class Outputs:
    logits: torch.Tensor
    gradients: dict[str, torch.Tensor]


def load(folder: Path) -> Any:
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


def read_rows(options: argparse.Namespace, rows: int, length: int) -> torch.Tensor:
    tokenizer = tokenizers.Tokenizer.from_file(str(options.model / "tokenizer.json"))
    ids = tokenizer.encode(options.text.read_text(encoding="utf-8-sig")).ids[options.skip :]
    if len(ids) < rows * length:
        raise SystemExit(f"{options.text} has {len(ids)} tokens, and this needs {rows * length}")
    return torch.tensor(ids[: rows * length]).view(rows, length)


def pytorch_outputs(folder: Path, ids: torch.Tensor, bf16: bool) -> Outputs:
    model = load(folder)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        result = model(input_ids=ids, labels=ids, use_cache=False)
    result.loss.backward()
    return Outputs(result.logits.detach(), {name: weight.grad for name, weight in model.named_parameters()})


def read_floats(file: Path) -> torch.Tensor:
    return torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.float32)


def divergences(exact: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """The KL divergence at each token, from logits."""
    p, q = exact.double().log_softmax(-1), other.double().log_softmax(-1)
    return (p.exp() * (p - q)).sum(-1)


def isobit_outputs(options: argparse.Namespace, ids: torch.Tensor, math_mode: str) -> Outputs:
    rows, length = ids.shape
    settings = {"model": options.model, "math": math_mode, "seq_len": length, "batch_size": rows}
    with tempfile.TemporaryDirectory() as folder:
        files = [Path(folder, f"logits{row}") for row in range(rows)]
        requests = [{"logits": row, "out": file} for row, file in zip(ids.tolist(), files, strict=True)]
        probe.ask(options.build, requests, **settings)
        logits = [read_floats(file) for file in files]
        saved = Path(folder, "gradients.safetensors")
        probe.ask(
            options.build, [{"step": ids.tolist()}, {"gradients": saved}], keep_gradients=True, **settings
        )
        return Outputs(torch.stack(logits).view(rows, length, -1), safetensors.torch.load(saved.read_bytes()))


def errors(exact: Outputs, other: Outputs) -> list[float]:
    """Mean KL divergence, the same without each row's first token, and the median tensor's gradient error."""
    divergence = divergences(exact.logits, other.logits)
    relative = [
        float((other.gradients[name] - gradient).double().norm() / gradient.double().norm())
        for name, gradient in exact.gradients.items()
    ]
    return [float(divergence.mean()), float(divergence[:, 1:].mean()), statistics.median(relative)]


def report_error(options: argparse.Namespace) -> None:
    ids = read_rows(options, 2, 256)
    exact = pytorch_outputs(options.model, ids, bf16=False)
    rows = {"PyTorch bf16 autocast": errors(exact, pytorch_outputs(options.model, ids, bf16=True))}
    for mode in options.math:
        rows[f"isobit {mode}"] = errors(exact, isobit_outputs(options, ids, mode))
    print("| arithmetic | mean KL | KL without first tokens | median gradient error |\n|---|---|---|---|")
    for name, figures in rows.items():
        beside = zip(figures, rows["PyTorch bf16 autocast"], strict=True)
        print(f"| {name} |", *(f"{ours:.2e} ({ours / theirs:.2f}x) |" for ours, theirs in beside))


def report_perplexity(options: argparse.Namespace) -> None:
    length, model = 512, load(options.model)
    source = options.llama_cpp or llama_cpp.build(options.cache)
    gguf = llama_cpp.convert(source, options.model, "q8_0", options.cache)

    def run_isobit(mode: str, ids: list[int], out: Path) -> None:
        probe.ask(
            options.build, [{"logits": ids, "out": out}], model=options.model, math=mode, seq_len=length
        )

    writers = {f"isobit {mode}": partial(run_isobit, mode) for mode in options.math}
    writers["llama.cpp Q8_0"] = partial(llama_cpp.write_logits, source, gguf)
    losses, kls = defaultdict(list), defaultdict(list)
    with torch.no_grad(), tempfile.NamedTemporaryFile() as file:
        for ids in read_rows(options, options.rows, length):
            logits = {"PyTorch f32": model(input_ids=ids[None], use_cache=False).logits[0]}
            for name, write in writers.items():
                write(ids.tolist(), Path(file.name))
                logits[name] = read_floats(Path(file.name)).view(length, -1)
            for name, values in logits.items():
                losses[name].append(float(torch.nn.functional.cross_entropy(values[:-1], ids[1:])))
                kls[name].append(divergences(logits["PyTorch f32"], values))
    print(
        "| arithmetic | perplexity | mean KL | without first tokens | second halves |\n|---|---|---|---|---|"
    )
    exact = math.exp(statistics.fmean(losses["PyTorch f32"]))
    for name in losses:
        perplexity = math.exp(statistics.fmean(losses[name]))
        means = (f"{torch.stack(kls[name])[:, first:].mean():.2e} |" for first in (0, 1, length // 2))
        print(f"| {name} | {perplexity:.3f} ({perplexity / exact - 1:+.2%}) |", *means)


def held_out_loss(model: Any, ids: torch.Tensor) -> float:
    with torch.no_grad():
        return math.fsum(float(model(input_ids=row, labels=row).loss) for row in ids[:, None]) / len(ids)


def tune_pytorch(model: Any, batches: torch.Tensor) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0, fused=True)
    for ids in batches:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), MAX_GRAD_NORM)
        optimizer.step()
        optimizer.zero_grad()


def report_tuning(options: argparse.Namespace) -> None:
    ids = read_rows(options, 2 * options.steps + HELD_OUT, options.seq_len)
    batches, held_out = ids[:-HELD_OUT].view(options.steps, 2, -1), ids[-HELD_OUT:]
    model = load(options.model)
    print(f"| weights | held-out loss |\n|---|---|\n| untrained | {held_out_loss(model, held_out):.5f} |")
    tune_pytorch(model, batches)
    exact = held_out_loss(model, held_out)
    print(f"| PyTorch f32, {options.steps} steps of 2 x {options.seq_len} | {exact:.5f} |", flush=True)
    recipe = {
        "lr": LEARNING_RATE,
        "max_grad_norm": MAX_GRAD_NORM,
        "batch_size": 2,
        "seq_len": options.seq_len,
    }
    for mode in options.math:
        with tempfile.TemporaryDirectory() as folder:
            requests = [*({"step": batch} for batch in batches.tolist()), {"save": folder}]
            probe.ask(options.build, requests, model=options.model, math=mode, **recipe)
            loss = held_out_loss(load(Path(folder)), held_out)
        print(f"| isobit {mode} | {loss:.5f} ({loss / exact - 1:+.4%}) |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {"error": report_error, "perplexity": report_perplexity, "tune": report_tuning}
    parser.add_argument("part", choices=parts)
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    probe.add_arguments(parser)
    parser.add_argument("--math", nargs="+", choices=["x16", "f32", "x8"], default=["x16", "x8"])
    llama_cpp.add_arguments(parser)
    parser.add_argument("--rows", type=int, default=8, help="for `perplexity`")
    parser.add_argument("--skip", type=int, default=0, help="tokens to pass over at the text's start")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--seq-len", type=int, default=128, help="for `tune`")
    options = parser.parse_args()
    transformers.logging.disable_progress_bar()
    parts[options.part](options)


if __name__ == "__main__":
    main()
