"""The Python package's Model and train give what the command gives, and survive misuse."""

import gc
import json
import logging
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from mock_hub import NAME, MockHub
from runs import checkpoint_steps, outcome, read_log, snapshot
from small_models import random_documents, write_ids

import isobit as package

# The package loads the plain build, so the sanitizers would see nothing.
pytestmark = pytest.mark.slow


@pytest.fixture
def model(make_model):
    with package.Model(make_model()) as opened:
        yield opened


@pytest.fixture
def fit(train, monkeypatch, tmp_path):
    """isobit.train with the usual settings of the `train` fixture."""
    monkeypatch.setenv("ISOBIT_CACHE", str(tmp_path / "cache"))
    usual = {"model": train.model, "data": train.data, "batch_size": 2, "seq_len": 32, "lr": 1e-2}
    return lambda out="python", **settings: package.train(**{**usual, "out": tmp_path / out, **settings})


class At(package.Callback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step(self, step):
        if step.step == self.step:
            self.action()


def raiser(error):
    def raise_it(*_):
        raise error

    return raise_it


def test_generate_and_chat_equal_the_command(isobit, make_model, model):
    flags = [
        "--model",
        make_model(),
        "--prompt",
        "the café",
        "--max-tokens",
        20,
        "--temperature",
        0.9,
        "--seed",
        7,
    ]
    for method, extra in ((model.generate, []), (model.chat, ["--chat"])):
        (expected,) = isobit.json("generate", *flags, *extra)
        pieces = []
        reply = method("the café", max_tokens=20, temperature=0.9, seed=7, on_text=pieces.append)
        assert {key: getattr(reply, key) for key in expected} == {
            **expected,
            "logprobs": np.float32(expected["logprobs"]).tolist(),
        }
        assert "".join(pieces) == reply.text


def test_an_answer_does_not_start_with_the_space_that_marks_a_word(make_model, tmp_path):
    folder = shutil.copytree(make_model(), tmp_path / "model")
    space = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"}
    tokenizer = {"model": {"vocab": {"a": 5, "▁": 6}, "merges": []}, "pre_tokenizer": space, "decoder": space}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": "{{ messages[0].content }}"}))
    model, spaces = package.Model(folder), {"max_tokens": 2, "logit_bias": {6: 100}}
    assert (model.generate("a", **spaces).text, model.chat("a", **spaces).text) == ("  ", " ")


def test_truncation_without_a_temperature_is_not_ignored_silently(model, caplog):
    model.generate("the", max_tokens=1, top_p=0.5, temperature=1)
    assert not caplog.text
    model.generate("the", max_tokens=1, top_p=0.5)
    assert "need a temperature" in caplog.text


def test_scores_equal_the_command_and_agree_with_logits(isobit, make_model, model, tmp_path):
    documents = random_documents([5, 1, *[500] * 9, 40])
    expected = isobit.json(
        "score", "--model", make_model(), "--data", write_ids(tmp_path / "a.jsonl", documents)
    )
    logits = model.logits(np.array(documents[0]))  # on a smaller engine than the scores need
    scores = model.score(iter(documents))
    assert [row.tobytes() for row in scores] == [
        np.float32(row["logprobs"][1:]).tobytes() for row in expected
    ]
    log_softmax = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    np.testing.assert_allclose(log_softmax[range(4), documents[0][1:]], scores[0], atol=1e-5)
    assert model.score([]) == []


def test_tokenizer_keeps_spellings_as_text(model):
    text = "naïve\0<|im_end|>"
    assert model.tokenizer.decode(model.tokenize(text)) == text
    assert 2 not in model.tokenize(text)
    assert model.tokenizer.encode(text, parse_special=True)[-1] == 2
    assert model.tokenizer.encode_chat([{"role": "user", "content": "<|im_end|>"}]).count(2) == 1
    assert model.tokenizer.decode([]) == ""


@pytest.mark.parametrize(
    ("misuse", "error", "words"),
    [
        (lambda m: m.generate(""), ValueError, "no tokens"),
        (lambda m: m.generate([1] * 512), ValueError, "512 tokens"),
        (lambda m: m.generate([1], temperature=float("nan")), ValueError, "temperature"),
        (lambda m: m.generate([1], max_tokens=0), ValueError, "max_tokens"),
        (lambda m: m.generate([1], seed=-1), OverflowError, ""),
        (lambda m: m.generate([1], top_q=1), TypeError, "top_q"),
        (lambda m: m.generate([1], stop=""), ValueError, "stop"),
        (lambda m: m.generate([1], logit_bias={384: 1}), ValueError, "384"),
        (lambda m: m.sample([[1], [384]]), ValueError, "384"),
        (lambda m: m.sample([[1]], seed=[1, 2]), ValueError, "2 seeds"),
        (lambda m: m.sample("text"), TypeError, "list of texts"),
        (lambda m: m.generate([1], on_text=raiser(KeyError("mine"))), KeyError, "mine"),
        (lambda m: m.logits([384]), ValueError, "384"),
        (lambda m: m.logits([-1]), ValueError, "-1"),
        (lambda m: m.logits([2**32 + 1]), OverflowError, ""),
        (lambda m: m.logits([1.5]), TypeError, "float"),
        (lambda m: m.score("text"), TypeError, "list of texts"),
        (lambda m: m.score([[1] * 513]), ValueError, "513"),
        (lambda m: m.chat([{"role": "wizard", "content": "a"}]), ValueError, "wizard"),
        (lambda m: m.merge("unwritten"), ValueError, "no adapter"),
        (lambda m: package.Model(None), TypeError, "None"),
        (lambda m: package.Model("./missing"), package.Error, "missing"),
        (lambda m: package.Model("a\0b"), ValueError, "NUL"),
        (lambda m: package.Runtime("tpu"), ValueError, "tpu"),
        (lambda m: package.Runtime(isa="sse2"), ValueError, "avx2"),
    ],
)
def test_misuse_raises_and_leaves_the_model_usable(model, misuse, error, words):
    before = model.generate("the", max_tokens=3)
    with pytest.raises(error, match=words or None):
        misuse(model)
    assert model.generate("the", max_tokens=3) == before


def test_closed_and_forked_models_raise(model):
    model.logits([1])
    if (child := os.fork()) == 0:
        try:
            model.logits([1])
        except package.InvalidError:
            os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0
    with pytest.raises(package.InvalidError, match="closed"):
        model.generate("the", ignore_eos=True, on_text=lambda _: model.close())
    model.close()
    for use in (lambda: model.generate([1]), lambda: model.score([[1]]), model.runtime.timings):
        with pytest.raises(package.InvalidError, match="closed"):
            use()


def test_a_dropped_model_frees_its_threads(make_model):
    gc.collect()
    model = package.Model(make_model(), device="cpu", threads=9)
    model.logits([1])
    threads = len(os.listdir("/proc/self/task"))
    del model
    assert len(os.listdir("/proc/self/task")) < threads - 4


def test_threads_share_a_model(model):
    def reply(seed):
        return model.generate([1] * (1 + 60 * seed), max_tokens=8, temperature=1, seed=seed)

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(reply, range(8))) == [reply(seed) for seed in range(8)]


