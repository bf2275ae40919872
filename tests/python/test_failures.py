"""A bad model, bad data or a run that cannot fit gets one clear message, before any work is done."""

import json
import shutil

import pytest
import safetensors.numpy
from small_models import sample_text


@pytest.fixture
def model(make_model, tmp_path):
    return shutil.copytree(make_model(), tmp_path / "model")


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text(sample_text(300))
    return tmp_path / "text.txt"


@pytest.fixture(params=["train", "generate", "score"])
def refusal(request, isobit, model, text, tmp_path):
    """Runs each command in turn, expects it to fail cleanly, and returns the message."""
    inputs = {
        "train": ["--data", text, "--out", tmp_path / "run", "--steps", 1, "--seq-len", 64],
        "generate": ["--prompt", "the"],
        "score": ["--data", text],
    }

    def run(*flags):
        message = isobit.fails(request.param, "--model", model, *inputs[request.param], *flags)
        assert message.startswith("isobit: ") and message.count("\n") == 1, message
        assert not list(tmp_path.glob("run/*"))
        return message

    return run


def change_config(model, **changes):
    path = model / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def change_weights(model, change):
    weights = safetensors.numpy.load((model / "model.safetensors").read_bytes())
    weights = {name: values.copy() for name, values in weights.items()}
    change(weights)
    safetensors.numpy.save_file(weights, model / "model.safetensors")


@pytest.mark.parametrize("kept", [0, 5, 200, -1])
def test_truncated_weights(refusal, model, kept):
    path = model / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    assert "model.safetensors" in refusal()


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"intermediate_size": 128}, "mlp"),
        ({"vocab_size": 400}, "embed_tokens"),
        ({"num_key_value_heads": 4}, "_proj"),
        ({"num_hidden_layers": 3}, "layers.2"),
        ({"num_hidden_layers": 1}, "layers.1"),
        ({"tie_word_embeddings": False}, "lm_head"),
        ({"model_type": "mamba", "architectures": ["MambaForCausalLM"]}, "amba"),
        ({"hidden_act": "relu"}, "relu"),
    ],
)
def test_a_config_that_does_not_match(refusal, model, changes, named):
    change_config(model, **changes)
    assert named in refusal()


def test_a_bias_that_the_config_does_not_mention(refusal, model):
    name = "model.layers.0.self_attn.q_proj.bias"
    change_weights(model, lambda weights: weights.update({name: weights["model.norm.weight"]}))
    assert name in refusal()


def test_missing_weights(refusal, model):
    (model / "model.safetensors").unlink()
    assert "--init" in refusal()


def test_a_model_too_large_for_memory(refusal, model):
    change_config(model, hidden_size=16384, intermediate_size=65536, num_hidden_layers=500, head_dim=128)
    assert "GiB" in refusal("--init")


@pytest.mark.parametrize("refusal", ["train", "score"], indirect=True)
@pytest.mark.parametrize("content", ["", "\ufeff", "\n\r\n"])
def test_empty_data(refusal, text, content):
    text.write_text(content)
    assert "text.txt" in refusal()


@pytest.mark.parametrize("refusal", ["generate", "score"], indirect=True)
@pytest.mark.parametrize("math", ["x16", "f32", "x8"])
def test_weights_that_are_not_finite(refusal, model, math):
    change_weights(model, lambda weights: weights["model.layers.0.mlp.up_proj.weight"].put(3, float("nan")))
    assert "finite" in refusal("--math", math)


@pytest.mark.parametrize(("value", "dtype"), [(float("inf"), "f32"), (3.4e38, "bf16")])
def test_a_weight_that_would_be_saved_as_infinite(train, model, value, dtype):
    change_weights(model, lambda weights: weights["model.norm.weight"].put(-1, value))
    assert "model.norm.weight is not finite" in train.fails(model=model, steps=0, save_dtype=dtype)
    assert not list(train.root.glob("run/**/*.safetensors*"))
