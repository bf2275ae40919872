"""What `isobit generate` and `isobit score` take and print."""

import json
import math
import shutil

import pytest
from small_models import (
    TURN_END,
    TURN_START,
    random_documents,
    sample_text,
    trained_tokenizer,
    write_ids,
    write_jsonl,
)


@pytest.fixture
def generate(isobit, make_model):
    def run(*flags, model=None, **options):
        (reply,) = isobit.json(
            "generate", "--model", model or make_model(), "--max-tokens", 8, *flags, **options
        )
        return reply

    return run


def encode(text):
    return trained_tokenizer().encode(text).ids


@pytest.mark.parametrize("seed", range(4))
def test_streamed_text_is_the_text_of_the_tokens(isobit, make_model, generate, seed):
    # A random model's bytes split characters and break UTF-8 all the time.
    flags = ["--prompt", "café", "--temperature", 2, "--seed", seed, "--max-tokens", 100, "--ignore-eos"]
    reply = generate(*flags)
    assert reply["prompt_tokens"] == encode("café")
    assert len(reply["tokens"]) == len(reply["logprobs"]) == 100
    assert reply["text"] == trained_tokenizer().decode(reply["tokens"])
    streamed = isobit("generate", "--model", make_model(), *flags)
    assert streamed.stdout == reply["text"] + "\n"
    assert "tokens/s" in streamed.stderr


def test_seeds(generate):
    flags = ["--prompt", "the", "--temperature", 1]
    assert generate(*flags) == generate(*flags, "--seed", 0) != generate(*flags, "--seed", 2**32)
    assert generate("--prompt", "the") == generate("--prompt", "the", "--seed", 9)


def test_every_way_to_give_a_prompt(generate, tmp_path):
    text = "the river\nfinds a café\n"
    expected = generate("--prompt", text)
    assert generate("--prompt-ids", json.dumps(encode(text))) == expected
    assert generate("--prompt_ids", " ".join(map(str, encode(text)))) == expected
    assert generate("--prompt-file", "-", input=text) == expected
    (tmp_path / "windows.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert generate("--prompt-file", tmp_path / "windows.txt") == expected


def test_a_prompt_that_looks_like_an_option_is_kept(generate):
    assert generate("--prompt", "--max_tokens")["prompt_tokens"] == encode("--max_tokens")


def test_special_spellings_stay_text_unless_raw(generate):
    (turn_end,) = encode(TURN_END)
    assert turn_end not in generate("--prompt", TURN_END)["prompt_tokens"]
    assert generate("--prompt", TURN_END, "--chat")["prompt_tokens"].count(turn_end) == 1
    assert generate("--prompt", TURN_END, "--raw")["prompt_tokens"] == [turn_end]


def test_chat(generate):
    turns = f"{TURN_START}user\nthe river{TURN_END}\n{TURN_START}assistant\n"
    assert generate("--prompt", "the river", "--chat")["prompt_tokens"] == encode(turns)
    with_system = generate("--prompt", "the river", "--system", "quiet")["prompt_tokens"]
    assert with_system == encode(f"{TURN_START}system\nquiet{TURN_END}\n{turns}")


@pytest.mark.parametrize("file", ["config.json", "generation_config.json"])
def test_any_end_token_stops_the_reply_and_gives_no_text(make_model, generate, tmp_path, file):
    flags = ["--prompt", "the", "--temperature", 1]
    tokens = generate(*flags)["tokens"]
    assert tokens.index(tokens[4]) == 4
    model = shutil.copytree(make_model(), tmp_path / "model")
    (model / file).write_text(
        json.dumps(json.loads((model / file).read_text()) | {"eos_token_id": [0, tokens[4]]})
    )
    reply = generate(*flags, model=model)
    assert (reply["tokens"], reply["finish_reason"]) == (tokens[:5], "stop")
    assert reply["text"] == trained_tokenizer().decode(tokens[:4])
    reply = generate(*flags, "--ignore-eos", model=model)
    assert (reply["tokens"], reply["finish_reason"]) == (tokens, "length")


def test_the_context_never_overflows(isobit, make_model, generate):
    model = make_model(max_position_embeddings=32)
    reply = generate("--prompt-ids", "7," * 30, "--ignore-eos", model=model)
    assert (len(reply["tokens"]), reply["finish_reason"]) == (2, "length")
    message = isobit.fails("generate", "--model", model, "--prompt-ids", "7," * 40)
    assert "40" in message and "32" in message


@pytest.mark.parametrize(
    ("flags", "text", "reason"),
    [
        (["--prompt", "1", "--stop", "X", "--stop", "END"], "ok ", "stop"),
        (["--prompt", "1", "--stop", "END", "--max-tokens", 2], "ok EN", "length"),
        (["--prompt", "2"], "5 € each", "stop"),
        (["--prompt", "2", "--max-tokens", 1], "5 \ufffd", "length"),
        (["--prompt", "2", "--context", 4], "5 €", "length"),
    ],
)
def test_stop_strings_and_characters_that_span_tokens(isobit, scripted_model, generate, flags, text, reason):
    reply = generate(*flags, model=scripted_model)
    assert (reply["text"], reply["finish_reason"]) == (text, reason)
    assert isobit("generate", "--model", scripted_model, *flags, "--n", 2).stdout == f"{text}\n" * 2


def test_flags_override_the_generation_config(isobit, make_model, generate, tmp_path):
    model = shutil.copytree(make_model(), tmp_path / "model")
    settings = {
        "do_sample": True,
        "temperature": 2,
        "top_k": 9,
        "repetition_penalty": 1.5,
        "max_new_tokens": 8,
    }
    (model / "generation_config.json").write_text(json.dumps(settings))
    flags = ["--prompt", "the", "--ignore-eos"]
    spelled_out = [*flags, "--temperature", 2, "--repetition-penalty", 1.5]
    assert isobit.json("generate", "--model", model, *flags) == [generate(*spelled_out, "--top-k", 9)]
    assert generate(*flags, "--top-k", 0, model=model) == generate(*spelled_out)
    (model / "generation_config.json").write_text(json.dumps(settings | {"num_beams": 4}))
    assert "num_beams" in isobit.fails("generate", "--model", model, *flags)
    assert generate(*flags, "--no-generation-config", model=model) == generate(*flags)


def test_speculation_is_on_and_changes_nothing(isobit, make_model):
    command = ["generate", "--model", make_model(), "--prompt", "the", "--max-tokens", 99, "--json"]
    plain = isobit(*command, "--draft-tokens", 0)
    assert "guessed" not in plain.stderr
    for flags in [[], ["--draft-model", make_model()]]:
        guessed = isobit(*command, *flags)
        assert guessed.stdout == plain.stdout and "guessed" in guessed.stderr


def test_a_config_alone_runs_with_init(isobit, make_model, generate, tmp_path):
    shutil.copy(make_model() / "config.json", tmp_path)
    flags = ["--init", "--prompt-ids", "1,2", "--ignore-eos"]
    reply = generate(*flags, model=tmp_path)
    assert reply["text"] is None
    assert reply == generate(*flags, model=tmp_path) != generate(*flags, "--seed", 1, model=tmp_path)
    printed = isobit("generate", "--model", tmp_path, "--max-tokens", 8, *flags).stdout
    assert printed.split() == [str(token) for token in reply["tokens"]]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], "exactly one"),
        (["--prompt", "a", "--prompt-ids", "1"], "exactly one"),
        (["--prompt", ""], "empty"),
        (["--prompt", "a", "--stop", ""], "--stop"),
        (["--prompt-ids", "1,-2"], '"-2"'),
        (["--prompt-ids", "1.5"], '"1.5"'),
        (["--prompt-ids", "4294967297"], '"4294967297"'),
        (["--prompt-ids", "384"], "384"),
        (["--prompt-ids", "1", "--chat"], "chat template"),
        (["--prompt-file", "missing.txt"], "missing.txt"),
        (["--prompt-file", "."], "directory"),
        (["--prompt-file", "/dev/zero"], "at most 16 MiB"),
    ],
)
def test_bad_prompts(isobit, make_model, flags, expected):
    assert expected in isobit.fails("generate", "--model", make_model(), *flags)