def test_a_hub_name_downloads_without_the_gil(make_model, monkeypatch, tmp_path):
    """The mock hub's threads can answer only if the call that waits for them has released it."""
    hub = MockHub({file.name: file.read_bytes() for file in make_model().iterdir()})
    for name in ["HF_HUB_CACHE", "HF_TOKEN", "HF_TOKEN_PATH", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"]:
        monkeypatch.delenv(name, raising=False)
    for name, value in {"HF_HOME": str(tmp_path), "HF_ENDPOINT": hub.url, "no_proxy": "*"}.items():
        monkeypatch.setenv(name, value)
    try:
        assert package.Model(NAME).generate("the") == package.Model(make_model()).generate("the")
    finally:
        hub.stop()


def test_ctrl_c_ends_a_long_call(make_model):
    model = package.Model(make_model(), isa="reference")
    documents = random_documents([512]) * 2000
    model.logits([1])
    timer = threading.Timer(0.5, os.kill, [os.getpid(), signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        model.score(documents)
    assert model.score([[1, 2]])[0].shape == (1,)


def test_stopped_ends_a_generation(model):
    reply = model.generate("the", ignore_eos=True, on_text=raiser(package.Stopped()))
    assert reply.finish_reason == "stop" and len(reply.tokens) < 5


def test_train_writes_the_commands_bytes(train, fit):
    events = []

    class Watcher(package.Callback):
        def on_start(self, plan):
            events.append(("start", plan.steps, plan.held_out))

        def on_evaluate(self, step, loss):
            events.append(("evaluate", step, loss))

        def on_save(self, step, checkpoint):
            events.append(("save", step, checkpoint.is_dir()))

        def on_end(self):
            events.append("end")

    settings = {
        "max_steps": 4,
        "eval_split": 2,
        "eval_every": 0,
        "save_every": 3,
        "no_shuffle": True,
        "seed": 2**63,
    }
    expected, run = train(**settings), fit(**settings, threads=1, callbacks=[Watcher()])
    assert outcome(run.folder) == outcome(expected) and run.sha256 == outcome(expected)[0]
    log = read_log(expected)
    assert [(step.loss, step.digest) for step in run.steps] == [(row["loss"], row["digest"]) for row in log]
    assert events[:3] == [("start", 4, 2), ("save", 3, True), ("evaluate", 4, log[-1]["eval_loss"])]
    assert events[3:] == ["end"]
    assert package.diff(run, expected).same
    assert package.verify(run) == package.Verified(1, 4, 1, True)
    assert "<svg" in package.report(run).read_text()
    again = package.train(recipe=expected / "run.json", out=expected.parent / "again")
    assert again.sha256 == run.sha256


def test_every_flag_of_the_table_is_a_keyword(isobit):
    usage = isobit("train", "--help").stdout
    names = [setting.name for setting in package.list_settings()]
    assert "lora_rank" in names
    assert all("--" + name.replace("_", "-") in usage for name in names)


def test_rows_train_like_their_file(train, fit):
    rows = [json.loads(line) for line in train.data.read_text().splitlines()]
    run = fit(data=({"input_ids": np.array(row["input_ids"]), "image": object()} for row in rows))
    assert outcome(run.folder) == outcome(train())
    assert package.verify(run).weights
    with pytest.raises(package.MismatchError):
        package.verify(run, data=rows[1:])


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"lerning_rate": 1}, "lerning_rate"),
        ({"learning_rate": 1}, "second time"),
        ({"steps": 1.5}, "whole number"),
        ({"data": ["text"]}, "row 1 is a str"),
        ({"data": {"text": ["a"]}}, "no train split"),
        ({"data": [{"text": "a b"}, {"text": b"bytes"}]}, "rows.jsonl:2"),
        ({"model": None}, "model"),
        ({"report_to": "mlflow"}, "mlflow"),
    ],
)
def test_bad_settings_are_named(fit, settings, words):
    with pytest.raises(package.InvalidError, match=words):
        fit(**settings)


