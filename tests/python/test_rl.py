"""Sampling, scoring and training on one live model, from Python."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from runs import flip_last_bit
from small_models import load_model, random_documents

import isobit as package

# The package loads the plain build, so the sanitizers would see nothing.
pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
PROMPTS = random_documents([1, 70, 9, 130])
NUCLEUS = {"temperature": 0.7, "top_p": 0.9}
LORA = package.Lora(4, target_modules=["q_proj", "k_proj", "v_proj", "down_proj"])


def bits(rows):
    return [np.float32(row).tobytes() for row in rows]


def open_trainer(folder, adapter=None, math="x16", **settings):
    model = package.Model(folder, adapter, math=math)
    return package.Trainer(model, **{"lr": 1e-2, "batch_size": 8, "seq_len": 160, **settings})


def advantages(replies):
    return np.linspace(-1, 1, len(replies))


@pytest.mark.parametrize(
    ("adapter", "math", "distribution"),
    [
        (None, "x16", NUCLEUS),
        (LORA, "x16", NUCLEUS),
        (None, "x8", {}),
        (LORA, "f32", {"temperature": 1.3, "top_k": 20, "min_p": 0.05}),
        (None, "x16", {"temperature": 0.7}),
    ],
)
def test_sampler_scorer_and_trainer_agree_after_every_update(make_model, adapter, math, distribution):
    model = package.Model(make_model(), adapter, math=math, draft_tokens=2)
    model.generate(PROMPTS[1], max_tokens=2)  # an engine may come before the trainer
    trainer = package.Trainer(model, lr=1e-2, batch_size=8, seq_len=160, entropy=True, **distribution)
    for step in range(1, 4):
        replies = trainer.sample(PROMPTS, n=2, max_tokens=20)
        scores, update = trainer.score(replies), trainer.step(replies, advantages(replies))
        assert bits(r.shaped_logprobs for r in replies) == bits(update.shaped_logprobs)
        assert bits(r.entropies for r in replies) == bits(update.entropies)
        for name in ("logprobs", "shaped_logprobs", "entropies"):
            assert bits(getattr(s, name) for s in scores) == bits(getattr(r, name) for r in replies)
        assert update.step == step and update.grad_norm > 0
        # The prompts' pages were in the prefix cache, and hold the old weights' keys.
        assert not set(bits(s.logprobs for s in trainer.score(replies))) & set(
            bits(s.logprobs for s in scores)
        )


def test_the_adapter_switches_off_to_the_base_model(make_model):
    trainer, base = open_trainer(make_model(), LORA, **NUCLEUS), package.Model(make_model())
    replies = trainer.sample(PROMPTS, n=2, max_tokens=8)
    trainer.step(replies, advantages(replies))
    expected = bits(s.shaped_logprobs for s in base.score_replies(replies, **NUCLEUS))
    assert bits(s.shaped_logprobs for s in trainer.score(replies)) != expected
    assert bits(s.shaped_logprobs for s in trainer.score(replies, adapter=False)) == expected
    settings = {"max_tokens": 8, **NUCLEUS}
    assert trainer.model.sample(PROMPTS, adapter=False, **settings) == base.sample(PROMPTS, **settings)
    with pytest.raises(package.InvalidError, match="no adapter"):
        base.score_replies(replies, adapter=False)


def test_a_weighted_step_follows_pytorch(make_model, tmp_path):
    import torch
    import transformers

    # Without momentum, and with a large epsilon, an update is nearly the gradient.
    adam = {"lr": 1.0, "betas": (0.0, 0.0), "eps": 1.0}
    trainer = open_trainer(make_model(), math="f32", entropy=True, max_grad_norm=0, **adam, **NUCLEUS)
    replies = trainer.sample(PROMPTS, n=2, max_tokens=12)
    weights = [np.cos(np.arange(len(reply.tokens)) + i) for i, reply in enumerate(replies)]
    update = trainer.step(replies, weights, divisor=50)
    trainer.model.save(tmp_path / "after")

    model, loss = load_model(make_model()), 0
    for i, reply in enumerate(replies):
        ids = torch.tensor([reply.prompt_tokens + reply.tokens])
        logits = model(ids).logits[0, len(reply.prompt_tokens) - 1 : -1] / 0.7
        policy = torch.distributions.Categorical(logits=transformers.TopPLogitsWarper(0.9)(ids, logits))
        logprobs = policy.log_prob(torch.tensor(reply.tokens))
        np.testing.assert_allclose(update.shaped_logprobs[i], logprobs.detach(), atol=1e-4)
        np.testing.assert_allclose(update.entropies[i], policy.entropy().detach(), atol=1e-4)
        loss -= (torch.tensor(weights[i]) * logprobs).sum() / 50
    loss.backward()
    assert update.loss == pytest.approx(loss.item(), abs=1e-5)
    assert update.grad_norm == pytest.approx(
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1e9).item(), 1e-4
    )
    torch.optim.AdamW(model.parameters(), weight_decay=0, **adam).step()
    torch.testing.assert_close(
        load_model(tmp_path / "after").state_dict(), model.state_dict(), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_shared_prompts_change_no_log_probability(make_model, family):
    folder = make_model(family, **({"sliding_window": 20} if family == "mistral" else {}))
    start = PROMPTS[1]
    prompts = [start, start[:1], start[:65], start + PROMPTS[2], PROMPTS[2]]
    replies = [
        (p, [n] * (n % 3)) for p, count in zip(prompts, [35, 2, 3, 4, 2], strict=True) for n in range(count)
    ]
    plain, *others = (
        open_trainer(folder, math="f32", batch_size=64, overlap=overlap, seq_len=256).step(
            replies, advantages(replies)
        )
        for overlap in (0, 2, 16)
    )
    for update in others:
        assert bits(update.shaped_logprobs) == bits(plain.shaped_logprobs)
        assert update.grad_norm == pytest.approx(plain.grad_norm, rel=1e-4) and update.digest != plain.digest


def test_a_token_outside_the_nucleus_teaches_nothing(make_model):
    def step(weight):
        trainer = open_trainer(make_model(), top_k=1)
        (reply,) = trainer.sample(PROMPTS[:1], max_tokens=1)
        return trainer.step([(PROMPTS[0], [reply.tokens[0] ^ 1])], [weight])

    for update in step(0), step(1):
        assert update.shaped_logprobs[0].tolist() == [-np.inf] and update.loss == 0
        assert update.grad_norm < 1e-12  # a sum of squares starts just above 0


def test_weights_from_a_function_are_the_same_within_a_step(make_model):
    def run(**settings):
        trainer = open_trainer(make_model(), temperature=0.7, **settings)
        replies = trainer.sample(PROMPTS, n=2, max_tokens=9)
        gains = advantages(replies)

        def weigh(i, logprobs):
            return gains[i] * np.exp(logprobs - replies[i].shaped_logprobs)

        with pytest.raises(KeyError):
            trainer.step(replies, lambda i, logprobs: {}[i] if i == 7 else 1)
        updates = [trainer.step(replies, weights) for weights in (weigh, weigh, gains)]
        return [(update.step, update.loss, update.digest) for update in updates]

    assert run() == run(weighs_in_step=True) == run(weighs_in_step=True, micro_batch=1)


def test_a_step_without_weights_is_the_commands(train):
    documents = [row["input_ids"] for row in map(json.loads, train.data.read_text().splitlines())]
    run = train(steps=1, batch_size=10, no_shuffle=True)
    trainer = open_trainer(train.model, batch_size=10, seq_len=32, overlap=0)
    trainer.step([(ids[:1], ids[1:]) for ids in documents])
    trainer.model.save(run.parent / "ours")
    assert (run.parent / "ours/model.safetensors").read_bytes() == (run / "model.safetensors").read_bytes()


@pytest.mark.parametrize("adapter", [None, LORA])
def test_a_saved_state_goes_on_the_same_way(make_model, tmp_path, adapter):
    def advance(trainer):
        replies = trainer.sample(PROMPTS[:1] * 4, n=2, max_tokens=6, ignore_eos=True)
        assert len({tuple(reply.tokens) for reply in replies}) == 8
        return replies, trainer.step(replies, advantages(replies)).digest

    first, second = open_trainer(make_model(), adapter), open_trainer(make_model(), adapter)
    advance(first)
    first.save_state(tmp_path / "state")
    second.sample(PROMPTS, max_tokens=1)
    second.load_state(tmp_path / "state")
    assert [advance(first), advance(first)] == [advance(second), advance(second)]
    first.model.save(tmp_path / "model")
    assert package.Model(tmp_path / "model").generate("the") == second.model.generate("the")

    for save in first.save_state, first.model.save:
        with pytest.raises(package.InvalidError, match="not empty"):
            save(tmp_path / "state")
    flip_last_bit(tmp_path / "state/moment2.safetensors")
    with pytest.raises(package.MismatchError, match="moment2"):
        second.load_state(tmp_path / "state")


def test_an_open_stream_keeps_the_weights_that_it_began_with(make_model):
    trainer, settings = open_trainer(make_model()), {"max_tokens": 10, "ignore_eos": True}
    expected, stream = trainer.model.generate("the", **settings), trainer.model.stream("the", **settings)
    first = next(stream)
    trainer.step([("the", " river")])
    assert [piece.logprob for piece in (first, *stream)] == expected.logprobs


def test_ctrl_c_never_loses_count_of_an_update(make_model):
    replies = [(ids[:1], ids[1:]) for ids in random_documents([160] * 8)]
    trainer, twin = open_trainer(make_model()), open_trainer(make_model())
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        while True:
            trainer.step(replies)
    for _ in range(trainer.steps):
        twin.step(replies)
    assert trainer.step(replies).digest == twin.step(replies).digest


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda t: t.step([]), ValueError, "0 documents"),
        (lambda t: t.step([([1], [2])] * 9), ValueError, "1 to 8"),
        (lambda t: t.step([([1], [2] * 160)]), ValueError, "161 tokens"),
        (lambda t: t.step([([1], [])]), ValueError, "nothing to learn"),
        (lambda t: t.step([([], [2])]), ValueError, "no tokens"),
        (lambda t: t.step([([1], [999])]), ValueError, "999"),
        (lambda t: t.step([[1, 2, 3]]), TypeError, "pair"),
        (lambda t: t.step([([1], [2])], [1, 2]), ValueError, "weights for 2"),
        (lambda t: t.step([([1], [2, 3])], [[1]]), ValueError, "2 tokens"),
        (lambda t: t.step([([1], [2])], [np.nan]), ValueError, "not finite"),
        (lambda t: t.step([([1], [2])], [1e38]), ArithmeticError, "not finite"),
        (lambda t: t.step([([1], [2])], divisor=0), ValueError, "divisor"),
        (lambda t: t.sample([[1]], top_p=0.5), TypeError, "top_p"),
        (lambda t: package.Trainer(t.model, lr=1, batch_size=1, top_p=2), ValueError, "top.p"),
        (lambda t: package.Trainer(t.model, lr=1, batch_size=1, tempreture=1), TypeError, "tempreture"),
    ],
)
def test_misuse_raises_and_changes_nothing(make_model, misuse, error, words):
    trainer = open_trainer(make_model())
    before = trainer.model.generate("the", max_tokens=3)
    with pytest.raises(error, match=words):
        misuse(trainer)
    assert trainer.model.generate("the", max_tokens=3) == before and trainer.steps == 0


def test_grpo_raises_its_reward():
    command = [sys.executable, "examples/python/grpo.py", "examples/demo/model", "--init", "--lr", "3e-3"]
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
    output = subprocess.run(
        command, cwd=ROOT, env=environment, capture_output=True, text=True, check=True
    ).stdout
    rewards = [float(reward) for reward in re.findall(r"reward ([0-9.]+)", output)]
    # Ignoring the prompt earns at most a half.
    assert np.mean(rewards[:3]) < 0.1 and np.mean(rewards[-3:]) > 0.7
