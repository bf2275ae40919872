"""One recipe has one result, whatever the machine, the schedule or a token's company."""

import functools
import hashlib
import os
import random
import shutil
import struct
import subprocess
from pathlib import Path

import pytest
from conftest import ROOT, Command
from small_models import random_documents, write_ids

CPU_FLAGS = set(Path("/proc/cpuinfo").read_text().split())
ISA_NEEDS = {"avx2": {"avx2", "fma"}, "avx512": {"avx512f", "avx512bw", "avx512dq", "avx512vl"}}
MATHS = ["x16", "f32", "x8"]

# Each model comes with documents, --seq-len and --batch-size. The ragged steps have 12 documents longer than
# half a bin, so more bins than the 8 groups, and short ones to fill the gaps.
RECIPES = {
    "full": ({"family": "llama", "head_dim": 64, "num_attention_heads": 2}, [256] * 4, 256, 2),
    "ragged": (
        {"family": "qwen2", "hidden_size": 72, "intermediate_size": 136, "tie_word_embeddings": False},
        [65, 127, 128, 66, 100, 70, 97, 81, 65, 90, 111, 73, 2, 3, 17, 31, 63, 64],
        128,
        18,
    ),
}
WAYS = [
    "--threads 1",
    "--threads 2",
    "--threads 7",
    "--isa reference",
    "--isa avx2",
    "--isa avx512",
    "--dispatch separate",
    "--dispatch reference",
    "--dispatch compare",
]
TRAINING_WAYS = [*WAYS, "--micro-batch 1", "--micro-batch 5 --threads 3", "--micro-batch 18", "--recompute"]


def flags_of(way):
    words = way.split()
    if words and not ISA_NEEDS.get(words[-1], set()) <= CPU_FLAGS:
        pytest.skip(f"this CPU has no {words[-1]}")
    return words


def bits(values):
    """Unlike ==, this tells 0 from -0."""
    return [struct.pack("f", value) for value in values]


@pytest.fixture(scope="module")
def trained(make_model, tmp_path_factory):
    """Returns the digest of the weights, and the log."""

    @functools.cache
    def run(command, recipe, math, way=""):
        shape, lengths, seq_len, batch_size = RECIPES[recipe]
        folder = tmp_path_factory.mktemp("bits")
        data = write_ids(folder / "data.jsonl", random_documents(lengths))
        inputs = ["--model", make_model(**shape), "--data", data, "--out", folder / "run", "--math", math]
        settings = ["--steps", 2, "--seq-len", seq_len, "--batch-size", batch_size, "--lr", 1e-2, "--seed", 1]
        printed = command("train", *inputs, *settings, *flags_of(way)).stdout
        digest = hashlib.sha256((folder / "run/model.safetensors").read_bytes()).hexdigest()
        assert digest in printed
        return digest, (folder / "run/log.jsonl").read_text()

    return run


@pytest.mark.parametrize("way", TRAINING_WAYS)
@pytest.mark.parametrize("math", ["x16", *(pytest.param(m, marks=pytest.mark.slow) for m in MATHS[1:])])
@pytest.mark.parametrize("recipe", [pytest.param("full", marks=pytest.mark.slow), "ragged"])
def test_training_does_not_depend_on_the_machine_or_schedule(isobit, trained, recipe, math, way):
    assert trained(isobit, recipe, math, way) == trained(isobit, recipe, math)


@pytest.mark.parametrize("change", ["--seed 2", "--lr 0.0100001", "--math f32", "--math x8"])
def test_training_depends_on_the_recipe(isobit, trained, change):
    assert trained(isobit, "full", "x16", change)[0] != trained(isobit, "full", "x16")[0]