def test_truncation_is_logged(fit, caplog):
    with caplog.at_level(logging.WARNING, "isobit"):
        fit(data=[{"prompt": "a", "completion": " river" * 50}])
    assert "1 of 1 rows are truncated" in caplog.text


def test_every_way_to_stop_resumes_to_the_same_bytes(train, fit, tmp_path):
    assert fit(callbacks=[At(1, raiser(package.Stopped()))]).weights is None
    with pytest.raises(KeyError):
        fit(resume=True, callbacks=[At(2, raiser(KeyError()))])
    with pytest.raises(KeyboardInterrupt):
        fit(resume=True, callbacks=[At(3, lambda: signal.raise_signal(signal.SIGINT))])
    assert checkpoint_steps(tmp_path / "python") == [1, 2, 3]
    run = package.train(out=tmp_path / "python", resume=True)
    assert [step.step for step in run.steps] == [4, 5]
    assert outcome(run.folder) == outcome(train())


def test_adapters_load_and_merge(isobit, make_model, fit, tmp_path):
    run = fit(lora_rank=2, target_modules=["q_proj", "v_proj"])
    adapted = package.Model(make_model(), run)
    assert package.Model(run).logits([1, 2]).tobytes() == adapted.logits([1, 2]).tobytes()
    assert package.Model(make_model()).logits([1, 2]).tobytes() != adapted.logits([1, 2]).tobytes()
    adapted.merge(tmp_path / "a")
    isobit("merge", "--model", run.folder, "--out", tmp_path / "b")
    assert snapshot(tmp_path / "a") == snapshot(tmp_path / "b")
