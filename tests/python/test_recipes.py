"""The ways to give settings: flags, TRL's names for them, and recipe files."""

import json
import re

import pytest
from runs import outcome, read_log, read_record
from small_models import CHAT_TEMPLATE, write_jsonl

SETTINGS = {"lr": 3e-3, "batch_size": 4, "seq_len": 40, "epochs": 2, "schedule": "cosine", "warmup_steps": 2}


def test_trl_names_give_the_same_run(isobit, train):
    words = """--learning_rate 3e-3 --per_device_train_batch_size 2 --gradient_accumulation_steps 2
        --max-length 40 --num-train-epochs 2 --max_steps -1 --lr-scheduler-type cosine --warmup-ratio 0.3
        --gradient-checkpointing --save-steps 2 --save-total-limit 1"""
    theirs = train.root / "theirs"
    inputs = ["--model_name_or_path", train.model, "--dataset_name", train.data, "--output-dir", theirs]
    isobit("train", *inputs, *words.split())
    ours = train("ours", **SETTINGS)
    assert outcome(theirs) == outcome(ours)
    assert read_record(theirs)["recipe"] == read_record(ours)["recipe"]


def test_a_recipe_file_gives_the_same_run_and_flags_win(isobit, train, tmp_path):
    recipe = tmp_path / "recipe.json"
    members = {**SETTINGS, "model": str(train.model), "data": str(train.data), "eval_data": None}
    text = json.dumps(members, indent=2).replace("batch_size", "Batch-Size")
    recipe.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    isobit("train", "--recipe", recipe, "--out", tmp_path / "file")
    assert outcome(tmp_path / "file") == outcome(train("flags", **SETTINGS))
    isobit("train", "--steps", 3, "--lr", 1e-3, "--recipe", recipe, "--out", tmp_path / "both")
    assert [line["learning_rate"] for line in read_log(tmp_path / "both")] == [0, 5e-4, 1e-3]


def test_a_record_serves_as_a_recipe(isobit, train, tmp_path):
    run = train(**SETTINGS, seed=2**63 + 1, eval_split=0.2, moments="bf16")
    isobit("train", "--recipe", run / "run.json", "--out", tmp_path / "again")
    assert outcome(tmp_path / "again") == outcome(run)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('{"learnig_rate": 1}', 'no setting "learnig_rate"'),
        ('{"packing": null}', 'no setting "packing"'),
        ('{"lr": 1, "learning_rate": 2}', "gives lr a second time"),
        ('{"steps": 1, "steps": 2}', "duplicate"),
        ('{"seed": 1.5}', "seed takes a whole number"),
        ('{"weight_decay": "0,1"}', 'weight-decay takes a number from 0 to 3.402823466e+38, not "0,1"'),
        ('{"weight_decay": NaN}', "NaN"),
        ('{"recompute": 1}', "recompute takes true or false"),
        ('{"text_column": ["a"]}', "text-column takes a string"),
        ('{"schedule": "polynomial"}', "linear|cosine|constant"),
        ('{\n"lr": 1,\n}', "recipe.json:3"),
        ("[]", "must hold a JSON object"),
    ],
)
def test_a_bad_recipe_file_is_refused(train, tmp_path, text, expected):
    (tmp_path / "recipe.json").write_text(text)
    message = train.fails(recipe=tmp_path / "recipe.json")
    assert expected in message and "recipe.json" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"lr": -1}, "--lr takes a number"),
        ({"lr": "nan"}, "--lr takes a number"),
        ({"batch_size": 0}, "--batch-size takes a whole number from 1"),
        ({"seed": -1}, "--seed takes a whole number"),
        ({"steps": 2, "epochs": 1}, "give --steps or --epochs, not both"),
        ({"resume": True, "overwrite": True}, "not both"),
        ({"warmup_steps": 1.5}, "warmup-steps takes a whole number"),
        ({"chat_template_kwargs": "[1]"}, "takes a JSON object"),
        ({"batch_size": 1 << 20, "gradient_accumulation_steps": 1 << 20}, "too many"),
        ({"data": None}, "needs --model, --data and --out"),
    ],
)
def test_a_bad_flag_is_refused(train, settings, expected):
    assert expected in train.fails(**settings)
    assert not (train.root / "run").exists()


def test_train_takes_every_option_that_reads_data(isobit):
    def names(text):
        return set(re.findall(r"^ +--([a-z-]+)", text, re.MULTILINE))

    reading = names(isobit("data", "--help").stdout.split("How to read the data:")[1].split("\n\n")[0])
    assert "loss-on" in reading and reading <= names(isobit("train", "--help").stdout)


def test_the_template_and_its_arguments_are_recorded_and_saved(isobit, train, tmp_path):
    template = tmp_path / "dated.jinja"
    template.write_text("{{ strftime_now('%Y') }}{{ mood }}" + CHAT_TEMPLATE)
    turns = [{"role": "user", "content": "the river"}, {"role": "assistant", "content": "a bridge"}]
    data = write_jsonl(tmp_path / "chat.jsonl", [{"messages": turns}])
    chat = {"chat_template": template, "chat_template_kwargs": '{"mood": "quiet"}', "date": "2031-02-03"}
    run = train(data=data, seq_len=64, **chat)
    recipe = read_record(run)["recipe"]
    assert (recipe["date"], recipe["chat_template_kwargs"]) == ("2031-02-03", {"mood": "quiet"})
    saved = train("next", model=run, data=data, seq_len=64)
    inputs = read_record(saved)["inputs"]
    assert inputs["chat_template"] == {"date": "2031-02-03", "chat_template_kwargs": {"mood": "quiet"}}
    assert inputs["data"] == read_record(run)["inputs"]["data"]
    isobit("verify", run)
    template.write_text(CHAT_TEMPLATE)
    assert "chat-template: another template" in isobit.fails("verify", run)
