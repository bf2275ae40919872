"""Parquet, hub names, reporters and GGUF, through the launcher that pip installs."""

import json
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from runs import outcome, read_log
from small_models import write_jsonl

import _isobit_command
import isobit as package

# The launcher and the package use the plain build, so the sanitizers would see nothing.
pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("ISOBIT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path / "wandb-home"))


def launch(*arguments):
    command = [sys.executable, _isobit_command.__file__, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=120)


def read_rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def fit(train, out, **settings):
    usual = {"model": train.model, "batch_size": 2, "seq_len": 32, "lr": 1e-2}
    return package.train(**usual, out=train.root / out, **settings).folder


def test_parquet_and_reporters_change_no_byte(train, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq
    from tensorboardX.proto.event_pb2 import Event

    pq.write_table(pa.Table.from_pylist(read_rows(train.data)), tmp_path / "rows.parquet")
    arguments = train.arguments(
        "a", data=tmp_path / "rows.parquet", eval_split=2, report_to="tensorboard,wandb"
    )
    result = launch(*arguments)
    assert result.returncode == 0 and "goes on without" not in result.stderr, result.stderr
    assert outcome(tmp_path / "a") == outcome(train(eval_split=2))

    # A record is its length, a checksum, the event and another checksum.
    records, found = next(tmp_path.glob("a/tensorboard/*")).read_bytes(), {}
    while records:
        end = 12 + int.from_bytes(records[:8], "little")
        event, records = Event.FromString(records[12:end]), records[end + 4 :]
        found.update({(value.tag, event.step): value.simple_value for value in event.summary.value})
    log = read_log(tmp_path / "a")
    assert [found["train/loss", row["step"]] for row in log] == [np.float32(row["loss"]) for row in log]
    assert found["eval/loss", 4] == np.float32(log[-1]["eval_loss"])
    history = next(tmp_path.glob("a/wandb/offline-run-*/*.wandb")).read_bytes()
    assert all(repr(row["loss"]).encode() in history for row in log)


def test_a_reporter_gets_the_rewards_of_dpo(train, tmp_path):
    rows = [{"prompt": f"the {n}", "chosen": " river", "rejected": " hill"} for n in range(4)]
    data = write_jsonl(tmp_path / "pairs.jsonl", rows)
    result = launch(*train.arguments("run", data=data, eval_split=1, report_to="tensorboard"))
    assert result.returncode == 0, result.stderr
    events = next(tmp_path.glob("run/tensorboard/*")).read_bytes()
    assert b"train/rewards/margins" in events and b"eval/rewards/accuracies" in events


def test_datasets_and_hub_names_train_like_files(train, monkeypatch, tmp_path):
    import datasets

    rows, asked = datasets.Dataset.from_list(read_rows(train.data)), []
    assert outcome(fit(train, "a", data=rows)) == outcome(train())

    def load_dataset(**request):
        asked.append(request)
        return datasets.DatasetDict(train=rows, validation=rows, test=rows.select([0]))

    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=load_dataset))
    monkeypatch.chdir(tmp_path)
    expected = outcome(train("held", eval_data=train.data))
    assert outcome(fit(train, "b", data="owner/set:small@v1")) == expected
    for mistyped in ("a/missing", "data/train.jsonl"):
        with pytest.raises(package.Error, match=mistyped):
            fit(train, "c", data=mistyped)
    assert asked == [{"path": "owner/set", "name": "small", "revision": "v1"}]


def test_a_folder_of_parquet_shards(train, tmp_path):
    import pyarrow as pa
    import pyarrow.parquet as pq

    (tmp_path / "set").mkdir()
    table = pa.Table.from_pylist(read_rows(train.data))
    for index, part in enumerate((table[:3], table[3:])):
        pq.write_table(part, tmp_path / f"set/train-0000{index}-of-00002.parquet")
    assert outcome(fit(train, "a", data=tmp_path / "set")) == outcome(train())
    (tmp_path / "bad.parquet").write_text("text")
    with pytest.raises(package.InvalidError, match=r"bad\.parquet"):
        fit(train, "b", data=tmp_path / "bad.parquet")


def test_what_is_missing_is_named(isobit, train, monkeypatch):
    assert "pip installs" in isobit.fails("export")
    assert "pip installs" in train.fails(report_to="wandb")
    assert "--out" in launch("train", "--recipe", "recipe.json", "--report-to=wandb").stderr
    monkeypatch.setitem(sys.modules, "gguf", None)
    with pytest.raises(ImportError, match=r"isobit\[gguf\]"):
        package.export(train.model, train.root / "out")


@pytest.mark.parametrize(("family", "dtype", "tolerance"), [("llama", "f16", 1e-3), ("qwen3", "q8_0", 1e-2)])
def test_export_holds_the_model(make_model, tmp_path, family, dtype, tolerance):
    import gguf
    from safetensors.numpy import load_file

    folder = make_model(family)
    reader = gguf.GGUFReader(package.export(folder, tmp_path, dtype=dtype))
    tensors = {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in reader.tensors}
    weights = load_file(folder / "model.safetensors")
    assert len(tensors) == len(weights)
    keys = weights["model.layers.1.self_attn.k_proj.weight"]
    if family == "llama":
        keys = keys[
            [16 * head + 8 * half + pair for head in range(2) for pair in range(8) for half in range(2)]
        ]
    np.testing.assert_allclose(tensors["blk.1.attn_k.weight"], keys, atol=tolerance)
    assert reader.get_field("general.architecture").contents() == family
    assert reader.get_field("tokenizer.ggml.pre").contents() == "gpt-2"
    assert reader.get_field("tokenizer.ggml.tokens").contents(2) == "<|im_end|>"
    assert "<|im_start|>" in reader.get_field("tokenizer.chat_template").contents()
    assert r'{{ "<|im_end|>\n<|im_start|>assistant\n" }}' in Path(tmp_path, "Modelfile").read_text()
    with pytest.raises(package.InvalidError, match="not empty"):
        package.export(folder, tmp_path)


def test_export_refuses_what_llama_cpp_would_run_differently(make_model, tmp_path):
    folder = make_model("qwen2", rope_scaling={"rope_type": "yarn", "factor": 2.0})
    result = launch("export", "--model", folder, "--out", tmp_path / "out")
    assert result.returncode == 1 and "rope_scaling" in result.stderr
    assert not (tmp_path / "out").exists()
