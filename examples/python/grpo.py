"""GRPO on a toy task: asked for digits, write digits, and asked for capitals, write capitals.

python examples/python/grpo.py examples/demo/model --init --lr 3e-3
python examples/python/grpo.py HuggingFaceTB/SmolLM2-135M --lr 3e-5
"""

import argparse

import numpy as np

import isobit

TASKS = {"Some digits:": str.isdigit, "Some capitals:": str.isupper}
GROUP = 16


def reward(reply: isobit.Generation, prompt: str) -> float:
    return sum(map(TASKS[prompt], reply.text)) / max(len(reply.text), 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", help="a folder or a hub name")
    parser.add_argument("--init", action="store_true", help="start from random weights")
    parser.add_argument("--lr", type=float, required=True)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--threads", type=int, default=0)
    options = parser.parse_args()

    model = isobit.Model(options.model, init=options.init, threads=options.threads)
    prompts = list(TASKS)
    trainer = isobit.Trainer(
        model, lr=options.lr, batch_size=len(prompts) * GROUP, temperature=0.7, top_p=0.9, entropy=True
    )
    for _ in range(options.steps):
        replies = trainer.sample(prompts, n=GROUP, max_tokens=8)
        rewards = np.reshape([reward(r, prompts[i // GROUP]) for i, r in enumerate(replies)], (-1, GROUP))
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (rewards.std(1, keepdims=True) + 1e-4)
        update = trainer.step(replies, advantages.ravel())

        # Every importance ratio is exactly 1, so the loss needs neither a ratio nor a clip.
        for reply, logprobs in zip(replies, update.shaped_logprobs, strict=True):
            assert logprobs.tolist() == reply.shaped_logprobs
        entropy = np.concatenate(update.entropies or []).mean()
        print(f"step {update.step}: reward {rewards.mean():.3f}, entropy {entropy:.3f}")
    print("digest", update.digest)


if __name__ == "__main__":
    main()
