"""LoRA adapters mean the same here as in PEFT, and their runs keep every promise of a run."""

import json
import re
import resource
import shutil
import subprocess

import peft
import pytest
import safetensors.torch
import torch
from runs import flip_last_bit, read_log, read_record, snapshot
from small_models import load_model, random_documents, write_ids
from test_against_transformers import LENGTHS, TOLERANCES, relative_error, target_logprobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

WEIGHTS, CONFIG = "adapter_model.safetensors", "adapter_config.json"
DOCUMENTS = random_documents(LENGTHS)
ODD = {"hidden_size": 72, "intermediate_size": 131, "attention_bias": True, "mlp_bias": True}
# Each is the base's settings and the adapter's.
ADAPTERS = {
    "all linear": ({}, {"r": 16, "lora_alpha": 32, "target_modules": "all-linear"}),
    "rslora": ({"family": "qwen3"}, {"r": 16, "lora_alpha": 32, "use_rslora": True}),
    "gaps in a product": (
        ODD,
        {"r": 3, "lora_alpha": 3, "target_modules": ["k_proj", "up_proj", "down_proj"]},
    ),
    "patterns": (
        {},
        {"target_modules": r".*\.(\w+_attn|mlp)\.[qvog].*", "exclude_modules": ["1.self_attn.v_proj"]},
    ),
    "one layer": ({}, {"target_modules": ["q_proj", "o_proj"], "layers_to_transform": [1]}),
    "tied head": ({}, {"target_modules": ["lm_head"]}),
    "embedding": ({"dtype": "bfloat16"}, {"r": 5, "target_modules": ["embed_tokens", "v_proj"]}),
    "saved head": ({}, {"modules_to_save": ["lm_head", "norm", "input_layernorm"]}),
    "saved embedding": (
        ODD,
        {"target_modules": "all-linear", "modules_to_save": ["embed_tokens", "layers.0.mlp"]},
    ),
}


@pytest.fixture
def peft_adapter(make_model, tmp_path):
    """peft_adapter(name) gives a PEFT model whose trained tensors are all random, and its saved folder."""

    def make(name="all linear", **changes):
        base, settings = ADAPTERS[name]
        config = peft.LoraConfig(task_type="CAUSAL_LM", **settings, **changes)
        model = peft.get_peft_model(load_model(make_model(**base)), config).eval()
        generator = torch.Generator().manual_seed(1)
        with torch.no_grad():
            for key, weight in model.named_parameters():
                if weight.requires_grad:
                    weight.mul_("lora_" not in key).add_(
                        0.04 * torch.randn(weight.shape, generator=generator)
                    )
        model.save_pretrained(tmp_path / "adapter")
        return model, tmp_path / "adapter"

    return make


@pytest.fixture
def score(isobit, tmp_path):
    data = write_ids(tmp_path / "scored.jsonl", DOCUMENTS)

    def run(model, *flags, math="f32"):
        rows = isobit.json("score", "--model", model, "--data", data, "--math", math, *flags)
        return torch.tensor([value for row in rows for value in row["logprobs"][1:]])

    return run


def expected(model):
    with torch.no_grad():
        return target_logprobs(model, DOCUMENTS)


def trained_tensors(model):
    """Under the names that they have in an adapter's file."""
    return {
        name.replace(".default", "").replace(".modules_to_save", ""): weight
        for name, weight in model.named_parameters()
        if weight.requires_grad
    }


def edit_config(folder, **changes):
    (folder / CONFIG).write_text(json.dumps({**json.loads((folder / CONFIG).read_text()), **changes}))


@pytest.mark.parametrize("name", ADAPTERS)
def test_log_probabilities_and_every_gradient_match_peft(probe, peft_adapter, score, tmp_path, name):
    model, folder = peft_adapter(name)
    logprobs = target_logprobs(model, DOCUMENTS)
    (-logprobs.mean()).backward()
    gradients = {key: weight.grad for key, weight in trained_tensors(model).items()}
    norm = float(torch.cat([gradient.flatten() for gradient in gradients.values()]).norm())
    for math, tolerance in TOLERANCES.items():
        requests = [{"step": DOCUMENTS}, {"gradients": tmp_path / "gradients"}]
        step, _ = probe(requests, model=folder, math=math, seq_len=256, batch_size=4, keep_gradients=True)
        assert relative_error(torch.tensor(step["logprobs"]), logprobs.detach()) < tolerance
        assert torch.equal(torch.tensor(step["logprobs"]), score(folder, math=math))
        assert step["grad_norm"] == pytest.approx(norm, rel=tolerance)
        saved = safetensors.torch.load((tmp_path / "gradients").read_bytes())
        assert saved.keys() == gradients.keys()
        assert max(relative_error(saved[key], gradients[key]) for key in saved) < tolerance, math


