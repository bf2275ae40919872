"""Fine-tunes with TRL's SFTTrainer on the CPU, and prints each step's seconds as a line of JSON.

It is a program of its own so that finetune.py can time all of it and read its peak memory.
"""

import argparse
import json
import time
from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import transformers
import trl


class Stopwatch(transformers.TrainerCallback):  # type: ignore[misc]
    def on_step_begin(self, *arguments: Any, **keywords: Any) -> None:
        self.started = time.perf_counter()

    def on_step_end(self, *arguments: Any, **keywords: Any) -> None:
        print(json.dumps({"seconds": time.perf_counter() - self.started}), flush=True)


def make_config(options: argparse.Namespace) -> Any:
    rows = {"single": 1, "grouped": 2}.get(options.batching, options.batch_size)
    return trl.SFTConfig(
        output_dir=str(options.out),
        use_cpu=True,
        model_init_kwargs={"dtype": "bfloat16" if options.precision == "bf16" else "float32"},
        bf16=options.precision != "f32",
        gradient_checkpointing=False,
        padding_free=options.batching == "packed",
        train_sampling_strategy="group_by_length" if options.batching == "grouped" else "sequential",
        per_device_train_batch_size=rows,
        per_device_eval_batch_size=rows,
        gradient_accumulation_steps=options.batch_size // rows,
        max_length=None,
        max_steps=options.steps,
        learning_rate=options.lr,
        optim="adamw_torch_fused",
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        report_to="none",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "data", "out"):
        parser.add_argument(f"--{name}", type=Path, required=True)
    parser.add_argument("--eval-data", type=Path)
    for name in ("steps", "batch-size", "threads"):
        parser.add_argument(f"--{name}", type=int, required=True)
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--lora-rank", type=int)
    parser.add_argument("--precision", choices=["f32", "autocast", "bf16"], required=True)
    parser.add_argument("--batching", choices=["padded", "single", "grouped", "packed"], required=True)
    options = parser.parse_args()

    torch.set_num_threads(options.threads)
    torch.set_flush_denormal(True)
    transformers.set_seed(0)
    transformers.logging.disable_progress_bar()
    datasets.disable_progress_bars()
    train, held_out = (
        path and datasets.Dataset.from_list([json.loads(line) for line in path.read_text().splitlines()])
        for path in (options.data, options.eval_data)
    )
    rank = options.lora_rank
    adapter = rank and peft.LoraConfig(
        r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM"
    )
    trainer = trl.SFTTrainer(
        str(options.model),
        args=make_config(options),
        train_dataset=train,
        eval_dataset=held_out,
        peft_config=adapter,
        callbacks=[Stopwatch()],
    )
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
    if held_out:
        trainer.evaluate()
        trainer.save_model()


if __name__ == "__main__":
    main()
