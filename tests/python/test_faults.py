"""Kills at random moments and a disk that fills. Neither loses anything."""

import random
import subprocess
import time

import pytest
from runs import outcome

pytestmark = pytest.mark.slow
KILLS = 200


def test_runs_killed_at_random_moments_end_on_the_same_bytes(isobit, train):
    """A checkpoint follows every step, so about half of the kills come while one is written."""
    recipe = {"steps": 12, "save_every": 1, "eval_split": 2, "eval_every": 5, "threads": 1, "resume": True}
    started = time.perf_counter()
    expected = outcome(train("unbroken", **recipe))
    whole, chance, kills, runs = time.perf_counter() - started, random.Random(0), 0, 0
    while kills < KILLS:
        runs += 1
        command = [isobit.path, *train.arguments(f"run{runs}", **recipe)]
        for attempt in range(1000):
            try:
                # Later attempts get longer, so that a run ends however slow the machine has become.
                limit = chance.uniform(0, whole * (0.4 + attempt / 20))
                subprocess.run(command, capture_output=True, check=True, timeout=limit)
                break
            except subprocess.TimeoutExpired:
                kills += 1
        assert outcome(train.root / f"run{runs}") == expected
        assert not list((train.root / f"run{runs}").rglob(".*"))
    assert "Verified: the final weights" in isobit("verify", train.root / f"run{runs}").stdout


@pytest.mark.parametrize("checkpoints", [0.5, 1.5, 2.2])
def test_a_disk_that_fills_says_so_and_the_run_goes_on_elsewhere(isobit, train, tmp_path, checkpoints):
    """Another program takes the room after the run has checked for it."""
    recipe = {"steps": 120, "save_every": 40, "keep_checkpoints": 9}
    unbroken = train("unbroken", **recipe)
    size = sum(path.stat().st_size for path in unbroken.glob("checkpoints/step-000040/*"))
    (tmp_path / "disk").mkdir()
    script = f"""
        mount -t tmpfs -o size={10 * size} none disk || exit 77
        mkfifo lines
        "$@" --json >lines 2>errors &
        exec <lines
        read -r first && kill -STOP $!
        head -c {int((10 - checkpoints) * size)} /dev/zero >disk/other
        kill -CONT $! && cat >/dev/null
        wait $!
        code=$? && cp -r disk/run moved && exit $code
    """
    namespace = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    if subprocess.run([*namespace, "true"]).returncode:
        pytest.skip("this user cannot make a mount namespace")
    command = [*namespace, script, "sh", isobit.path, *train.arguments("disk/run", **recipe)]
    code = subprocess.run(command, cwd=tmp_path).returncode
    if code == 77:
        pytest.skip("a file system cannot be mounted here")
    assert code == 1 and "No space left on device" in (tmp_path / "errors").read_text()
    assert outcome(train("moved", **recipe, resume=True)) == outcome(unbroken)
