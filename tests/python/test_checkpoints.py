"""Stopping and resuming change nothing."""

import shutil
import signal
import subprocess

import pytest
from runs import checkpoint_steps, flip_last_bit, outcome, read_log, snapshot, write_ids
from small_models import load_model


def unfinish(run):
    """Without its weights, a run counts as one that was stopped."""
    (run / "model.safetensors").unlink()


@pytest.mark.parametrize("moments", ["f32", "bf16-m", "bf16"])
def test_resuming_after_update_7_of_15_ends_on_the_same_bytes(train, moments):
    run = train(epochs=3, save_every=7, moments=moments, threads=1)
    expected = outcome(run)
    unfinish(run)
    shutil.rmtree(run / "checkpoints/step-000014")
    train(epochs=3, moments=moments, resume=True, threads=3, isa="reference", micro_batch=1)
    assert "checkpoint of step 7" in train.result.stderr and "8 steps in" in train.result.stderr
    assert outcome(run) == expected


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_loses_no_bit(isobit, train, number):
    """The child cannot finish first: the pipe of its output fills up, since nobody reads it."""
    recipe = {"steps": 40, "batch_size": 1, "eval_split": 2, "eval_every": 7}
    arguments = train.arguments("run", **recipe, save_every=2 if number == signal.SIGKILL else None)
    command = [isobit.path, *arguments, "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, pipesize=4096) as process:
        for _ in range(5):
            process.stdout.readline()
        assert "another run is writing there" in train.fails(**recipe, resume=True)
        process.send_signal(number)
        process.stdout.close()
    run = train.root / "run"
    if number != signal.SIGKILL:
        assert process.returncode == 128 + number
        assert checkpoint_steps(run) == [len(read_log(run))]
    assert not (run / "model.safetensors").exists()
    assert "which the log does not reach" in isobit("verify", run).stdout

    moved = run.rename(train.root / "moved")
    assert "going on from" in isobit("train", "--out", moved, "--resume", "--threads", 1).stderr
    assert outcome(moved) == outcome(train("unbroken", **recipe))
    assert not list(moved.rglob(".*"))


def test_a_damaged_checkpoint_and_a_torn_log_line_are_passed_over(train):
    run = train(steps=7, save_every=2)
    expected = outcome(run)
    unfinish(run)
    flip_last_bit(run / "checkpoints/step-000006/moment2.safetensors")
    (run / "log.jsonl").write_text(expected[1][:-20])
    train(steps=7, save_every=2, resume=True)
    assert "moment2.safetensors has changed" in train.result.stderr
    assert "going on from the checkpoint of step 4" in train.result.stderr
    assert outcome(run) == expected
    assert "3 checkpoints" in train.isobit("verify", run).stdout


def test_what_a_kill_leaves_half_done_is_no_checkpoint_and_is_cleared_up(isobit, train):
    run = train(save_every=2)
    shutil.rmtree(run / "checkpoints/step-000002")
    expected = snapshot(run)
    unfinish(run)
    for stage in (".partial", "checkpoints/.partial", "checkpoints/step-000002"):
        shutil.copytree(run / "checkpoints/step-000004", run / stage)
    (run / stage / "checkpoint.json").rename(run / stage / ".removing")
    (run / stage / "model.safetensors").unlink()
    assert "Verified: 1 checkpoint\n" in isobit("verify", run).stdout
    assert snapshot(train(resume=True)) == expected


def test_a_log_may_be_damaged_after_the_checkpoint_but_not_before(train):
    run = train(save_every=3)
    expected = outcome(run)
    unfinish(run)
    lines = expected[1].splitlines(keepends=True)
    (run / "log.jsonl").write_text(lines[0] + "\0" * 50 + "".join(lines[1:]))
    before = snapshot(run)
    assert "only up to step 1" in train.fails(resume=True)
    assert snapshot(run) == before
    (run / "log.jsonl").write_text("".join(lines[:3]) + "\0" * 50 + lines[4])
    assert outcome(train(resume=True)) == expected


def test_resume_starts_a_new_run_and_leaves_a_finished_one(train):
    run = train(resume=True)
    before, printed = snapshot(run), train.result.stdout
    train(resume=True)
    assert "finished already" in train.result.stderr
    assert (snapshot(run), train.result.stdout) == (before, printed)


def test_resume_clears_up_after_a_kill_that_came_last(train):
    (train() / ".partial").mkdir()
    assert not (train(resume=True) / ".partial").exists()


def test_resume_refuses_a_change_by_name(train, tmp_path):
    model = shutil.copytree(train.model, tmp_path / "model")
    run = train(save_every=2)
    unfinish(run)
    before = snapshot(run)
    assert "lr: 0.01 against 0.02" in train.fails(resume=True, lr=0.02)
    assert "steps (or epochs): 5 against 10" in train.fails(resume=True, epochs=2)
    assert "math: x16 against f32" in train.fails(resume=True, math="f32")
    other = write_ids(tmp_path / "other.jsonl", 10, seed=1)
    assert "other.jsonl has other content" in train.fails(resume=True, data=other)
    flip_last_bit(model / "model.safetensors")
    assert "model: model.safetensors has other content" in train.fails(resume=True, model=model)
    assert snapshot(run) == before
    other.write_bytes(train.data.read_bytes().replace(b"\n", b"\r\n"))
    assert outcome(train(resume=True, data=other)) == outcome(train("unbroken"))


def test_the_last_few_and_the_best_are_kept_and_load_as_models(train, tmp_path):
    """Random rows can only be memorised, so the held-out loss soon rises."""
    held_out = write_ids(tmp_path / "held.jsonl", 4, seed=1)
    run = train(steps=21, eval_data=held_out, eval_every=1, save_every=5, keep_checkpoints=2)
    best = min(read_log(run), key=lambda line: line["eval_loss"])
    assert best["step"] < 15 and checkpoint_steps(run) == [best["step"], 15, 20]
    folder = run / f"checkpoints/step-{best['step']:06}"
    load_model(folder)
    (line,) = read_log(train("scored", model=folder, eval_data=held_out, steps=1, lr=0))
    assert line["eval_loss"] == best["eval_loss"]


def test_checkpoints_are_saved_by_the_clock_too(train):
    assert checkpoint_steps(train("often", save_minutes=1e-9)) == [2, 3, 4]
    assert checkpoint_steps(train("default")) == []


def test_a_loss_that_is_not_finite_stops_the_run_and_spares_the_checkpoint(isobit, train):
    message = train.fails(steps=9, lr=1e38, warmup_steps=1, save_every=1, weight_decay=1e30)
    run = train.root / "run"
    assert "not finite" in message and "is intact" in message
    assert not (run / "model.safetensors").exists()
    last = run / f"checkpoints/step-{checkpoint_steps(run)[-1]:06}"
    assert all(tensor.isfinite().all() for tensor in load_model(last).parameters())
    isobit("verify", run)
