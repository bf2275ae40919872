"""The distribution after the logits, against transformers' processors and OpenAI's penalties."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from transformers.generation import logits_process

import isobit as package

# The package loads the plain build, so the sanitizers would see nothing.
pytestmark = pytest.mark.slow

PROMPT = [5, 9, 200, 9, 31, 7, 5]
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.7},
    {"temperature": 0.01},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.0, "top_k": 5},
    {"temperature": 1.5, "min_p": 0.3},
    {"temperature": 0.8, "top_k": 40, "top_p": 0.6, "min_p": 0.2},
    {"temperature": 0.0, "repetition_penalty": 1.4},
    {"temperature": 0.3, "presence_penalty": -1.5, "frequency_penalty": 0.4},
    {"temperature": 1.0, "top_k": 3, "repetition_penalty": 0.6, "logit_bias": {9: 2.5, 5: -100, 77: 3}},
]


@pytest.fixture(scope="module")
def model(make_model):
    with package.Model(make_model()) as opened:
        yield opened


def shape(logits, ids, settings):
    """The log-probabilities of the token after `ids`."""
    ids, scores = torch.tensor([ids]), torch.tensor(logits, dtype=torch.float64)[None]
    if "logit_bias" in settings:
        biases = [[[token], float(value)] for token, value in settings["logit_bias"].items()]
        scores = logits_process.SequenceBiasLogitsProcessor(biases)(ids, scores)
    repetition = settings.get("repetition_penalty", 1.0)
    scores = logits_process.RepetitionPenaltyLogitsProcessor(repetition)(ids, scores)
    for token, count in Counter(ids[0, len(PROMPT) :].tolist()).items():
        scores[0, token] -= count * settings.get("frequency_penalty", 0) + settings.get("presence_penalty", 0)
    for name, warper in [
        ("temperature", logits_process.TemperatureLogitsWarper),
        ("top_k", logits_process.TopKLogitsWarper),
        ("top_p", logits_process.TopPLogitsWarper),
        ("min_p", logits_process.MinPLogitsWarper),
    ]:
        if settings.get(name):
            scores = warper(settings[name])(ids, scores)
    return scores[0].log_softmax(0)


@pytest.mark.parametrize("settings", SETTINGS, ids=str)
def test_reports_match_transformers(model, settings):
    reply = model.generate(PROMPT, max_tokens=40, ignore_eos=True, entropy=True, top_logprobs=7, **settings)
    ids = PROMPT + reply.tokens
    logits = model.logits(ids)[len(PROMPT) - 1 :]
    for i, token in enumerate(reply.tokens):
        expected = shape(logits[i], ids[: len(PROMPT) + i], settings)
        assert reply.shaped_logprobs[i] == pytest.approx(expected[token].item(), abs=1e-5)
        assert reply.entropies[i] == pytest.approx(torch.special.entr(expected.exp()).sum().item(), abs=1e-5)
        assert settings["temperature"] or token == expected.argmax()
        own = torch.tensor(logits[i]).log_softmax(0).topk(7)
        assert list(reply.top_logprobs[i]) == own.indices.tolist()
        assert list(reply.top_logprobs[i].values()) == pytest.approx(own.values.tolist(), abs=1e-5)
    bare = model.generate(PROMPT, max_tokens=40, ignore_eos=True, **settings)
    assert (bare.tokens, bare.shaped_logprobs) == (reply.tokens, reply.shaped_logprobs)


def test_draws_follow_the_distribution(model):
    settings, draws = {"temperature": 0.6, "top_k": 30, "top_p": 0.8}, 4000
    expected = shape(model.logits(PROMPT)[-1], PROMPT, settings).exp().numpy() * draws
    replies = model.sample([PROMPT], n=draws, max_tokens=1, **settings)
    counts = np.bincount([reply.tokens[0] for reply in replies], minlength=len(expected))
    assert np.array_equal(counts > 0, expected > 0)
    assert (abs(counts - expected) <= 4 * np.sqrt(expected)).all()


@pytest.mark.parametrize(
    ("name", "defaults"),
    [
        ("generation_config.json", {"repetition_penalty": 1.8, "max_new_tokens": 30, "temperature": 0.5}),
        ("generation_config.json", {"do_sample": True, "top_p": 0.0, "max_length": 25}),
        ("generation_config.json", {"do_sample": True, "temperature": 2.0, "max_new_tokens": 9}),
        ("config.json", {"do_sample": True, "top_k": 9, "min_p": 0.5, "max_length": 12}),
    ],
)
def test_defaults_are_those_of_transformers(make_model, tmp_path, name, defaults):
    folder = shutil.copytree(make_model(), tmp_path / "model")
    settings = json.loads((folder / name).read_text()) | defaults | {"eos_token_id": None}
    (folder / "generation_config.json").unlink()
    (folder / name).write_text(json.dumps(settings))
    with package.Model(folder, math="f32") as model:
        reply = model.generate(PROMPT, ignore_eos=True, entropy=True)
    peer = transformers.AutoModelForCausalLM.from_pretrained(folder)
    theirs = peer.generate(torch.tensor([PROMPT]), return_dict_in_generate=True, output_scores=True)
    assert len(reply.tokens) == len(theirs.scores)
    if defaults.get("do_sample"):
        entropy = torch.special.entr(theirs.scores[0].softmax(-1)).sum().item()
        assert reply.entropies[0] == pytest.approx(entropy, abs=1e-4)
    else:
        assert PROMPT + reply.tokens == theirs.sequences[0].tolist()
