"""The model and the optimizer compute what transformers and PyTorch compute."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from small_models import load_model, random_documents, sample_text, write_ids


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 5000.0, **settings}}


MODELS = {
    "tied": {},
    "untied": {"tie_word_embeddings": False},
    "biases": {"attention_bias": True, "mlp_bias": True},
    "one key head for each query head": {"num_key_value_heads": 4},
    "odd widths": {
        "hidden_size": 150,
        "intermediate_size": 131,
        "vocab_size": 389,
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
    },
    "large heads": {"head_dim": 128, "num_attention_heads": 2, "rms_norm_eps": 1e-2},
    "bf16 shards": {"dtype": "bfloat16", "max_shard_size": "60KB"},
    "f16": {"dtype": "float16"},
    "linear rope": rope("linear", factor=4.0),
    "llama3 rope": rope(
        "llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, original_max_position_embeddings=64
    ),
    "yarn rope": rope("yarn", factor=4.0, original_max_position_embeddings=128),
    "mistral window": {"family": "mistral", "sliding_window": 37},
    "qwen2": {"family": "qwen2"},
    "qwen2 window in one layer": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 70,
        "max_window_layers": 1,
    },
    "qwen3": {"family": "qwen3"},
}
LENGTHS = [150, 2, 65, 30]
# In x16 and x8 these catch a wrong formula; bench/quality.py measures the rounding, on real weights.
TOLERANCES = {"f32": 1e-4, "x16": 3e-2, "x8": 0.15}


def relative_error(actual, expected):
    assert actual.shape == expected.shape
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def target_logprobs(model, documents):
    rows = [torch.tensor(ids) for ids in documents]
    return torch.cat(
        [model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])[:, 0] for ids in rows]
    )


@pytest.mark.parametrize("name", MODELS)
def test_logits_and_every_gradient(probe, make_model, tmp_path, name):
    folder, documents = make_model(**MODELS[name]), random_documents(LENGTHS)
    model = load_model(folder)
    logits = model(torch.tensor(documents[:1])).logits.detach().flatten()
    logprobs = target_logprobs(model, documents)
    loss = -logprobs.mean()
    loss.backward()
    gradients = {name: weight.grad for name, weight in model.named_parameters()}
    norm = float(torch.cat([gradient.flatten() for gradient in gradients.values()]).norm())

    for math, tolerance in TOLERANCES.items():
        settings = {"model": folder, "math": math, "seq_len": 256, "batch_size": len(documents)}
        probe([{"logits": documents[0], "out": tmp_path / "logits"}], **settings)
        ours = torch.frombuffer(bytearray((tmp_path / "logits").read_bytes()), dtype=torch.float32)
        assert relative_error(ours, logits) < tolerance

        requests = [{"step": documents}, {"gradients": tmp_path / "gradients"}]
        step, _ = probe(requests, keep_gradients=True, **settings)
        assert relative_error(torch.tensor(step["logprobs"]), logprobs.detach()) < tolerance
        assert step["loss"] == pytest.approx(loss.item(), rel=tolerance)
        assert step["grad_norm"] == pytest.approx(norm, rel=tolerance)
        saved = safetensors.torch.load((tmp_path / "gradients").read_bytes())
        assert saved.keys() == gradients.keys()
        errors = {name: relative_error(saved[name], gradients[name]) for name in saved}
        assert {name: error for name, error in errors.items() if not error < tolerance} == {}, math


@pytest.mark.parametrize(("name", "max_grad_norm"), [("tied", 0), ("biases", 0.5), ("qwen3", 100)])
def test_adamw_steps(probe, make_model, tmp_path, name, max_grad_norm):
    folder, rate, decay = make_model(**MODELS[name]), 1e-3, 0.5
    batches = [random_documents(LENGTHS, seed) for seed in range(4)]
    requests = [*({"step": batch} for batch in batches), {"save": tmp_path}]
    recipe = {"lr": rate, "weight_decay": decay, "max_grad_norm": max_grad_norm}
    *steps, _ = probe(requests, model=folder, math="f32", seq_len=256, batch_size=len(LENGTHS), **recipe)

    model = load_model(folder)
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    # Only matrices decay.
    groups = [
        {"params": [weight], "weight_decay": decay * (weight.ndim == 2)} for weight in model.parameters()
    ]
    optimizer = torch.optim.AdamW(groups, lr=rate)
    for batch, step in zip(batches, steps, strict=True):
        loss = -target_logprobs(model, batch).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_grad_norm or float("inf"))
        optimizer.step()
        optimizer.zero_grad()
        assert (step["loss"], step["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)

    trained = dict(load_model(tmp_path).named_parameters())
    with torch.no_grad():
        for name, weight in model.named_parameters():
            # The change, not the weight, which would pass with no update at all.
            assert relative_error(trained[name] - before[name], weight - before[name]) < 2e-3, name


@pytest.mark.parametrize("name", ["tied", "untied", "bf16 shards", "qwen2"])
def test_transformers_loads_a_run_and_agrees_with_score(isobit, make_model, tmp_path, name):
    folder, run, text = make_model(**MODELS[name]), tmp_path / "run", tmp_path / "text.txt"
    text.write_text(sample_text(1500))
    settings = ["--steps", 12, "--batch-size", 2, "--seq-len", 64, "--lr", 1e-2]
    isobit("train", "--model", folder, "--data", text, "--out", run, *settings)
    log = [json.loads(line) for line in (run / "log.jsonl").read_text().splitlines()]
    assert [row["step"] for row in log] == list(range(1, 13))
    assert all(row["grad_norm"] > 0 and 0 <= row["learning_rate"] <= 1e-2 for row in log)
    assert log[-1]["loss"] < log[0]["loss"] - 1

    ids = transformers.AutoTokenizer.from_pretrained(run)(sample_text(40, seed=1))["input_ids"]
    data = write_ids(tmp_path / "rows.jsonl", [ids])
    (row,) = isobit.json("score", "--model", run, "--data", data, "--math", "f32")
    with torch.no_grad():
        trained, untrained = (target_logprobs(load_model(path), [ids]) for path in (run, folder))
    assert relative_error(torch.tensor(row["logprobs"][1:]), trained) < 1e-4
    assert trained.mean() > untrained.mean()


@pytest.mark.parametrize("name", ["untied", "mistral window"])
def test_greedy_generation(isobit, make_model, name):
    folder = make_model(**MODELS[name])
    flags = ["--prompt", sample_text(20), "--max-tokens", 60, "--ignore-eos", "--math", "f32"]
    (reply,) = isobit.json("generate", "--model", folder, *flags)
    ids = torch.tensor([reply["prompt_tokens"] + reply["tokens"]])
    with torch.no_grad():
        best = load_model(folder)(ids).logits[0, -61:-1].log_softmax(-1).max(-1)
    assert reply["tokens"] == best.indices.tolist()
    assert relative_error(torch.tensor(reply["logprobs"]), best.values) < 1e-4


def test_samples_follow_the_distribution_at_their_temperature(isobit, make_model):
    folder, temperature = make_model(**MODELS["untied"]), 0.5
    flags = ["--prompt-ids", 5, "--max-tokens", 500, "--ignore-eos", "--temperature", temperature]
    (reply,) = isobit.json("generate", "--model", folder, *flags)
    tokens = torch.tensor(reply["tokens"])[:, None]
    with torch.no_grad():
        logits = load_model(folder)(torch.tensor([[5, *reply["tokens"]]])).logits[0, :-1]
    # The draws' total log-probability is near its expectation. Drawing at temperature 0.4 or 0.6 instead
    # moves it by more than four standard deviations.
    logp = (logits / temperature).log_softmax(-1)
    mean = (logp.exp() * logp).sum(-1)
    variance = (logp.exp() * logp**2).sum(-1) - mean**2
    assert abs(logp.gather(1, tokens).sum() - mean.sum()) < 3.5 * variance.sum().sqrt()
    assert (
        relative_error(torch.tensor(reply["logprobs"]), logits.log_softmax(-1).gather(1, tokens)[:, 0]) < 1e-2
    )
