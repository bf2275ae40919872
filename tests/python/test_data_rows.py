"""Kinds of row, the tokens that carry loss, and what isobit data reports."""

import json

import pytest
from data_sets import Reader, exchange, turn

CHAT = "<|system|>\nBe brief.</s>\n<|user|>\nHi</s>\n<|assistant|>\n«Hello</s>\n»"
SYSTEM = turn("system", "Be brief.")


@pytest.fixture
def reader(isobit, tmp_path):
    return Reader(isobit, tmp_path, template="roles")


def test_a_text_row_ends_with_the_end_token_and_is_cut_without_loss(reader):
    text = "the quiet river carries seven green stones under the bridge"
    whole = [*reader.tokenizer.encode(text).ids, 2]
    assert reader.examples([{"text": text}]) == [
        {"input_ids": whole, "labels": [-100, *whole[1:]], "line": 1}
    ]
    assert reader.ids([{"text": text}], "--seq-len", len(whole) - 2) == [whole[:-2], whole[-2:]]


@pytest.mark.parametrize("style", ["llama2", "llama3", "qwen"])
def test_completions_start_where_trl_starts_them(isobit, tmp_path, style):
    reader = Reader(isobit, tmp_path, style)
    pairs = [
        ("the river", " carries"),
        ("the riv", "er carries"),
        ("the ", "river"),
        ("a\n\n", "b"),
        ("a b", ""),
    ]
    examples = reader.examples([{"prompt": prompt, "completion": answer} for prompt, answer in pairs])
    for (prompt, answer), example in zip(pairs, examples, strict=True):
        ids = reader.tokenizer.encode(prompt + answer + "</s>").ids
        alone = reader.tokenizer.encode(prompt).ids
        start = max(1, sum(ids[: i + 1] == alone[: i + 1] for i in range(len(alone))))
        assert (example["input_ids"], example["labels"]) == (ids, [-100] * start + ids[start:])


def test_every_form_of_a_conversation_gives_the_same_example(reader):
    parts = [{"type": "text", "text": "Hi"}]
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    rows = [
        {"messages": [SYSTEM, *exchange("Hi", "Hello")], "prompt": "unused", "tools": None},
        {"messages": [SYSTEM, turn("User", parts), turn("assistant", "Hello", tool_calls=None)]},
        {"prompt": [SYSTEM, turn("user", "Hi")], "completion": [turn("assistant", "Hello")]},
        {"conversations": [{"from": "system", "value": "Be brief."}, *shared]},
        {"conversations": shared, "system": "Be brief."},
        {"instruction": "Hi", "input": "", "output": "Hello", "system": "Be brief.", "text": "unused"},
    ]
    assert reader.marked(rows) == [CHAT] * len(rows)


def test_columns_can_be_named(reader):
    rows = [{"q": "Hi", "a": "Hello", "system": "Be brief."}]
    columns = ["--prompt-column", "q", "--completion-column", "a"]
    assert reader.marked(rows, *columns, "--prompt-style", "chat") == [CHAT]
    assert reader.marked(rows, *columns) == ["<s>Hi«Hello</s>»"]
    assert "--prompt-style chat" in reader.run(rows, *columns).stderr
    assert reader.marked(rows, "--text-column", "a") == ["<s>«Hello</s>»"]
    assert ':1: the row has no "b"; it has "q", "a"' in reader.fails(rows, "--text-column", "b")


def test_alpaca_has_a_plain_form_and_a_history(reader):
    row = {"instruction": "Add.", "input": "1 2", "output": 3}
    plain = "<s>### Instruction:\nAdd.\n\n### Input:\n1 2\n\n### Response:\n«3</s>»"
    assert reader.marked([row], "--prompt-style", "plain") == [plain]
    same = {"prompt": exchange("a", "b", "Add.\n\n1 2"), "completion": "3"}
    assert reader.marked([row | {"history": [["a", "b"]]}]) == reader.marked([same])
    reader.configure()
    assert reader.marked([row]) == [plain]
    assert "the model has no chat template" in reader.fails([same])


def test_the_answers_that_carry_loss_can_be_chosen(reader):
    messages = exchange("a", "b", "c", "d")
    text = "<|user|>\na</s>\n<|assistant|>\n{}b</s>\n{}<|user|>\nc</s>\n<|assistant|>\n«d</s>\n»"
    last = [text.format("", "")]
    assert reader.marked([{"messages": messages}]) == [text.format("«", "»")]
    assert reader.marked([{"messages": messages}], "--loss-on", "last-answer") == last
    assert reader.marked([{"prompt": messages[:3], "completion": messages[3:]}]) == last
    [everything] = reader.examples([{"messages": messages}], "--loss-on", "all")
    assert everything["labels"] == [-100, *everything["input_ids"][1:]]
    messages[1]["weight"] = 0
    assert reader.marked([{"messages": messages}]) == last


