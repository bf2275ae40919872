"""Batches, streams and the settings of sampling, from Python."""

import json
import os
import shutil
import signal
import threading

import numpy as np
import pytest
from small_models import random_documents

import isobit as package

# The package loads the plain build, so the sanitizers would see nothing.
pytestmark = pytest.mark.slow

PROMPTS = [*random_documents([3, 200, 64, 300, 1]), "the river " * 20]
EVERYTHING = {
    "max_tokens": 24,
    "temperature": 0.8,
    "top_k": 50,
    "top_p": 0.95,
    "min_p": 0.01,
    "repetition_penalty": 1.2,
    "presence_penalty": 0.3,
    "frequency_penalty": 0.2,
    "logit_bias": {7: 2.0},
    "entropy": True,
    "top_logprobs": 3,
}


@pytest.fixture
def model(make_model):
    with package.Model(make_model()) as opened:
        yield opened


def test_a_reply_depends_on_its_request_alone(make_model, model):
    expected = [model.generate(prompt, seed=seed, **EVERYTHING) for seed, prompt in enumerate(PROMPTS)]
    engines = [
        {},
        {"max_batch": 2, "prefix_reuse": False, "draft_tokens": 0},
        {"cache_tokens": 384, "draft_tokens": 3},
    ]
    for options in [*engines, {"draft": make_model(seed=1)}, {"draft": make_model()}]:
        with package.Model(make_model(), **options) as other:
            replies = other.sample(PROMPTS, n=2, seed=range(len(PROMPTS)), **EVERYTHING)
        assert replies[::2] == expected
        assert all(
            second.tokens != first.tokens for first, second in zip(expected, replies[1::2], strict=True)
        )
    assert model.sample([]) == []


@pytest.mark.parametrize("name", list(EVERYTHING))
def test_every_setting_has_an_effect(model, name):
    plain = {"temperature": 1.0, "max_tokens": 200, "ignore_eos": True}
    value = 0.3 if name == "min_p" else EVERYTHING[name]
    assert model.generate("the", **plain | {name: value}) != model.generate("the", **plain)


def test_top_logprobs_are_the_models_own(model):
    reply = model.generate(PROMPTS[0], **EVERYTHING)
    logits = model.logits(PROMPTS[0] + reply.tokens)[2:-1]
    for row, top in zip(logits, reply.top_logprobs, strict=True):
        assert list(top) == np.argsort(-row)[:3].tolist()
        np.testing.assert_allclose(list(top.values()), row[list(top)] - np.log(np.exp(row).sum()), atol=1e-5)


def test_generation_config_gives_the_defaults(make_model, model, tmp_path):
    folder = shutil.copytree(make_model(), tmp_path / "model")
    settings = {"temperature": 0.6, "top_k": 5, "repetition_penalty": 1.3}
    (folder / "generation_config.json").write_text(
        json.dumps({"do_sample": True, "max_new_tokens": 9, **settings})
    )
    configured = package.Model(folder)
    assert configured.generate("the") == model.generate("the", max_tokens=9, **settings)
    assert configured.generate("the", top_k=0) == model.generate(
        "the", max_tokens=9, **settings | {"top_k": 0}
    )
    (reply,) = package.Trainer(configured, lr=0, batch_size=1).sample(["the"], max_tokens=9)
    assert reply.shaped_logprobs == reply.logprobs


@pytest.mark.parametrize("draft", [False, True])
def test_a_stop_string_ends_a_reply_streamed_or_not(make_model, draft):
    model = package.Model(make_model(), draft=make_model() if draft else None)
    settings = {"temperature": 1, "max_tokens": 40, "ignore_eos": True}
    pieces = list(model.stream("the", **settings))
    whole = model.generate("the", **settings)
    assert "".join(map(str, pieces)) == whole.text and [piece.token for piece in pieces] == whole.tokens
    assert [piece.finish_reason for piece in pieces] == [None] * 39 + ["length"]

    at = next(i for i in range(10, 39) if len(pieces[i].text) > 1 and pieces[i + 1].text.isascii())
    stop = pieces[at].text[1:] + pieces[at + 1].text
    reply = model.generate("the", stop=["never said", stop], **settings)
    assert (reply.text, reply.finish_reason) == (whole.text[: whole.text.index(stop)], "stop")
    assert reply.tokens == whole.tokens[: at + 2]
    assert model.generate("the", stop=stop, on_text=lambda _: None, **settings) == reply
    cut = model.generate("the", stop=stop, **settings | {"max_tokens": at + 1})
    assert (cut.text, cut.finish_reason) == ("".join(map(str, pieces[: at + 1])), "length")


def test_an_end_token_ends_a_stream_without_text(model):
    (piece,) = model.stream("the", logit_bias={model.end_tokens[0]: 100})
    assert (piece.text, piece.token, piece.finish_reason) == ("", model.end_tokens[0], "stop")


def test_streams_interleave_with_each_other_and_with_other_calls(model):
    settings = {"temperature": 1, "max_tokens": 12, "ignore_eos": True}
    streams = [model.stream(prompt, **settings) for prompt in PROMPTS[:3]]
    dropped = model.stream("the", ignore_eos=True)
    next(dropped)
    dropped.close()
    rows = []
    for pieces in zip(*streams, strict=True):
        rows.append([piece.token for piece in pieces])
        model.generate(PROMPTS[len(rows) % 4], max_tokens=1)
    assert np.transpose(rows).tolist() == [reply.tokens for reply in model.sample(PROMPTS[:3], **settings)]


def test_ctrl_c_ends_a_batch_and_drops_its_work(model):
    expected = model.generate("the")
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
        model.sample([[1]], n=5000, max_tokens=500, ignore_eos=True, temperature=1)
    assert model.generate("the") == expected
    assert not model._engine._submitted and not model._engine._waiting