@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_a_prompt_file_in_another_encoding_is_refused(isobit, make_model, tmp_path, encoding):
    (tmp_path / "prompt.txt").write_text("café au lait", encoding=encoding)
    message = isobit.fails("generate", "--model", make_model(), "--prompt-file", tmp_path / "prompt.txt")
    assert "prompt.txt" in message and "UTF-8" in message


def test_score_lines_up_tokens_and_weighs_the_mean_by_targets(isobit, make_model, tmp_path):
    documents = random_documents([1, 2, 300, *[9] * 600])
    flags = ["--model", make_model(), "--data", write_ids(tmp_path / "rows.jsonl", documents)]
    rows = isobit.json("score", *flags)
    assert [row["tokens"] for row in rows] == documents
    assert rows[0] == {"tokens": documents[0], "logprobs": [None], "targets": 0, "loss": None}
    assert all(len(row["logprobs"]) == len(row["tokens"]) and row["logprobs"][0] is None for row in rows)
    logprobs = [value for row in rows for value in row["logprobs"][1:]]
    loss = -sum(logprobs) / len(logprobs)
    words = isobit("score", *flags).stdout.split()
    summary = dict(zip(words[::2], map(float, words[1::2]), strict=True))
    expected = {"loss": loss, "perplexity": math.exp(loss), "targets": len(logprobs), "sequences": len(rows)}
    assert summary == pytest.approx(expected, rel=1e-6)


def test_score_counts_only_labelled_tokens_in_the_loss(isobit, make_model, tmp_path):
    data = write_jsonl(
        tmp_path / "rows.jsonl", [{"input_ids": [5, 6, 7, 8], "labels": [-100, -100, 7, -100]}]
    )
    (row,) = isobit.json("score", "--model", make_model(), "--data", data)
    assert (row["targets"], row["loss"]) == (1, -row["logprobs"][2])


def test_score_reads_text(isobit, make_model, tmp_path):
    text = sample_text(60)
    flags = ["score", "--model", make_model(), "--data"]
    (row,) = isobit.json(*flags, write_jsonl(tmp_path / "rows.jsonl", [{"text": text}]))
    assert row["tokens"] == encode(text)
    (tmp_path / "plain.txt").write_text(text)
    assert isobit.json(*flags, tmp_path / "plain.txt") == [row]
    pieces = isobit.json(*flags, tmp_path / "plain.txt", "--seq-len", 16)
    assert max(len(piece["tokens"]) for piece in pieces) == 16


def test_score_refuses_a_row_that_does_not_fit(isobit, make_model, tmp_path):
    data = write_ids(tmp_path / "rows.jsonl", random_documents([5, 513]))
    message = isobit.fails("score", "--model", make_model(), "--data", data)
    assert "rows.jsonl:2" in message and "512" in message
