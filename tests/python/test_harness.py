"""lm-evaluation-harness on local tasks, against `isobit serve`."""

import json
import os
import subprocess

import pytest
from probe import find_model
from small_models import write_ids, write_jsonl

HARNESS = os.environ.get("LM_EVAL")
pytestmark = pytest.mark.skipif(not HARNESS, reason="make test-harness runs this")

ROWS = [
    {"start": "The capital of France is", "ends": ["Paris", "a kind of cheese"], "right": 0},
    {"start": "Two plus two equals", "ends": ["nineteen", "four"], "right": 1},
    {"start": "In winter the lake is covered with", "ends": ["ice", "trombones"], "right": 0},
    {"start": "She ordered a coffee at the", "ends": ["volcano", "café"], "right": 1},
]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "ends", "doc_to_target": "right"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{ends[right]}}",
        "generation_kwargs": {"until": [".", ","], "max_gen_toks": 12, "temperature": 0},
    },
}


def evaluate(server, model, folder):
    """Each task's raw responses, row by row."""
    data = {"data_files": {"test": str(write_jsonl(folder / "rows.jsonl", ROWS))}}
    for name, task in TASKS.items():
        common = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(common | {"doc_to_text": "start"} | task))
    connection = f"model=m,tokenizer={model},base_url={server.url}/v1/completions,num_concurrent=4"
    command = [HARNESS, "--model", "local-completions", "--model_args", connection, "--batch_size", "3"]
    command += [
        "--include_path",
        folder,
        "--tasks",
        ",".join(TASKS),
        "--log_samples",
        "--output_path",
        folder,
    ]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder / "cache"), "no_proxy": "127.0.0.1"}
    subprocess.run(command, env=os.environ | offline, check=True)
    samples = {name: next(folder.rglob(f"samples_{name}_*")).read_text().splitlines() for name in TASKS}
    return {name: [json.loads(line)["filtered_resps"] for line in lines] for name, lines in samples.items()}


def test_the_harness_gets_what_score_and_generate_give(isobit, serve, make_model, tmp_path):
    from tokenizers import Tokenizer

    model = find_model(name) if (name := os.environ.get("HARNESS_MODEL")) else make_model()
    with serve(model) as server:
        responses = evaluate(server, model, tmp_path)
    tokenizer = Tokenizer.from_file(str(model / "tokenizer.json"))
    for row, choices, (written,) in zip(ROWS, responses["choose"], responses["write"], strict=True):
        start = tokenizer.encode(row["start"]).ids
        texts = [tokenizer.encode(f"{row['start']} {end}").ids for end in row["ends"]]
        scores = isobit.json("score", "--model", model, "--data", write_ids(tmp_path / "ids.jsonl", texts))
        assert [float(total) for total, _ in choices] == [
            sum(score["logprobs"][len(start) :]) for score in scores
        ]
        flags = [
            "--prompt",
            row["start"],
            "--stop",
            ".",
            "--stop",
            ",",
            "--max-tokens",
            12,
            "--temperature",
            0,
        ]
        assert written == isobit.json("generate", "--model", model, *flags)[0]["text"]
