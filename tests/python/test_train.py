"""What a run computes, against transformers and against the faults that other trainers have had."""

import json
import math
import shutil

import pytest
from runs import outcome, read_log, read_record, sha256, write_ids
from small_models import END, load_model, sample_text, write_jsonl


def read_rows(path):
    return [json.loads(line)["input_ids"] for line in path.read_text().splitlines()]


def mean_loss(model, rows):
    """The mean over all the rows' targets, with each row on its own."""
    import torch

    losses = [model(ids, labels=ids).loss * (ids.numel() - 1) for ids in (torch.tensor([r]) for r in rows)]
    return sum(losses) / sum(len(row) - 1 for row in rows)


def test_a_run_follows_pytorch_and_transformers_loads_it(train, tmp_path):
    """Also covers tied embeddings, a short last batch and the held-out loss."""
    import torch
    import transformers

    held_out = write_ids(tmp_path / "held.jsonl", 5, seed=1)
    settings = {"batch_size": 4, "epochs": 2, "warmup_steps": 2, "schedule": "cosine", "weight_decay": 0.1}
    run = train(**settings, no_shuffle=True, math="f32", lr=1e-3, adam_epsilon=1e-5, eval_data=held_out)
    assert train.result.stdout.split()[-1] == sha256(run / "model.safetensors")

    model, rows = load_model(train.model), read_rows(train.data)
    groups = [{"params": [p], "weight_decay": 0.1 * (p.ndim == 2)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=1e-3, eps=1e-5)
    schedule = transformers.get_scheduler("cosine", optimizer, 2, 6)
    for line, first in zip(read_log(run), [0, 4, 8] * 2, strict=True):
        loss = mean_loss(model, rows[first : first + 4])
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        expected = [loss.item(), norm.item(), schedule.get_last_lr()[0]]
        assert [line["loss"], line["grad_norm"], line["learning_rate"]] == pytest.approx(expected, rel=1e-4)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert line["eval_loss"] == pytest.approx(mean_loss(model, read_rows(held_out)).item(), rel=1e-5)

    trained = load_model(run)
    assert trained.lm_head.weight is trained.model.embed_tokens.weight
    torch.testing.assert_close(trained.state_dict(), model.state_dict(), rtol=0, atol=2e-5)


@pytest.mark.parametrize("name", ["linear", "cosine", "constant_with_warmup"])
def test_schedules_equal_those_of_transformers(train, name):
    import torch
    import transformers

    optimizer = torch.optim.SGD([torch.zeros(1)], lr=3e-4)
    factor = transformers.get_scheduler(name, optimizer, math.ceil(0.2 * 11), 11).lr_lambdas[0]
    log = read_log(train(steps=11, lr=3e-4, lr_scheduler_type=name, warmup_ratio=0.2, batch_size=1))
    expected = [3e-4 * factor(step) for step in range(11)]
    assert [line["learning_rate"] for line in log] == pytest.approx(expected, rel=1e-13, abs=0)


def test_warm_up_advances_once_for_each_update(train):
    run = train(steps=6, lr=1, warmup_steps=4, schedule="constant", gradient_accumulation_steps=2)
    assert [line["learning_rate"] for line in read_log(run)] == [0, 0.25, 0.5, 0.75, 1, 1]


def test_accumulation_is_one_batch(train, tmp_path):
    rows = [[5, 6], [7, 8, 9, 10]]
    data = write_jsonl(tmp_path / "two.jsonl", [{"input_ids": row} for row in rows])
    run = train("a", data=data, batch_size=1, gradient_accumulation_steps=2, math="f32")
    assert outcome(run) == outcome(train("b", data=data, batch_size=2, math="f32"))
    assert read_log(run)[0]["loss"] == pytest.approx(
        mean_loss(load_model(train.model), rows).item(), rel=1e-5
    )


def test_the_short_last_batch_is_an_update(train, tmp_path):
    data = write_ids(tmp_path / "five.jsonl", 5)
    log = read_log(train(data=data, batch_size=1, gradient_accumulation_steps=4, no_shuffle=True))
    assert [(line["targets"], line["learning_rate"]) for line in log] == [(1 + 2 + 3 + 4, 1e-2), (5, 5e-3)]


def test_rows_that_truncation_leaves_empty_are_skipped_and_counted(train, tmp_path):
    long = {"input_ids": [5] * 22, "labels": [-100] * 20 + [5, 5]}
    short = {"input_ids": [5, 6, 7], "labels": [-100, -100, 7]}
    run = train(data=write_jsonl(tmp_path / "some.jsonl", [long, short]), seq_len=16)
    assert "1 of 2 rows skipped" in train.result.stderr
    assert [line["targets"] for line in read_log(run)] == [1]
    assert "none.jsonl" in train.fails("none", data=write_jsonl(tmp_path / "none.jsonl", [long]), seq_len=16)
    assert not (tmp_path / "none").exists()


def test_end_tokens_are_targets_though_they_are_the_padding(train, make_model, tmp_path):
    rows = [[5, 0], [5, 6, 7, 0]]
    data = write_jsonl(tmp_path / "ends.jsonl", [{"input_ids": row} for row in rows])
    model = make_model(pad_token_id=0)
    (line,) = read_log(train(model=model, data=data, math="f32"))
    assert (line["tokens"], line["targets"]) == (6, 4)
    assert line["loss"] == pytest.approx(mean_loss(load_model(model), rows).item(), rel=1e-5)


def test_packed_documents_do_not_see_each_other(train):
    def total(log):
        return sum(line["loss"] * line["targets"] for line in log)

    alone, packed = (read_log(train(f"b{size}", lr=0, batch_size=size)) for size in (1, 10))
    assert total(packed) == pytest.approx(total(alone), rel=1e-12)


def test_a_chat_gets_one_bos_token(train, tmp_path):
    from tokenizers import Tokenizer, processors

    model = shutil.copytree(train.model, tmp_path / "model")
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(f"{END} $A", special_tokens=[(END, 0)])
    tokenizer.save(str(model / "tokenizer.json"))
    config = json.loads((model / "tokenizer_config.json").read_text())
    config.update(bos_token=END, chat_template="{{ bos_token }}" + config["chat_template"])
    (model / "tokenizer_config.json").write_text(json.dumps(config))
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "river"}]
    data = write_jsonl(tmp_path / "chat.jsonl", [{"messages": messages}])
    text = END + "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in messages)
    (line,) = read_log(train(model=model, data=data, seq_len=64))
    assert line["tokens"] == len(tokenizer.encode(text, add_special_tokens=False).ids)


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])
def test_decay_spares_norms_and_biases(train, make_model, family):
    import torch

    model = make_model(family)
    # Clipping this hard leaves no gradient that f32 could add to a weight.
    run = train(model=model, steps=1, lr=0.1, weight_decay=0.1, max_grad_norm=1e-20, adam_epsilon=1)
    after = load_model(run).state_dict()
    for name, before in load_model(model).state_dict().items():
        if before.ndim == 2:
            torch.testing.assert_close(after[name], before * 0.99, rtol=3e-7, atol=0)
        else:
            assert torch.equal(after[name], before), name


