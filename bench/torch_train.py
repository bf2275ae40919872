"""Times PyTorch's training steps, and prints each step's seconds as a line of JSON.

It is a program of its own so that speed.py can choose its allocator and read its peak memory. Without
--steps, each line of input asks for a number of steps, and each line of output lists them. With --ddp it is
one rank under mpirun, and the first reads and prints.
"""

import argparse
import itertools
import json
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch._functorch.config
import transformers


def distribute(
    forward: Any, model: torch.nn.Module, options: argparse.Namespace
) -> tuple[Any, torch.optim.Optimizer]:
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
    from torch.distributed.optim import ZeroRedundancyOptimizer

    # Where each rank has one core, a graph that is cut to overlap the exchange gains nothing.
    torch._dynamo.config.optimize_ddp = False
    ddp = torch.nn.parallel.DistributedDataParallel(
        forward, gradient_as_bucket_view=True, broadcast_buffers=False
    )
    if options.bf16_gradients:
        ddp.register_comm_hook(None, bf16_compress_hook)  # type: ignore[arg-type, unused-ignore]
    if options.zero:
        return ddp, ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-4, fused=True)
    return ddp, torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)


def requests(options: argparse.Namespace) -> Iterator[int]:
    if not options.ddp:
        yield from map(int, sys.stdin)
    while options.ddp:
        count = torch.tensor(0 if torch.distributed.get_rank() else int(sys.stdin.readline() or 0))
        torch.distributed.broadcast(count, 0)
        if not count:
            torch.distributed.destroy_process_group()
            return
        yield int(count)


def train(options: argparse.Namespace) -> Iterator[dict[str, float]]:
    factory = transformers.AutoModelForCausalLM
    dtype = torch.bfloat16 if options.bf16_weights else torch.float32
    settings = {"dtype": dtype, "attn_implementation": "sdpa"}
    with torch.device(options.device):
        if options.init:
            model = factory.from_config(transformers.AutoConfig.from_pretrained(options.model), **settings)
        else:
            model = factory.from_pretrained(options.model, **settings)
        if rank := options.lora_rank:
            import peft

            adapter = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
            model = peft.get_peft_model(model, adapter, autocast_adapter_dtype=False)
    model.train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(trained, lr=1e-4, fused=True)
    forward = torch.compile(model, dynamic=False) if options.compile else model
    if options.ddp:
        forward, optimizer = distribute(forward, model, options)

    while True:
        ids = torch.randint(model.config.vocab_size, (options.batch_size, options.seq_len))
        start = time.perf_counter()
        ids = ids.to(options.device)
        with torch.autocast(options.device, torch.bfloat16, enabled=options.bf16):
            loss = forward(input_ids=ids, labels=ids, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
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
    parser.add_argument("--lora-rank", type=int, help="train a new adapter on all projections, with PEFT")
    parser.add_argument("--steps", type=int)
    parser.add_argument("--threads", type=int, required=True)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--bf16", action="store_true", help="use bf16 autocast")
    parser.add_argument("--bf16-weights", action="store_true", help="hold weights and moments in bf16")
    parser.add_argument("--compile", action="store_true", help="use torch.compile, on the loss too")
    parser.add_argument("--ddp", type=Path, metavar="FILE", help="a new file through which the ranks meet")
    parser.add_argument("--zero", action="store_true", help="shard the optimizer between the ranks")
    parser.add_argument("--bf16-gradients", action="store_true", help="exchange gradients in bf16")
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    torch.set_flush_denormal(True)
    torch.manual_seed(0)
    # Trainers that share a GPU then hold no activations while they compile.
    torch._functorch.config.force_non_lazy_backward_lowering = options.device == "cuda"
    transformers.logging.disable_progress_bar()
    if options.ddp:
        rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
        torch.distributed.init_process_group("gloo", f"file://{options.ddp}", rank=rank, world_size=ranks)
        sys.stdout = open(os.devnull, "w") if rank else sys.stdout  # noqa: SIM115
    steps = train(options)
    if options.steps is not None:
        for step in itertools.islice(steps, options.steps):
            print(json.dumps(step), flush=True)
        return
    for count in requests(options):
        answer = list(itertools.islice(steps, count))
        torch.cuda.empty_cache()
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    main()
