"""Training under mpirun gives the folder of one process, and fails as one job."""

import os
import re
import shutil
import signal
import subprocess
import time
from pathlib import Path

import pytest
from runs import checkpoint_steps, flip_last_bit, read_log, snapshot, write_ids
from small_models import write_jsonl
from test_dpo import pairs

# Open MPI does not free all that it takes. tests/c/test_ranks.c looks for isobit's own leaks.
ENVIRONMENT = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}
MPIRUN = [
    "mpirun",
    "--allow-run-as-root",
    "--oversubscribe",
    "--bind-to",
    "none",
    "--mca",
    "btl",
    "self,vader",
]
# Otherwise mpirun waits a second between the signals with which it ends a job.
MPIRUN += ["--mca", "odls_base_sigkill_timeout", "0"]
UNSHARE = ["unshare", "--user", "--map-root-user", "--net", "--mount", "--uts"]
# Steps have about ten bins, so some of the 8 groups have two.
RECIPE = {"batch_size": 16, "seq_len": 128, "steps": 5, "eval_split": 0.1, "save_every": 2, "moments": "bf16"}


class Job:
    """Like the `train` fixture, but each positional dict is a rank, with flags of its own."""

    def __init__(self, train):
        self.train, self.started = train, None
        self.recipe = RECIPE | {
            "data": write_ids(train.root / "long.jsonl", 128, longest=128),
            "device": "cpu",
        }

    def command(self, *ranks, out="shared", **settings):
        words = [*MPIRUN]
        for own in ranks:
            arguments = self.train.arguments(**{"out": out} | self.recipe | settings | own)
            words += ["-n", "1", str(self.train.isobit.path), *arguments, ":"]
        return words[:-1]

    def run(self, command, **environment):
        self.result = subprocess.run(
            command, env=ENVIRONMENT | environment, capture_output=True, text=True, timeout=120
        )
        return self.result.returncode

    def __call__(self, *ranks, out="shared", **settings):
        assert self.run(self.command(*ranks, out=out, **settings)) == 0, self.result.stderr
        return self.train.root / out

    def fails(self, *ranks, **settings):
        assert self.run(self.command(*ranks, **settings)) in (1, 2, 3), self.result.stderr
        return self.result.stderr

    def alone(self, **settings):
        return self.train("alone", **self.recipe | settings)

    def start(self, ranks, **settings):
        """Returns mpirun, once the checkpoint of step 4 is whole, and the ids of the ranks' processes."""
        job = self.started = subprocess.Popen(
            self.command(*[{}] * ranks, **settings), env=ENVIRONMENT, stderr=subprocess.PIPE, text=True
        )
        assert any("step 4: saved" in line for line in job.stderr)
        found = {}
        for task in Path(f"/proc/{job.pid}/task").iterdir():
            for child in (task / "children").read_text().split():
                rank = re.search(rb"OMPI_COMM_WORLD_RANK=(\d+)", Path(f"/proc/{child}/environ").read_bytes())
                found[int(rank[1])] = int(child)
        return job, found


@pytest.fixture
def job(isobit, train):
    if not shutil.which("mpirun") or not isobit.path.with_name("libisobit-mpi.so").exists():
        pytest.skip("this needs Open MPI, and a build with the MPI module")
    job = Job(train)
    yield job
    if job.started:
        job.started.terminate()


@pytest.mark.parametrize("ranks", [pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 4)] + [3])
def test_any_number_of_ranks_leaves_the_same_folder(job, ranks):
    assert snapshot(job(*[{}] * ranks)) == snapshot(job.alone())
    assert job.result.stdout.count("SHA-256") == job.result.stderr.count("parameters, on") == 1
    assert (f"rank 0 of {ranks}, over MPI" in job.result.stderr) == (ranks > 1)
    assert ("idle" in job.result.stderr) == (ranks == 3)


@pytest.mark.slow
def test_ranks_may_differ_in_all_that_changes_no_bit(job, tmp_path):
    moved = shutil.copy(job.recipe["data"], tmp_path / "moved.jsonl")
    ranks = {"threads": 2}, {"micro_batch": 1, "recompute": True, "data": moved}, {"dispatch": "compare"}
    small = {"lora_rank": 4, "steps": 2}
    assert snapshot(job(*ranks, **small)) == snapshot(job.alone(**small))


@pytest.mark.slow
@pytest.mark.parametrize("devices", [("cuda", "cpu", "cuda"), ("cuda", "cuda")], ids="-".join)
def test_gpu_and_cpu_ranks_mix(job, devices):
    if job.train.isobit(*job.train.arguments("probe", device="cuda", steps=1), check=False).returncode:
        pytest.skip("there is no GPU")
    assert snapshot(job(*[{"device": device} for device in devices])) == snapshot(job.alone())


@pytest.mark.slow
def test_ranks_in_separate_network_namespaces(job):
    links = (
        "PATH=$PATH:/usr/sbin; ip link add type bridge && ip link add type veth && mount -t tmpfs none /run"
    )
    if job.run([*UNSHARE, "sh", "-c", links]):
        pytest.skip(f"network namespaces cannot be made here: {job.result.stderr.strip()}")
    command = [job.train.isobit.path, *job.train.arguments("shared", **job.recipe, threads=1)]
    assert job.run([*UNSHARE, Path(__file__).with_name("namespaces.sh"), "3", *command]) == 0, (
        job.result.stderr
    )
    run = job.train.root / "shared"
    assert snapshot(run) == snapshot(job.alone())
    received = [int(count) for count in re.findall(r"received (\d+) bytes", job.result.stdout)]
    assert len(received) == 3 and min(received) > (run / "model.safetensors").stat().st_size