def test_every_epoch_takes_each_row_once_in_a_seeded_order(train):
    def lengths(out, **settings):
        return [line["tokens"] for line in read_log(train(out, batch_size=1, epochs=2, **settings))]

    order = lengths("a", seed=1)
    assert sorted(order[:10]) == sorted(order[10:]) == list(range(2, 12))
    assert order[:10] != order[10:]
    assert order != lengths("b", seed=2**64 - 1)
    assert lengths("c", no_shuffle=True) == list(range(2, 12)) * 2


def test_the_machine_and_the_memory_settings_change_no_byte(train):
    recipe = {"steps": 3, "batch_size": 10, "eval_split": 2, "data": write_ids(train.root / "more.jsonl", 40)}
    expected = outcome(train("plain", **recipe, threads=1))
    assert outcome(train("a", **recipe, threads=3, micro_batch=1, save_every=1)) == expected
    assert outcome(train("b", **recipe, isa="reference", recompute=True)) == expected


def test_held_out_rows_come_from_a_valid_file_or_a_split(train, tmp_path):
    folder = tmp_path / "set"
    folder.mkdir()
    shutil.copy(train.data, folder / "train.jsonl")
    valid = write_ids(folder / "valid.jsonl", 3, seed=1)
    run = train("folder", data=folder, eval_every=2)
    assert [line["step"] for line in read_log(run) if "eval_loss" in line] == [2, 4, 5]
    assert outcome(run) == outcome(train("flag", eval_data=valid, eval_every=2))
    assert outcome(run)[0] == outcome(train("without"))[0]

    log = read_log(train("split", eval_split=0.3, batch_size=1, lr=0, math="f32"))
    rows = [row for row in read_rows(train.data) if len(row) not in {line["tokens"] for line in log}]
    assert (len(log), len(rows)) == (7, 3)
    assert log[-1]["eval_loss"] == pytest.approx(mean_loss(load_model(train.model), rows).item(), rel=1e-5)
    assert "--eval-split" in train.fails("all", eval_split=10)
    assert "--eval-data" in train.fails("nothing", eval_every=2)


def test_the_defaults_learn_from_random_weights(train, tmp_path):
    text = tmp_path / "text.txt"
    text.write_text(sample_text(6000))
    run = train(data=text, init=True, lr=None, batch_size=None, eval_split=0.05)
    log = read_log(run)
    assert log[-1]["eval_loss"] < 0.85 * log[0]["loss"]
    assert read_record(run)["recipe"]["lr"] == 3e-3


def test_bf16_weights_are_the_rounded_f32_ones(train):
    import torch
    from safetensors.torch import load_file

    wide, narrow = (load_file(train(t, save_dtype=t) / "model.safetensors") for t in ("f32", "bf16"))
    torch.testing.assert_close(narrow, {name: t.bfloat16() for name, t in wide.items()}, rtol=0, atol=0)


def test_json_gives_the_log_with_seconds(isobit, train):
    steps = isobit.json(*train.arguments("run", eval_split=2))
    for step, line in zip(steps, read_log(train.root / "run"), strict=True):
        assert step.pop("seconds") > 0
        assert step == {**line, "grad_norm": pytest.approx(line["grad_norm"], rel=1e-7)}
