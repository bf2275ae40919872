"""A run never costs the user a file."""

import json
import os
import shutil
import subprocess

from runs import TOOL_TEMPLATE, checkpoint_steps, outcome, read_record, snapshot


def test_a_run_is_not_overwritten_unasked(train):
    run = train(save_every=2)
    before = snapshot(run)
    assert "--overwrite" in train.fails(seed=1)
    assert snapshot(run) == before


def test_overwrite_removes_only_what_the_run_wrote(train):
    run = train(save_every=2)
    mine = ["notes.txt", "checkpoints/notes.txt", "checkpoints/step-000002/scores.txt"]
    for name in mine:
        (run / name).write_text("mine")
    train.isobit("report", run)
    data = shutil.copy(train.data, run / "train.jsonl")
    train(overwrite=True, seed=1, data=data)
    assert outcome(run) == outcome(train("fresh", seed=1))
    assert set(snapshot(run)) == {*snapshot(train.root / "fresh"), *mine, "train.jsonl"}
    train(overwrite=True, save_every=2)
    assert checkpoint_steps(run) == [2, 4] and (run / mine[2]).read_text() == "mine"
    train.isobit("verify", run)


def test_overwrite_keeps_the_run_if_the_new_one_cannot_start(train, tmp_path):
    run = train()
    before = snapshot(run)
    (tmp_path / "bad.jsonl").write_text('{"input_ids": [1, 2]}\n{"input_ids": [1, 99999]}\n')
    assert "bad.jsonl:2" in train.fails(overwrite=True, data=tmp_path / "bad.jsonl")
    assert snapshot(run) == before


def test_overwrite_never_destroys_an_input(train, tmp_path):
    run = train(save_every=2)
    before = snapshot(run)
    (tmp_path / "link").symlink_to(run)
    (tmp_path / "links").mkdir()
    for name in ("config.json", "model.safetensors"):
        (tmp_path / "links" / name).symlink_to(run / name)
    for model in (run, tmp_path / "link", run / "checkpoints/step-000002", tmp_path / "links"):
        assert "input" in train.fails(overwrite=True, model=model)
    assert "input" in train.fails(overwrite=True, data=run / "log.jsonl", text_column="digest")
    assert snapshot(run) == before


def test_a_model_that_no_run_wrote_is_never_replaced(train, make_model, tmp_path):
    sharded = shutil.copytree(make_model(max_shard_size="100KB"), tmp_path / "run")
    before = snapshot(sharded)
    assert "no isobit run wrote" in train.fails(overwrite=True)
    assert snapshot(sharded) == before


def test_shards_train_as_one_file_does_and_a_missing_one_is_named(train, make_model, tmp_path):
    model = shutil.copytree(make_model(max_shard_size="100KB"), tmp_path / "model")
    assert outcome(train("shards", model=model)) == outcome(train("whole"))
    shard = sorted(model.glob("model-*"))[1]
    shard.unlink()
    assert shard.name in train.fails(model=model)


def test_a_folder_with_unrelated_files_is_fine(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/train.log").write_text("mine")
    assert (train() / "train.log").read_text() == "mine"


def test_of_two_runs_given_one_folder_the_second_is_refused_and_the_first_unharmed(isobit, train):
    command = [isobit.path, *train.arguments("run", steps=30, json=True)]
    # Its lines overfill a pipe this small, so it is still there when the second comes.
    with subprocess.Popen(command, stdout=subprocess.PIPE, pipesize=4096) as first:
        os.read(first.stdout.fileno(), 1)
        refusals = [train.fails(seed=1, overwrite=True), train.fails(steps=30, resume=True)]
        first.communicate()
    assert all("another run is writing there" in refusal for refusal in refusals)
    assert outcome(train.root / "run") == outcome(train("alone", steps=30))


def test_a_stale_lock_keeps_no_run_out(train, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/.lock").touch()
    assert not (train() / ".lock").exists()


def test_a_folder_that_cannot_be_made_is_found_before_the_inputs_are_read(train):
    assert "rows.jsonl: cannot make the folder" in train.fails("rows.jsonl/run", model=train.root / "absent")


def test_a_read_only_folder_is_found_before_the_inputs_are_read(isobit, train, tmp_path):
    (tmp_path / "run").mkdir(mode=0o555)
    arguments = train.arguments("run", model=tmp_path / "absent")
    assert "cannot write there" in isobit.fails(*arguments, unprivileged=True)


def test_a_read_only_run_can_be_verified_but_not_replaced(isobit, train):
    run = train(save_every=2)
    before = snapshot(run)
    for path in (run, *run.rglob("*")):
        path.chmod(0o555)
    isobit("verify", run, unprivileged=True)
    assert "cannot write there" in isobit.fails(*train.arguments("run", overwrite=True), unprivileged=True)
    assert snapshot(run) == before


def test_a_second_template_is_saved_merged_and_removed_with_its_run(train, tmp_path):
    model = shutil.copytree(train.model, tmp_path / "model")
    (model / TOOL_TEMPLATE).parent.mkdir()
    for name in ("chat_template.jinja", TOOL_TEMPLATE):
        (model / name).write_text("{{ messages }}")
    run = train(model=model, save_every=1, keep_checkpoints=1)
    assert (run / TOOL_TEMPLATE).exists() and checkpoint_steps(run) == [4]
    train.isobit("merge", "--model", train("lora", model=model, lora_rank=2), "--out", tmp_path / "merged")
    assert (tmp_path / "merged" / TOOL_TEMPLATE).read_text() == "{{ messages }}"
    replaced = train("replaced", model=model, chat_template=model / TOOL_TEMPLATE, save_every=1)
    assert not list(replaced.rglob("additional_chat_templates"))
    train(overwrite=True)
    assert not (run / TOOL_TEMPLATE).parent.exists() and not (run / "checkpoints").exists()


def test_a_record_cannot_make_overwrite_remove_a_file_elsewhere(train):
    run = train()
    record = read_record(run)
    record["outputs"]["../rows.jsonl"] = ""
    (run / "run.json").write_text(json.dumps(record))
    assert "which is not in it" in train.fails(overwrite=True)
    assert train.data.exists()
