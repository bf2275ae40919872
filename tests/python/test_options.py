"""The command's frame: help, option values, exit codes and progress."""

import os
import pty
import re
import subprocess

import pytest
from small_models import random_documents, write_ids


def test_every_command_has_help(isobit):
    commands = re.findall(r"^  (\w+) ", isobit("--help").stdout, re.MULTILINE)
    assert {"train", "generate", "score", "tokenize"} <= set(commands)
    for command in commands:
        text = isobit(command, "--help").stdout
        assert text.startswith(f"Usage: isobit {command} ")
        assert isobit("help", command).stdout == text


def test_version(isobit):
    assert re.fullmatch(r"isobit \d+\.\d+\.\d+, arithmetic version \d+\n", isobit("--version").stdout)


@pytest.mark.parametrize("words", [[], ["trian"], ["generate"], ["score", "--model", "m"]])
def test_usage_errors_exit_with_2(isobit, words):
    result = isobit(*words, check=False)
    assert (result.returncode, result.stdout) == (2, "")
    assert "--help" in result.stderr


@pytest.mark.parametrize(
    "words",
    [
        *(["--threads", value] for value in ["0", "-1", "", "2x", "1.5", "0x10", "1025", "4294967298"]),
        *(["--seed", value] for value in ["-1", "1e3", str(2**64)]),
        *(["--temperature", value] for value in ["nan", "inf", "-0.1", "0,7", "", "1e39"]),
        *(["--device", value] for value in ["gpu", "cuda:", "cuda:-1", "cuda:4294967296"]),
        ["--isa", "avx"],
        ["--math", "x16|f32|x8"],
        ["--dispatch", ""],
        ["--json=no"],
        ["--threads"],
        ["--top-hat"],
        ["stray"],
    ],
    ids=" ".join,
)
def test_bad_values_are_refused_by_name(isobit, words):
    result = isobit("generate", "--model", "unused", "--prompt", "a", *words, check=False)
    assert result.returncode == 2
    assert words[0] in result.stderr


def test_a_value_that_popt_would_rewrite_is_refused(isobit):
    assert "!#:+" in isobit.fails("generate", "--prompt", "a!#:+", "--model", "unused")


def test_a_leading_zero_is_not_octal(isobit, make_model):
    flags = ["--prompt", "a", "--max_tokens=010", "--ignore_eos"]
    (reply,) = isobit.json("generate", "--model", make_model(), *flags)
    assert len(reply["tokens"]) == 10


def test_separate_dispatch_prints_timings(isobit, make_model):
    flags = ["generate", "--model", make_model(), "--prompt", "a", "--max-tokens", 2]
    shares = re.findall(r"^ *([\d.]+)% ", isobit(*flags, "--dispatch", "separate").stderr, re.MULTILINE)
    assert sum(map(float, shares)) == pytest.approx(100, abs=2)
    assert "%" not in isobit(*flags).stderr


@pytest.fixture
def score(isobit, make_model, tmp_path):
    data = write_ids(tmp_path / "rows.jsonl", random_documents([100] * 100))
    return [isobit.path, "score", "--model", make_model(), "--data", data]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_lost_output_is_a_failure(score, flags):
    with open("/dev/full", "w") as full:
        result = subprocess.run([*score, *flags], stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode == 1
    assert result.stderr.count("cannot write") == 1


def test_progress_is_redrawn_only_on_a_terminal(score):
    log = subprocess.run(score, capture_output=True, check=True).stderr
    assert b"10000 of 10000" in log and b"\r" not in log and b"\033" not in log

    reader, terminal = pty.openpty()
    subprocess.run(score, stderr=terminal, env=os.environ | {"TERM": "xterm"}, check=True)
    screen = os.read(reader, 65536)
    os.close(terminal)
    os.close(reader)
    assert b"\rscored 10000 of 10000" in screen and screen.count(b"\n") == 1