@pytest.mark.parametrize("name", ADAPTERS)
def test_merging_keeps_the_function_and_what_was_not_adapted(
    isobit, make_model, peft_adapter, tmp_path, name
):
    model, folder = peft_adapter(name)
    base = make_model(**ADAPTERS[name][0])
    isobit("merge", "--model", base, "--adapter", folder, "--out", tmp_path / "merged")
    merged, before = load_model(tmp_path / "merged"), load_model(base)
    assert (
        relative_error(expected(merged), expected(model))
        < 1e-5
        < relative_error(expected(before), expected(model))
    )
    assert merged.config.tie_word_embeddings == ("head" not in name and "embedding" not in name)
    assert torch.equal(merged.lm_head.weight, before.lm_head.weight) == ("head" not in name)
    embeddings = merged.model.embed_tokens.weight, before.model.embed_tokens.weight
    assert torch.equal(*embeddings) == ("embedding" not in name)


@pytest.mark.parametrize("name", ["all linear", "gaps in a product", "embedding", "saved head"])
def test_adamw_steps_go_on_from_an_adapter(probe, make_model, peft_adapter, tmp_path, name):
    model, folder = peft_adapter(name)
    batches = [random_documents(LENGTHS, seed) for seed in range(3)]
    requests = [*({"step": batch} for batch in batches), {"save": tmp_path}]
    probe(
        requests,
        model=folder,
        math="f32",
        seq_len=256,
        batch_size=4,
        lr=1e-3,
        weight_decay=0.5,
        max_grad_norm=0.1,
    )
    weights = trained_tensors(model)
    before = {key: weight.detach().clone() for key, weight in weights.items()}
    groups = [{"params": [weight], "weight_decay": 0.5 * (weight.ndim == 2)} for weight in weights.values()]
    optimizer = torch.optim.AdamW(groups, lr=1e-3)
    for batch in batches:
        (-target_logprobs(model, batch).mean()).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    base = load_model(make_model(**ADAPTERS[name][0]))
    ours = trained_tensors(peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True))
    with torch.no_grad():
        for key, weight in weights.items():
            assert relative_error(ours[key] - before[key], weight - before[key]) < 2e-3, key


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 2),
        ({"lora_alpha": 32, "use_rslora": True, "save_dtype": "bf16"}, 8),
        ({"lora_alpha": 4.5, "lora_target_modules": "q_proj, embed_tokens,lm_head"}, 4.5 / 16),
        ({"lora_modules_to_save": "embed_tokens,lm_head,norm"}, 2),
    ],
)
def test_peft_loads_a_run_and_agrees_with_score(train, score, settings, scale):
    run = train(lora_rank=16, steps=6, lr=3e-3, **settings)
    assert not (run / "model.safetensors").exists() and not (run / "config.json").exists()
    model = peft.AutoPeftModelForCausalLM.from_pretrained(run, dtype=torch.float32)
    assert model.base_model.model.model.layers[0].self_attn.q_proj.scaling["default"] == scale
    assert (
        relative_error(score(run), expected(model))
        < 1e-5
        < relative_error(score(train.model), expected(model))
    )
    assert torch.equal(score(run), score(train.model, "--adapter", run))
    types = {tensor.dtype for tensor in safetensors.torch.load_file(run / WEIGHTS).values()}
    assert types == {torch.bfloat16 if "save_dtype" in settings else torch.float32}


def test_a_new_adapter_is_seeded_and_changes_nothing(train, score):
    recipe = {"lora_rank": 32, "steps": 0, "lora_target_modules": "all-linear,embed_tokens"}
    runs = [train("a", **recipe), train("b", **recipe), train("c", **recipe, seed=1)]
    first, again, other = (safetensors.torch.load_file(run / WEIGHTS) for run in runs)
    assert torch.equal(score(runs[0], math="x16"), score(train.model, math="x16"))
    drawn = {name: tensor for name, tensor in first.items() if tensor.any()}
    assert drawn.keys() == {name for name in first if name.endswith(("lora_A.weight", "lora_embedding_B"))}
    assert len({float(tensor[0, 0]) for tensor in drawn.values()}) == len(drawn) == 15
    for name, tensor in drawn.items():
        assert torch.equal(tensor, again[name]) and not torch.equal(tensor, other[name])
        deviation = 1 if "embedding" in name else (3 * tensor.shape[1]) ** -0.5
        assert float(tensor.square().mean().sqrt()) == pytest.approx(deviation, rel=0.06)


