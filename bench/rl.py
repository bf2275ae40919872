"""Times DPO beside TRL's DPOTrainer, and a GRPO step beside its GRPOTrainer, on the CPU.

Both sides get the same rows and recipe. TRL runs at each of its precisions, and its fastest counts.
The first step is a warm-up. DPO's time includes a step's share of scoring the reference.
"""

import argparse
import os
import random
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import probe

import isobit

PAIRS, DPO_STEPS = 4, 3
PROMPTS, GROUP, NEW_TOKENS, GRPO_STEPS = 2, 8, 32, 2
LR = 1e-6
WORDS = "the a river carries finds quiet green daughter under bridge morning and then counts seven stones"


def sentence(role: str, chance: random.Random, fewest: int, most: int) -> list[dict[str, str]]:
    return [
        {"role": role, "content": " ".join(chance.choices(WORDS.split(), k=chance.randint(fewest, most)))}
    ]


def make_rows(count: int) -> list[dict[str, Any]]:
    chance = random.Random(0)
    return [
        {
            "prompt": sentence("user", chance, 20, 60),
            "chosen": sentence("assistant", chance, 40, 120),
            "rejected": sentence("assistant", chance, 40, 120),
        }
        for _ in range(count)
    ]


def reward(text: str) -> float:
    return len(set(text.split())) / NEW_TOKENS


class Clock(isobit.Callback):
    def on_start(self, plan: isobit.Plan) -> None:
        self.started = time.perf_counter()

    def on_step(self, step: isobit.Step) -> None:
        if step.step == 1:
            self.reference_seconds = time.perf_counter() - self.started - step.seconds


def isobit_dpo(options: argparse.Namespace, rank: int, out: Path) -> float:
    clock = Clock()
    recipe: dict[str, Any] = {"batch_size": PAIRS, "lr": LR, "no_shuffle": True, "lora_rank": rank or None}
    rows = make_rows(PAIRS * DPO_STEPS)
    run = isobit.train(
        model=options.model,
        data=rows,
        out=out,
        callbacks=[clock],
        device="cpu",
        threads=options.threads,
        **recipe,
    )
    return sum(step.seconds for step in run.steps[1:]) / (DPO_STEPS - 1) + clock.reference_seconds / DPO_STEPS


def isobit_grpo(options: argparse.Namespace, rank: int, out: Path) -> float:
    with isobit.Model(
        options.model, isobit.Lora(rank) if rank else None, device="cpu", threads=options.threads
    ) as model:
        trainer = isobit.Trainer(
            model, lr=LR, batch_size=PROMPTS * GROUP, temperature=0.7, top_p=0.9, entropy=True
        )
        rows = make_rows(PROMPTS * GRPO_STEPS)
        for step in range(GRPO_STEPS):
            started = time.perf_counter()
            prompts = [model.chat_prompt(row["prompt"]) for row in rows[step * PROMPTS :][:PROMPTS]]
            replies = trainer.sample(prompts, n=GROUP, max_tokens=NEW_TOKENS, ignore_eos=True)
            rewards = np.reshape([reward(reply.text) for reply in replies], (PROMPTS, GROUP))
            advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
            trainer.step(replies, advantages.ravel())
        return time.perf_counter() - started


def trl_seconds(kind: str, options: argparse.Namespace, rank: int, precision: str, out: Path) -> float:
    import datasets
    import peft
    import torch
    import transformers
    import trl

    torch.set_num_threads(options.threads)
    torch.set_flush_denormal(True)
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    common = {
        "output_dir": str(out),
        "use_cpu": True,
        "model_init_kwargs": {"dtype": "bfloat16" if precision == "bf16" else "float32"},
        "bf16": precision != "f32",
        "gradient_checkpointing": False,
        "learning_rate": LR,
        "optim": "adamw_torch_fused",
        "save_strategy": "no",
        "logging_strategy": "no",
        "disable_tqdm": True,
        "report_to": "none",
    }
    times: list[float] = []

    class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
        def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
            times.append(time.perf_counter())

    shared = {
        "peft_config": peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
        if rank
        else None,
        "callbacks": [Stopwatch()],
    }
    if kind == "dpo":
        rows = options.peer_rows or PAIRS
        config = trl.DPOConfig(
            **common,
            train_sampling_strategy="sequential",
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=PAIRS // rows,
            max_steps=DPO_STEPS,
        )
        data = datasets.Dataset.from_list(make_rows(PAIRS * DPO_STEPS))
        trainer = trl.DPOTrainer(str(options.model), args=config, train_dataset=data, **shared)
    else:
        rows = options.peer_rows or PROMPTS * GROUP
        config = trl.GRPOConfig(
            **common,
            shuffle_dataset=False,
            per_device_train_batch_size=rows,
            gradient_accumulation_steps=PROMPTS * GROUP // rows,
            num_generations=GROUP,
            max_completion_length=NEW_TOKENS,
            generation_kwargs={"min_new_tokens": NEW_TOKENS},
            temperature=0.7,
            top_p=0.9,
            beta=0.0,
            max_steps=GRPO_STEPS,
        )

        def rewards(completions: list[Any], **_: Any) -> list[float]:
            return [reward(turns[0]["content"]) for turns in completions]

        data = datasets.Dataset.from_list(make_rows(PROMPTS * GRPO_STEPS)).select_columns("prompt")
        trainer = trl.GRPOTrainer(str(options.model), rewards, args=config, train_dataset=data, **shared)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    return (times[-1] - times[0]) / (len(times) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=probe.find_model, default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--kinds", nargs="+", choices=["dpo", "grpo"], default=["dpo", "grpo"])
    parser.add_argument("--ranks", nargs="+", type=int, default=[0, 16], help="of LoRA; 0 trains all weights")
    parser.add_argument(
        "--precisions", nargs="+", choices=["f32", "autocast", "bf16"], default=["f32", "autocast", "bf16"]
    )
    parser.add_argument(
        "--peer-rows", type=int, choices=[1, 2, 4], help="TRL's micro-batch (default: the whole step)"
    )
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    options = parser.parse_args()

    print(f"{options.threads} threads\n\n| step | isobit | TRL | ratio |\n|---|---|---|---|")
    for kind in options.kinds:
        for rank in options.ranks:
            with tempfile.TemporaryDirectory() as scratch:
                os.environ["ISOBIT_CACHE"] = scratch
                ours = (isobit_dpo if kind == "dpo" else isobit_grpo)(options, rank, Path(scratch, "ours"))
                # Weights that are held in bf16 round most updates away, which is another recipe.
                precisions = [name for name in options.precisions if rank or name != "bf16"] or ["bf16"]
                theirs, precision = min(
                    (trl_seconds(kind, options, rank, name, Path(scratch)), name) for name in precisions
                )
            name = f"{kind.upper()}, {f'LoRA rank {rank}' if rank else 'all weights'}"
            print(
                f"| {name} | {ours:.2f} s | {theirs:.2f} s ({precision}) | {theirs / ours:.2f}x |", flush=True
            )


if __name__ == "__main__":
    main()