def test_rows_of_ids_keep_their_masks_and_lose_their_padding(reader):
    (reader.model / "tokenizer.json").unlink()
    rows = [
        {"input_ids": [5, 6, 7], "labels": [5, -100, 7]},
        {"input_ids": [5, 6, 7], "completion_mask": [0, 0, 1]},
        {"input_ids": [5, 2, 2, 2], "attention_mask": [1, 1, 0, 0]},
    ]
    assert [e["labels"] for e in reader.examples(rows)] == [[-100, -100, 7], [-100, -100, 7], [-100, 2]]
    assert "5 6 ⟦7⟧" in reader.run(rows).stdout
    assert "no tokenizer.json" in reader.fails([{"text": "a"}])


def test_truncated_and_skipped_rows_are_counted(reader):
    rows = [{"input_ids": [5] * 24, "labels": [-100] * prompt + [5] * (24 - prompt)} for prompt in (20, 10)]
    [example] = reader.examples(rows, "--seq-len", 16)
    assert example == {"input_ids": [5] * 16, "labels": [-100] * 10 + [5] * 6, "line": 2}
    result = reader.run(rows, "--seq-len", 16)
    assert "1 of 2 rows skipped" in result.stderr and "1 of 2 rows truncated" in result.stderr
    assert "skipped    1" in result.stdout and "truncated  1" in result.stdout
    assert "nothing to learn" in reader.fails(rows[:1], "--seq-len", 16)
    assert "1 of 2 rows skipped" in reader.run([{"text": ""}, {"text": "a"}]).stderr
    assert "1 of 1 rows have an empty answer" in reader.run([{"prompt": "a", "completion": ""}]).stderr


def test_the_summary_gives_lengths_and_shows_no_control_characters(reader):
    rows = [{"input_ids": [5] * length} for length in range(2, 102)]
    assert "median 51, 90% 91, 99% 100, longest 101" in reader.run(rows).stdout
    assert "<s>⟦a\\x1B[2J\\u009B</s>⟧" in reader.run([{"text": "a\x1b[2J\x9b"}]).stdout


def test_spellings_of_special_tokens_stay_text_unless_asked(reader):
    text, end, user = "<s>a</s><|user|>b", 2, reader.tokenizer.token_to_id("<|user|>")
    rows = [{"text": text}, {"prompt": text, "completion": text}, {"messages": exchange(text, text)}]
    assert [(ids.count(end), ids.count(user)) for ids in reader.ids(rows)] == [(1, 0), (1, 0), (2, 1)]
    assert reader.marked(rows)[0] == f"<s>«{text}</s>»"
    assert "3 of 3 rows spell a special token" in reader.run(rows).stderr
    assert end not in reader.ids(reader.write("a.txt", text))[0]
    assert reader.ids([{"text": "<s>a</s>"}], "--parse-special") == reader.ids([{"text": "a"}])


BAD_ROWS = [
    ({"text": ["a"]}, '"text" must be a string'),
    ({"text": None}, 'the row has "text" (null)'),
    ({"prompt": "a"}, 'the row has "prompt", but needs'),
    ({"messages": exchange("a")}, '"messages" has no assistant turn'),
    ({"messages": "hello"}, '"messages" must be a JSON array'),
    ({"messages": []}, "a conversation must be an array of one message or more"),
    ({"messages": ["a"]}, "message 1: it must be an object"),
    ({"messages": [turn("asistant", "a")]}, 'message 1: the role "asistant" is unknown'),
    ({"messages": exchange("a", None)}, 'message 2: "content" must be a string'),
    ({"messages": exchange([{"type": "image"}], "b")}, 'message 1: part 1 of "content" has no "text"'),
    ({"messages": [turn("assistant", "a", weight=0.5)]}, 'message 1: "weight" must be 0 or 1'),
    ({"instruction": "a", "output": "b", "history": ["c"]}, '"history"[0] must be a pair'),
    ({"input_ids": [1, 1000]}, "token id 1000 is outside the model's vocabulary of 1000"),
    ({"input_ids": [1, -1]}, '"input_ids"[1] is -1'),
    ({"input_ids": [1, 2.5]}, '"input_ids"[1] is not a whole number'),
    ({"input_ids": [1, 2], "labels": [2]}, '"labels" has 1 values'),
    ({"input_ids": [1, 2], "labels": [2, -100]}, '"labels"[0] is 2'),
    ({"input_ids": [1, 2], "seq_lengths": [1, 1]}, '"seq_lengths" marks a packed row'),
]


@pytest.mark.parametrize(("row", "message"), BAD_ROWS)
def test_a_bad_row_names_its_line(reader, row, message):
    (reader.model / "config.json").write_text(json.dumps({"vocab_size": 1000}))
    assert f"rows.jsonl:2: {message}" in reader.fails([{"text": "fine"}, row])