def outcome(run):
    return (run / WEIGHTS).read_bytes(), read_log(run)


def test_no_schedule_or_machine_changes_a_bit(train):
    data = write_ids(train.root / "long.jsonl", random_documents([150, 200, 30, 129, 190, 7]))
    recipe = {"data": data, "seq_len": 200, "batch_size": 6, "groups": 2, "steps": 3, "lora_rank": 4}
    recipe |= {"lora_target_modules": "all-linear,lm_head,embed_tokens", "lora_modules_to_save": "norm"}
    usual = outcome(train(**recipe))
    ways = [
        {"isa": "reference"},
        {"threads": 3, "micro_batch": 1},
        {"recompute": True, "dispatch": "compare"},
    ]
    for number, way in enumerate(ways):
        assert outcome(train(str(number), **recipe, **way)) == usual, way


def test_generation_agrees_with_scoring(isobit, train):
    run = train(lora_rank=4, steps=3)
    flags = ["--prompt", "the river", "--max-tokens", 12, "--ignore-eos", "--temperature", 1]
    (reply,) = isobit.json("generate", "--model", train.model, "--adapter", run, *flags)
    data = write_ids(train.root / "reply.jsonl", [reply["prompt_tokens"] + reply["tokens"]])
    adapted, plain = (isobit.json("score", "--model", m, "--data", data)[0] for m in (run, train.model))
    assert adapted["logprobs"][-12:] == reply["logprobs"] != plain["logprobs"][-12:]


def test_a_run_resumes_and_replays(isobit, train, score):
    recipe = {"lora_rank": 4, "lora_target_modules": "q_proj,v_proj,embed_tokens", "moments": "bf16"}
    run = train(**recipe, steps=7, save_every=3, eval_split=2)
    unbroken = outcome(run)
    assert read_record(run)["recipe"]["lora_alpha"] == 8
    assert not torch.equal(score(run / "checkpoints/step-000003"), score(run))
    (run / WEIGHTS).unlink()
    assert "lora-rank: 4 against 5" in train.fails(
        **recipe | {"lora_rank": 5}, steps=7, eval_split=2, resume=True
    )
    isobit("train", "--out", run, "--resume", "--threads", 1)
    assert outcome(run) == unbroken
    isobit("verify", run)
    isobit("verify", run, "--from", 5)


def test_a_run_from_an_adapter_records_it(isobit, train):
    first = train("first", lora_rank=4, steps=2)
    second = train("second", model=first, steps=2)
    assert outcome(train("third", adapter=first, steps=2)) == outcome(second)
    assert read_log(second)[0]["loss"] < read_log(first)[0]["loss"]
    isobit("verify", second)
    assert "is the input adapter" in train.fails("first", adapter=first, overwrite=True)
    assert "leave out --lora-rank" in train.fails(model=first, lora_rank=4)
    flip_last_bit(first / WEIGHTS)
    assert f"adapter: {WEIGHTS} has other content" in isobit.fails("verify", second)


def test_a_base_is_never_replaced(isobit, train):
    base = train("base", steps=1)
    adapter = train("adapter", model=base, lora_rank=2, steps=1)
    before = snapshot(train.root)
    assert "is the input model" in train.fails("base", model=adapter, overwrite=True)
    for out in (base, adapter):
        assert "is not empty" in isobit.fails("merge", "--model", adapter, "--out", out)
    assert "no adapter to merge" in isobit.fails("merge", "--model", base, "--out", train.root / "merged")
    assert snapshot(train.root) == before


def test_an_adapter_leads_to_its_base(isobit, train, score):
    run = train(lora_rank=2, steps=1)
    usual = score(run)
    (run / "tokenizer.json").unlink()
    assert isobit.json("tokenize", "--model", run, input="the") == isobit.json(
        "tokenize", "--model", train.model, input="the"
    )
    edit_config(run, base_model_name_or_path=str(train.root / "moved"))
    assert "give --model BASE --adapter" in isobit.fails("generate", "--model", run, "--prompt", "a")
    assert torch.equal(score(train.model, "--adapter", run), usual)
    shutil.copytree(train.model, run, dirs_exist_ok=True)
    assert "a model and an adapter" in isobit.fails("generate", "--model", run, "--prompt", "a")


