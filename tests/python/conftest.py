"""Fixtures: the command, and small random models that transformers writes."""

import collections
import functools
import json
import os
import signal
import subprocess
from pathlib import Path

import pytest
import runs
import small_models
from probe import ask
from scripted_model import write_scripted_model
from serving import run_server

ROOT = Path(__file__).resolve().parents[2]
# Root may write to any folder, unless it gives that right up.
OBEY_FILE_MODES = [] if os.geteuid() else ["setpriv", "--bounding-set=-dac_override", "--inh-caps=-all"]


class Command:
    """Runs a build of isobit. Arguments may be numbers or paths."""

    def __init__(self, path):
        self.path = Path(path).resolve()

    def __call__(
        self, *arguments, input=None, env=None, check=True, timeout=300, cwd=None, unprivileged=False
    ):
        """Returns the finished process. Its output is text, or bytes if `input` is."""
        binary = isinstance(input, bytes)
        result = subprocess.run(
            [*(OBEY_FILE_MODES if unprivileged else []), self.path, *map(str, arguments)],
            input=input if binary else (input or "").encode(),
            capture_output=True,
            env={**os.environ, **(env or {})},
            timeout=timeout,
            cwd=cwd,
        )
        if not binary:
            result.stdout, result.stderr = result.stdout.decode(), result.stderr.decode()
        assert result.returncode == 0 or not check, f"exit code {result.returncode}: {result.stderr}"
        return result

    def json(self, *arguments, **options):
        """Adds --json, and returns the value on each line of the output."""
        lines = self(*arguments, "--json", **options).stdout.split("\n")
        return [json.loads(line) for line in lines if line]

    def fails(self, *arguments, **options):
        """Expects an orderly failure, and returns its message."""
        result = self(*arguments, check=False, **options)
        assert result.returncode in (1, 2, 3), f"exit code {result.returncode}: {result.stderr}"
        assert "Sanitizer" not in str(result.stderr) and "runtime error" not in str(result.stderr)
        return result.stderr


@pytest.fixture(scope="session")
def isobit():
    """The command that $ISOBIT names, or else build/isobit."""
    return Command(os.environ.get("ISOBIT", ROOT / "build/isobit"))


@pytest.fixture(scope="session")
def make_model(tmp_path_factory):
    """make_model("qwen2", hidden_size=96) gives the folder of a model with a tokenizer.

    Families are llama, mistral, qwen2 and qwen3; keywords go to small_models.write_model. Equal arguments
    share a folder, so copy it before changing it.
    """
    folders = {}

    def make(family="llama", **settings):
        key = json.dumps([family, settings], sort_keys=True)
        if key not in folders:
            folder = tmp_path_factory.mktemp(family)
            small_models.write_model(folder, family, **settings)
            folders[key] = folder
        return folders[key]

    return make


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted"))


@pytest.fixture(scope="session")
def serve(isobit):
    """`with serve(folder, flag, ...) as server` serves that model under the name "m"."""

    def start(model, *flags, env=None):
        command = [isobit.path, "serve", "--model", model, "--served-model-name", "m", "--threads", 1, *flags]
        inherited = {name: value for name, value in os.environ.items() if name != "ISOBIT_API_KEY"}
        return run_server(command, inherited | (env or {}))

    return start


@pytest.fixture
def train(isobit, make_model, tmp_path):
    """train("a", steps=3) trains a small Llama on ten rows, and gives the run's folder."""
    return runs.Trainer(isobit, make_model(), tmp_path)


@pytest.fixture(scope="session")
def probe(isobit):
    """probe(requests, model=folder, ...) gives the answers of the isobit-probe beside the command."""
    return functools.partial(ask, isobit.path.parent)


@pytest.fixture(autouse=True, scope="session")
def hear_ctrl_c():
    """A shell starts background jobs with SIGINT ignored, which the tests and their children inherit."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_collection_modifyitems(config, items):
    """Under a sanitizer, each test runs with its first set of parameters and every third after it."""
    seen, kept, dropped = collections.Counter(), [], []
    for item in items if os.environ.get("ISOBIT_TEST_THIN") else ():
        (dropped if seen[item.path, item.originalname] % 3 else kept).append(item)
        seen[item.path, item.originalname] += 1
    if dropped:
        config.hook.pytest_deselected(items=dropped)
        items[:] = kept
