"""Input past a limit of docs/limits.md is refused by name, under a cap on memory."""

import json
import os
import shutil
import subprocess

import pytest

pytestmark = pytest.mark.slow  # a sanitizer cannot start under the cap
CAP_MIB = 192


@pytest.fixture
def model(make_model, tmp_path):
    return shutil.copytree(make_model(), tmp_path / "model")


@pytest.fixture
def refusal(isobit):
    def run(*arguments):
        limits = ["prlimit", f"--data={CAP_MIB << 20}", "--cpu=10"]
        command = [*limits, isobit.path, *map(str, arguments), "--threads", "1", "--device", "cpu"]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode in (1, 2), result.stderr
        return result.stderr

    return run


def write_huge(path, start):
    path.write_bytes(start)
    os.truncate(path, 4 << 30)
    return path


@pytest.mark.parametrize(
    ("name", "start", "named"),
    [
        ("config.json", b"{", "128 MiB"),
        ("generation_config.json", b"{", "128 MiB"),
        ("tokenizer.json", b"{", "128 MiB"),
        ("tokenizer_config.json", b"{", "128 MiB"),
        ("chat_template.jinja", b"{{ 1 }}", "1 MiB"),
        pytest.param("model.safetensors", (2 << 30).to_bytes(8, "little") + b"{", "100 MB", id="weights"),
    ],
)
def test_a_huge_file_of_a_model(refusal, model, name, start, named):
    write_huge(model / name, start)
    message = refusal("generate", "--model", model, "--chat", "--prompt", "the")
    assert name in message and named in message


@pytest.mark.parametrize(
    ("name", "start"), [("a.jsonl", b'{"text": "'), ("a.json", b'[{"text": "'), ("a.csv", b'text\n"')]
)
def test_an_endless_row(refusal, model, tmp_path, name, start):
    (tmp_path / name).write_bytes(start + b"a" * (65 << 20))
    assert "over 64 MiB" in refusal("data", "--model", model, "--data", tmp_path / name)


def test_a_huge_prompt_and_recipe(refusal, model, tmp_path):
    huge = write_huge(tmp_path / "huge", b"{")
    assert "16 MiB" in refusal("generate", "--model", model, "--prompt-file", huge)
    assert "128 MiB" in refusal("train", "--recipe", huge)


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "rows.jsonl"])
def test_deep_nesting(refusal, model, name):
    (model / "rows.jsonl").write_text('{"text": "the"}')
    (model / name).write_text('{"a": ' + "[" * 10**6 + "]" * 10**6 + "}")
    assert name in refusal("score", "--model", model, "--data", model / "rows.jsonl")


@pytest.mark.parametrize("key", ["vocab_size", "hidden_size", "num_hidden_layers", "head_dim"])
def test_a_size_past_its_limit(refusal, model, key):
    config = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(config | {key: 2**23}))
    assert key in refusal("generate", "--model", model, "--init", "--prompt-ids", "1")


def test_a_template_that_never_ends(refusal, model):
    loops = "{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}{{ messages }}"
    (model / "chat_template.jinja").write_text(loops)
    assert "steps" in refusal("generate", "--model", model, "--chat", "--prompt", "the")