def test_a_merged_model_has_the_adapters_template(isobit, train):
    template = train.root / "template.jinja"
    template.write_text("{{ messages[0].content }}!")
    run, merged = train(lora_rank=2, steps=1, chat_template=template), train.root / "merged"
    isobit("merge", "--model", run, "--out", merged, "--save-dtype", "bf16")
    replies = [
        isobit.json("generate", "--model", m, "--chat", "--prompt", "a", "--max-tokens", 1)
        for m in (run, merged)
    ]
    assert (
        replies[0][0]["prompt_tokens"]
        == replies[1][0]["prompt_tokens"]
        == isobit.json("tokenize", "--model", run, input="a!")[0]
    )
    assert (
        safetensors.torch.load_file(merged / "model.safetensors")["model.norm.weight"].dtype == torch.bfloat16
    )


def test_settings_that_are_not_implemented_are_refused_by_name(isobit, peft_adapter):
    _, folder = peft_adapter()
    sound = (folder / CONFIG).read_text()
    refused = {
        "peft_type": "IA3",
        "task_type": "SEQ_CLS",
        "use_dora": True,
        "bias": "all",
        "lora_bias": True,
        "fan_in_fan_out": True,
        "init_lora_weights": "pissa",
        "rank_pattern": {"q_proj": 4},
        "alpha_pattern": {"q_proj": 4},
        "layer_replication": [[0, 1]],
        "trainable_token_indices": [1],
        "alora_invocation_tokens": [1],
        "target_parameters": ["mlp.up_proj.weight"],
        "ensure_weight_tying": True,
        "a_later_setting": 0,
        "r": 2.5,
        "lora_alpha": None,
        "target_modules": "(",
        "modules_to_save": [1],
    }
    for key, value in refused.items():
        (folder / CONFIG).write_text(json.dumps({**json.loads(sound), key: value}))
        assert f'"{key}"' in isobit.fails("generate", "--model", folder, "--prompt", "a")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"r": 8}, "lora_A.weight"),
        ({"target_modules": ["q_proj"]}, "has no place"),
        ({"modules_to_save": ["lm_head"]}, "lm_head.weight"),
    ],
)
def test_tensors_must_match_the_config(isobit, peft_adapter, changes, message):
    _, folder = peft_adapter()
    edit_config(folder, **changes)
    assert message in isobit.fails("generate", "--model", folder, "--prompt", "a")


def test_dropout_is_off_in_inference_and_refused_in_training(peft_adapter, train, score):
    model, folder = peft_adapter(lora_dropout=0.3)
    assert relative_error(score(folder), expected(model)) < 1e-5
    assert "--lora-dropout 0" in train.fails(adapter=folder)
    run = train(adapter=folder, lora_dropout=0, steps=1)
    assert json.loads((run / CONFIG).read_text())["lora_dropout"] == 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"lora_alpha": 8}, "needs --lora-rank"),
        ({"lora_rank": 2, "lora_dropout": 0.1}, "--lora-dropout above 0 is not implemented"),
        ({"lora_rank": 2, "lora_target_modules": "q_proj,vproj"}, 'no module "vproj"'),
        ({"lora_rank": 2, "lora_target_modules": "norm"}, "is a norm"),
        ({"lora_rank": 2, "lora_target_modules": ","}, "select no part"),
        ({"lora_rank": 2, "lora_modules_to_save": "head"}, 'no module "head"'),
        ({"lora_rank": 2, "lora_modules_to_save": "k_proj"}, "list both or neither"),
    ],
)
def test_a_slip_in_the_flags_is_refused(train, settings, message):
    assert message in train.fails(**settings)


@pytest.mark.slow  # the sanitizers cannot start under a limit on addresses
def test_the_llama_8b_shape_at_2048_tokens_plans_for_less_than_20_gib(isobit, train):
    """A run that does not fit says what its leanest plan needs."""
    shape = {"vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    shape |= {"model_type": "llama", "num_attention_heads": 32, "num_key_value_heads": 8}
    (train.root / "8b").mkdir()
    (train.root / "8b/config.json").write_text(json.dumps(shape))
    recipe = {"model": train.root / "8b", "init": True, "seq_len": 2048, "batch_size": 8, "lora_rank": 16}
    result = subprocess.run(
        [isobit.path, *train.arguments("run", **recipe, device="cpu", threads=1)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31)),
        capture_output=True,
        text=True,
    )
    assert 10 < float(re.search(r"needs ([\d.]+) GiB", result.stderr)[1]) < 20
