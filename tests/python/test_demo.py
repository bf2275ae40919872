"""The demo gives the digest that README.md promises."""

import re
import subprocess

import pytest
from conftest import ROOT


@pytest.mark.slow
def test_demo(isobit):
    (digest,) = re.findall(r"^demo digest: +([0-9a-f]{64})$", (ROOT / "README.md").read_text(), re.MULTILINE)
    result = subprocess.run([ROOT / "examples/demo/run.sh", isobit.path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert re.findall(r"^([0-9a-f]{64})  --", result.stdout, re.MULTILINE) == [digest] * 3
    # The model has learnt that a story is three sentences, and then stops.
    stories = re.findall(r"^(?:The otter|One cold day|It was a) .*", result.stdout, re.MULTILINE)
    assert [story.count(".") for story in stories] == [3, 3, 3]


def test_each_arithmetic_gives_its_golden_digests(isobit):
    printed = subprocess.check_output([ROOT / "tests/golden.sh", isobit.path], text=True)
    assert printed == (ROOT / "tests/fixtures/golden.txt").read_text()