@pytest.mark.slow
@pytest.mark.parametrize(("compiler", "level"), [("gcc", "-O0"), ("clang", "-O0"), ("clang", "-O3")])
def test_training_does_not_depend_on_the_compiler(isobit, trained, compiler, level):
    """The build under test is gcc's at -O3, unless another was chosen."""
    if not shutil.which(compiler):
        pytest.skip(f"{compiler} is not installed")
    build = ROOT / "build" / f"{compiler}{level}"
    settings = [f"-DCMAKE_C_COMPILER={compiler}", f"-DCMAKE_C_FLAGS={level}", "-DCMAKE_BUILD_TYPE=None"]
    settings += ["-DISOBIT_LEFT_OUT=avxvnni;avx512" + ("" if "avx512_vnni" in CPU_FLAGS else ";vnni")]
    subprocess.run(
        ["cmake", "-S", ROOT, "-B", build, "-G", "Ninja", "-DISOBIT_CUDA=OFF", *settings], check=True
    )
    subprocess.run(
        ["cmake", "--build", build, "--target", "command", "-j", str(len(os.sched_getaffinity(0)))],
        check=True,
    )
    built = Command(build / "isobit")
    ways = ["--isa reference", *(f"--isa {isa}" for isa, needs in ISA_NEEDS.items() if needs <= CPU_FLAGS)]
    for math in MATHS:
        for way in ways:
            assert trained(built, "ragged", math, way) == trained(isobit, "ragged", math), (math, way)


MODELS = [
    {"family": "llama", "head_dim": 64, "num_attention_heads": 2},
    {"family": "mistral", "sliding_window": 70},
    {"family": "qwen3"},
]


def generate(isobit, model, prompt, count, *flags):
    ids = ",".join(map(str, prompt))
    sampling = ["--max-tokens", count, "--temperature", 1, "--seed", 3, "--ignore-eos"]
    (reply,) = isobit.json("generate", "--model", model, "--prompt-ids", ids, *sampling, *flags)
    assert len(reply["tokens"]) == count
    return reply


@pytest.mark.parametrize("math", MATHS)
@pytest.mark.parametrize("shape", MODELS, ids=lambda shape: shape["family"])
def test_logprobs_are_equal_in_training_generation_and_scoring(
    isobit, probe, make_model, tmp_path, shape, math
):
    model = make_model(**shape)
    # Attention works in runs of 64 keys: prompts end on, before and after an edge, and replies cross some.
    sizes = [(1, 140), (63, 3), (64, 70), (129, 2), (250, 50)]
    prompts = random_documents([length for length, _ in sizes])
    replies = [
        generate(isobit, model, p, n, "--math", math) for p, (_, n) in zip(prompts, sizes, strict=True)
    ]
    documents = [reply["prompt_tokens"] + reply["tokens"] for reply in replies]

    def score(rows):
        data = write_ids(tmp_path / "rows.jsonl", rows)
        scored = isobit.json("score", "--model", model, "--data", data, "--math", math)
        return [bits(row["logprobs"][1:]) for row in scored]

    alone = [score([ids])[0] for ids in documents]
    for scored, reply in zip(alone, replies, strict=True):
        assert scored[-len(reply["tokens"]) :] == bits(reply["logprobs"])
    assert score(documents) == alone
    assert score(documents[::-1]) == alone[::-1]

    steps = [{"step": documents}, *({"step": [ids]} for ids in documents)]
    answers = probe(steps, model=model, math=math, seq_len=300, batch_size=len(documents), lr=0)
    assert bits(answers[0]["logprobs"]) == [value for row in alone for value in row]
    assert [bits(answer["logprobs"]) for answer in answers[1:]] == alone


@pytest.mark.parametrize("math", MATHS)
def test_a_score_depends_on_neither_later_tokens_nor_other_rows(isobit, make_model, tmp_path, math):
    chance = random.Random(5)
    (whole,) = random_documents([200])
    prefixes = [whole[: chance.randint(1, 200)] for _ in range(60)]
    data = write_ids(tmp_path / "rows.jsonl", [whole, *prefixes])
    first, *rows = isobit.json("score", "--model", make_model(), "--data", data, "--math", math)
    assert [row["tokens"] for row in rows] == prefixes
    for row in rows:
        assert bits(row["logprobs"][1:]) == bits(first["logprobs"][1 : len(row["tokens"])])


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("math", MATHS)
def test_generation_does_not_depend_on_the_machine(isobit, make_model, math, way):
    (prompt,) = random_documents([50])
    run = functools.partial(generate, isobit, make_model(**MODELS[0]), prompt, 30, "--math", math)
    assert run(*flags_of(way)) == run()
