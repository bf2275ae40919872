"""Preference rows, and DPO against TRL's DPOTrainer."""

import math
import shutil

import pytest
from data_sets import Reader, exchange, turn
from runs import read_log, read_record, snapshot
from small_models import sample_text, write_jsonl

SHAPES = ["plain", "plain_implicit", "chat", "chat_implicit"]


def pair(shape, prompt, chosen, rejected):
    parts = [prompt, " " + chosen, " " + rejected]
    if "chat" in shape:
        parts = [[turn("user", prompt)], [turn("assistant", chosen)], [turn("assistant", rejected)]]
    if "implicit" in shape:
        return {"chosen": parts[0] + parts[1], "rejected": parts[0] + parts[2]}
    return dict(zip(["prompt", "chosen", "rejected"], parts, strict=True))


def pairs(shape, count, seed=0):
    lengths = [(4 + 7 * i % 23, 2 + 11 * i % 29, 3 + 5 * i % 31) for i in range(count)]
    return [
        pair(shape, *(sample_text(n, f"{seed} {i} {part}").strip() for part, n in enumerate(words)))
        for i, words in enumerate(lengths)
    ]


@pytest.fixture
def dpo(train, tmp_path):
    usual = {
        "data": write_jsonl(tmp_path / "pairs.jsonl", pairs("chat", 11)),
        "seq_len": 128,
        "batch_size": 3,
    }
    return lambda out="run", **settings: train(out, **{**usual, "lr": 1e-3, **settings})


def outcome(run):
    (weights,) = run.glob("*.safetensors")
    return weights.read_bytes(), (run / "log.jsonl").read_text()


def trl_log(model, rows, out, **settings):
    import datasets
    import trl

    config = trl.DPOConfig(
        output_dir=str(out),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        train_sampling_strategy="sequential",
        per_device_train_batch_size=3,
        per_device_eval_batch_size=3,
        max_length=64,
        num_train_epochs=2,
        learning_rate=1e-3,
        logging_steps=1,
        save_strategy="no",
        disable_tqdm=True,
        report_to="none",
        **settings,
    )
    data = datasets.Dataset.from_list(rows)
    trainer = trl.DPOTrainer(str(model), args=config, train_dataset=data, eval_dataset=data)
    trainer.train()
    return [row for row in trainer.state.log_history if "loss" in row], trainer.evaluate()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "loss_type"), list(zip(SHAPES, ["sigmoid", "hinge", "ipo", "sigmoid"], strict=True))
)
def test_a_run_follows_trl(dpo, train, tmp_path, shape, loss_type):
    rows = pairs(shape, 6)
    data, settings = write_jsonl(tmp_path / "a.jsonl", rows), {"beta": 0.3, "loss_type": loss_type}
    run = dpo(data=data, eval_data=data, seq_len=64, epochs=2, no_shuffle=True, math="f32", **settings)
    assert "truncated" in train.result.stderr
    theirs, evaluation = trl_log(train.model, rows, tmp_path / "trl", **settings)
    names = {
        "loss": "loss",
        "chosen_reward": "rewards/chosen",
        "rejected_reward": "rewards/rejected",
        "grad_norm": "grad_norm",
    }
    log = read_log(run)
    for ours, expected in zip(log, theirs, strict=True):
        for name, their_name in names.items():
            assert ours[name] == pytest.approx(expected[their_name], rel=2e-3, abs=2e-4), name
    for name, their_name in [*list(names.items())[:3], ("accuracy", "rewards/accuracies")]:
        assert log[-1]["eval_" + name] == pytest.approx(evaluation["eval_" + their_name], rel=2e-3, abs=2e-4)


ADAPTERS = [{}, {"lora_rank": 4}, {"lora_rank": 4, "modules_to_save": "embed_tokens"}]