@pytest.mark.parametrize("saving, resuming", [(3, 2), pytest.param(1, 4, marks=pytest.mark.slow)])
def test_a_run_resumes_at_another_number_of_ranks(job, saving, resuming):
    run = job(*[{}] * saving)
    expected = snapshot(run)
    (run / "model.safetensors").unlink()
    first, *later = checkpoint_steps(run)
    for step in later:
        shutil.rmtree(run / f"checkpoints/step-{step:06}")
    assert snapshot(job(*[{}] * resuming, resume=True)) == expected
    assert f"going on from the checkpoint of step {first}" in job.result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("adapter", [{}, {"lora_rank": 4}], ids=["whole", "adapter"])
def test_dpo_is_shared_and_resumed(job, tmp_path, adapter):
    job.recipe |= {
        "data": write_jsonl(tmp_path / "pairs.jsonl", pairs("chat", 20)),
        "batch_size": 5,
        **adapter,
    }
    expected = snapshot(job.alone())
    run = job({}, {}, {})
    assert snapshot(run) == expected
    next(run.glob("*.safetensors")).unlink()
    assert snapshot(job({}, {}, resume=True)) == expected
    assert "going on from the checkpoint of step 4" in job.result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_a_killed_rank_ends_the_job_and_leaves_whole_checkpoints(isobit, job, victim):
    mpirun, ranks = job.start(2, steps=100_000, eval_every=0)
    os.kill(ranks[victim], signal.SIGKILL)
    mpirun.communicate(timeout=30)
    assert mpirun.returncode == 128 + signal.SIGKILL
    deadline = time.monotonic() + 30
    while any(Path(f"/proc/{rank}/fd/0").exists() for rank in ranks.values()):
        assert time.monotonic() < deadline, "a rank has outlived mpirun"
        time.sleep(0.01)
    run = job.train.root / "shared"
    whole = list(run.glob("checkpoints/step-*/checkpoint.json"))
    assert whole and f"Verified: {len(whole)} checkpoint" in isobit("verify", run).stdout


@pytest.mark.slow
@pytest.mark.parametrize("target", [0, 1])
def test_a_signal_to_any_rank_stops_all_at_a_checkpoint(job, target):
    mpirun, ranks = job.start(2, steps=100_000, eval_every=1)
    os.kill(ranks[target], signal.SIGTERM)
    messages = mpirun.communicate(timeout=30)[1]
    run = job.train.root / "shared"
    assert mpirun.returncode and f"stopped after step {len(read_log(run))} of" in messages
    assert checkpoint_steps(run)[-1] == len(read_log(run))


@pytest.mark.parametrize(
    "fault", ["data", *(pytest.param(f, marks=pytest.mark.slow) for f in ("model", "lr", "missing", "out"))]
)
def test_ranks_whose_inputs_differ_are_refused_at_the_start(job, tmp_path, fault):
    model = shutil.copytree(job.train.model, tmp_path / "model")
    flip_last_bit(model / "model.safetensors")
    odd, words = {
        "data": ({"data": write_ids(tmp_path / "other.jsonl", 128, seed=1)}, "other.jsonl has other content"),
        "model": ({"model": model}, "model.safetensors has other content"),
        "lr": ({"lr": 0.02}, "lr: 0.01 against 0.02"),
        "missing": ({"data": tmp_path / "absent.jsonl"}, "absent.jsonl"),
        "out": ({"out": "other"}, "--alone"),
    }[fault]
    message = job.fails({}, {}, odd)
    assert message.count("rank 2: ") == 1 and words in message
    assert not (tmp_path / "shared").exists() and not (tmp_path / "other").exists()


@pytest.mark.slow
def test_a_failure_is_reported_once(job):
    message = job.fails({}, {}, lr=1e38, warmup_steps=1, weight_decay=1e30, eval_split=None)
    assert message.count("not finite") == 1 and "rank 1" not in message
    assert job.fails({}, {}).count("holds a run already") == 1


@pytest.mark.slow
def test_a_disk_that_fills_while_moments_are_gathered_ends_the_job(job, tmp_path):
    sizes = {path.name: path.stat().st_size for path in job.alone().glob("checkpoints/step-000004/*")}
    room = sum(sizes.values()) - sizes["moment2.safetensors"]
    (tmp_path / "disk").mkdir()
    small_disk = [*UNSHARE[:3], "--mount", "sh", "-c", f'mount -t tmpfs -o size={room} none "$0" && "$@"']
    if job.run([*small_disk, tmp_path / "disk", "true"]):
        pytest.skip(f"a file system cannot be mounted here: {job.result.stderr.strip()}")
    assert job.run([*small_disk, tmp_path / "disk", *job.command({}, {}, out="disk/run")]) in (1, 2, 3)
    assert re.search("moment..safetensors.*No space left", job.result.stderr)


@pytest.mark.parametrize("launcher", ["OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_a_launch_without_the_module_is_an_error_unless_alone(isobit, train, launcher):
    environment = {launcher: "2", "ISOBIT_MPI_MODULE": "/nonexistent/libisobit-mpi.so"}
    assert "one of 2 ranks, but this build has no MPI" in isobit.fails(
        *train.arguments("run"), env=environment
    )
    assert not (train.root / "run").exists()
    isobit(*train.arguments("run", alone=True), env=environment)


@pytest.mark.slow
def test_a_launcher_that_mpi_does_not_know_is_an_error(job):
    assert job.run([job.train.isobit.path, *job.train.arguments("run")], PMI_SIZE="2") in (1, 2, 3)
    assert "2 processes were started, but MPI finds 1" in job.result.stderr