@pytest.mark.parametrize("adapter", ADAPTERS, ids=["full", "lora", "modules_to_save"])
def test_one_result_however_it_is_run(isobit, dpo, tmp_path, adapter):
    recipe = {"steps": 5, "eval_split": 2, "eval_every": 2, **adapter}
    run = dpo(save_every=2, **recipe)
    first, *_, last = read_log(run)
    assert first["loss"] == pytest.approx(math.log(2), rel=1e-14)
    assert first["chosen_reward"] == first["rejected_reward"] == 0
    assert last["loss"] < first["loss"] and last["chosen_reward"] > last["rejected_reward"]
    assert outcome(dpo("cut", micro_batch=1, recompute=True, threads=1, **recipe)) == outcome(run)
    isobit("verify", run, "--from", 3, "--to", 4)
    isobit("verify", run)

    resumed = shutil.copytree(run, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/step-000004")
    next(resumed.glob("*.safetensors")).unlink()
    assert outcome(dpo("resumed", resume=True, **recipe)) == outcome(run)


def test_an_existing_adapter_is_part_of_the_reference(dpo, train):
    start = train("sft", lora_rank=2, steps=3)
    before = snapshot(start)
    first, second = read_log(dpo(adapter=start, steps=2))
    assert first["chosen_reward"] == 0 != second["chosen_reward"]
    assert snapshot(start) == before


def test_settings_are_recorded_or_refused(dpo, train, tmp_path):
    recipe = read_record(dpo(steps=1, lr=None))["recipe"]
    supervised = read_record(train("sft", steps=1, lr=None))["recipe"]
    assert (recipe["beta"], recipe["loss_type"], recipe["lr"]) == (0.1, "sigmoid", supervised["lr"] / 20)
    data = tmp_path / "pairs.jsonl"
    assert "--beta is for DPO" in train.fails("a", beta=0.1)
    assert '"chosen"' in train.fails("a", objective="dpo")
    assert "sigmoid, hinge and ipo" in train.fails("a", data=data, loss_type="nca_pair")
    assert "same kind" in train.fails("a", data=data, eval_data=train.data)
    assert "beta" in train.fails(
        data=data, steps=1, lr=None, seq_len=128, batch_size=3, beta=0.2, resume=True
    )


@pytest.fixture
def reader(isobit, tmp_path):
    return Reader(isobit, tmp_path, template="roles")


def test_every_layout_of_a_pair_gives_the_same_examples(reader):
    texts = "the river", "finds a café", "keeps winter"
    for kind in ("plain", "chat"):
        expected = reader.examples([pair(kind, *texts)])
        assert len(expected) == 2 and reader.examples([pair(kind + "_implicit", *texts)]) == expected
    whole = pair("chat_implicit", *texts)
    for prompt in (texts[0], whole["chosen"][:1]):
        assert reader.examples([whole | {"prompt": prompt, "messages": whole["chosen"]}]) == expected
    named = dict(zip(["question", "Chosen", "rejected "], texts, strict=True))
    assert reader.examples([named], "--prompt-column", "question", "--prompt-style", "chat") == expected
    assert reader.examples([whole | {"messages": whole["chosen"]}], "--objective", "sft") == expected[:1]

    plain = reader.examples([pair("plain", *texts)])
    table = reader.write("a.csv", "\ufeffprompt,chosen,rejected\r\nthe river, finds a café, keeps winter\r\n")
    assert [row["labels"] for row in reader.examples(table)] == [row["labels"] for row in plain]


def test_only_what_follows_the_common_start_carries_loss(reader):
    history = exchange("one", "two", "three")
    row = {"chosen": [*history, turn("assistant", "yes")], "rejected": [*history, turn("assistant", "no")]}
    for text, answer in zip(reader.marked([row]), ["yes", "no"], strict=True):
        assert text.count("«") == 1 and text.split("«")[1].startswith(answer)
    assert (
        len(reader.ids([{"chosen": "a café", "rejected": "a cafè"}, {"chosen": "a b", "rejected": "a b"}]))
        == 4
    )


def test_a_pair_is_kept_or_skipped_whole(reader):
    rows = [pair("plain", sample_text(40), "a", "b"), pair("plain", "the", "river", sample_text(40))]
    examples = reader.examples(rows, "--seq-len", 16)
    assert [example["line"] for example in examples] == [2, 2] and len(examples[1]["input_ids"]) == 16
    notes = reader.run(rows, "--seq-len", 16).stderr
    assert "1 of 2 rows truncated" in notes and "1 of 2 rows skipped" in notes


@pytest.mark.parametrize(
    ("row", "options", "words"),
    [
        ({"text": "a"}, [], "either pairs or other rows"),
        ({"question": "q", "chosen": "yes", "rejected": "no"}, [], "--prompt-column"),
        ({"Question": "q", "chosen": "It is so", "rejected": "It is not"}, [], 'but it has "question"'),
        ({"prompt": None, "chosen": "It is so", "rejected": "It is not"}, [], '"prompt" is null'),
        ({"chosen": " swam", "rejected": " slept"}, [], "do not start alike"),
        ({"prompt": "q", "chosen": "yes", "rejected": exchange("q", "no")}, [], "both text or both lists"),
        ({"prompt": "q", "chosen": {"a": 1}, "rejected": "no"}, [], '"chosen" must be a string'),
        ({"prompt": "q", "chosen": [], "rejected": []}, [], "no assistant turn"),
        ({"prompt": "q", "chosen": "yes"}, ["--objective", "dpo"], 'no "rejected"'),
    ],
)
def test_a_bad_row_is_named(reader, row, options, words):
    message = reader.fails([pair("plain", "a", "b", "c"), row], *options)
    assert "rows.jsonl:2" in message and words in message
