"""Containers: plain text, JSON, CSV and folders, as people save them."""

import csv
import io
import json
import random

import pytest
import tokenizer_styles
from data_sets import Reader

ROWS = [
    {"prompt": "Two, plus two?", "completion": 'It is "four".\nReally.'},
    {"prompt": "Café {open}]; or\\", "completion": " Until 9|10"},
]
EXPECTED = [f"<s>{row['prompt']}«{row['completion']}</s>»" for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(rows=ROWS, header="prompt,completion", **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([header.split(","), *map(dict.values, rows)])
    return text.getvalue()


@pytest.fixture
def reader(isobit, tmp_path):
    return Reader(isobit, tmp_path)


SAME_ROWS = {
    "rows.jsonl": LINES,
    "windows.JSONL": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "unterminated.ndjson": LINES.strip(),
    "lines.json": LINES,
    "no-extension": LINES,
    "array.json": json.dumps(ROWS),
    "array.jsonl": json.dumps(ROWS, indent=2),
    "indented.jsonl": "".join(json.dumps(row, indent=1) for row in ROWS),
    "rows.csv": table(),
    "windows.csv": "\ufeff" + table().replace("\n", "\r\n") + ",\r\n\r\n",
    "classic-mac.csv": table().replace("\n", "\r"),
    "semicolons.csv": "sep=;\n" + table(delimiter=";"),
    "quoted.csv": table(delimiter="|", quoting=csv.QUOTE_ALL),
    "titled.csv": "Exported rows\n\n" + table(header="Prompt ,COMPLETION"),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "padded.csv": table(delimiter="\x01", quoting=csv.QUOTE_ALL).replace("\x01", ", "),
    "rows.tsv": table(delimiter="\t"),
}


@pytest.mark.parametrize("name", SAME_ROWS)
def test_every_container_gives_the_same_examples(reader, name):
    assert reader.marked(reader.write(name, SAME_ROWS[name])) == EXPECTED


@pytest.mark.parametrize("separator", ",;\t")
def test_random_cells_survive_csv(reader, separator):
    chance = random.Random(1)
    pieces = ["a", " ", '"', ",", ";", "\t", "\n", "é", "\\"]
    rows = [{key: "x".join(chance.choices(pieces, k=3)) * 2 for key in ROWS[0]} for _ in range(200)]
    assert reader.ids(reader.write("rows.csv", table(rows, delimiter=separator))) == reader.ids(rows)


def test_a_bare_quote_in_a_cell_is_text(reader):
    assert reader.marked(reader.write("a.tsv", 'id\ttext\n1\ta 5" disk\n')) == ['<s>«a 5" disk</s>»']


def test_a_cell_may_hold_json(reader):
    assert reader.ids(reader.write("ids.csv", 'input_ids\n"[4, 5]"\n')) == [[4, 5]]


FAULTS = {
    "broken.jsonl": ('{"text": "a"}\n\n{"text": "b"\n{"text": "c"}\n', ":3: not valid JSON"),
    "first.jsonl": ('{"text": "a"\n{"text": "c"}\n', ":1: not valid JSON"),
    "earliest.jsonl": (b'{"text": "a"}\n{"txt": "b"}\n{"text": "\xe9"}\n', ':2: the row has "txt"'),
    "scalar.jsonl": ('{"text": "a"}\n"b"\n', ":2: a row must be an object"),
    "inside.json": ('[\n{"text": "a"},\n{\n"text": b}]', ":4: not valid JSON"),
    "comma.json": ('[{"text": "a"}\n{"text": "b"}]', ":2: expected a comma"),
    "cut.json": ('[{"text": "a"},\n', ":2: expected the array's closing ]"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, ":1: not valid JSON"),
    "latin.txt": (b"one\ntwo\ncaf\xe9\n", ":3: byte 0xE9 is not UTF-8"),
    "utf16.csv": (table().encode("utf-16"), ":1: byte 0xFF is not UTF-8"),
    "utf16.json": (LINES.encode("utf-16"), ":1: byte 0xFF is not UTF-8"),
    "wide.csv": ('text,id\n"a\nb",1\nc,d,2\n', ":4: the header has 2 cells and the row has 3"),
    "narrow.csv": ("prompt,completion\na\n", ":2: the header has 2 cells and the row has 1"),
    "open.csv": ('text\na\n"b\nc\n', ":3: a quote opens a cell"),
    "stray.csv": ('text\n"a" b\n', ":2: text follows the closing quote"),
    "twice.csv": ("text,text\na,b\n", ":1: two columns have the same name"),
    "unknown.csv": ("kind,body\ntext,hello\nimage,cat\n", ':1: the row has "kind", "body"'),
    "fenced.csv": ("```csv\ntext\na\n```\n", ":1: the rows are inside a Markdown fence"),
    "header.csv": ("text\n", " has no rows"),
    "none.json": ("[]", " has no rows"),
    "empty.txt": ("", " is empty"),
    "blank.jsonl": ("\ufeff \n\n", " is empty"),
    "rows.txt": (LINES, " is named like plain text but starts like JSON"),
    "rows.parquet": ("PAR1", ": .parquet files are not read"),
    "rows.jsonl.gz": (b"\x1f\x8b", " is compressed"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_bad_file_names_its_line_and_the_cause(reader, name):
    content, message = FAULTS[name]
    assert name + message in reader.fails(reader.write(name, content))


def test_an_endless_row_is_refused(reader):
    assert ":1: the row is over 64 MiB" in reader.fails(reader.write("a.json", '[{"text": "' + "a" * 2**26))


def test_the_format_can_be_given(reader):
    assert reader.marked(reader.write("rows.txt", table()), "--data-format", "csv") == EXPECTED
    assert "has no columns" in reader.fails(reader.folder / "rows.txt", "--text-column", "prompt")


def test_a_folder_has_splits_and_shards(reader):
    names = ["train-00002-of-00002", "train-00001-of-00002", "validation", "test", "train_old"]
    for number, name in enumerate(names):
        folder = reader.write(f"set/{name}.jsonl", json.dumps({"input_ids": [9, number]})).parent
    assert reader.ids(folder) == [[9, 1], [9, 0]]
    assert reader.ids(folder, "--split", "valid") == [[9, 2]]
    reader.write("set/train.csv", table())
    assert "may be copies of each other" in reader.fails(folder)
    assert "has no train.jsonl" in reader.fails(reader.model)


@pytest.mark.parametrize(
    "style", ["llama2", "mistral", "llama3", "qwen", "added-llama2", "added-prefix-space"]
)
def test_pieces_of_a_large_text_have_the_ids_of_the_whole(isobit, tmp_path, style):
    reader = Reader(isobit, tmp_path, style)
    text = "a" + tokenizer_styles.hard_text(90_000, seed=3).replace("\0", "")
    path = reader.write("large.txt", text)
    assert path.stat().st_size > 5 * 2**16
    whole = reader.tokenizer.encode(path.read_text(encoding="utf-8")).ids
    expected = [whole[at : at + 1000] for at in range(0, len(whole) - 1, 1000)]
    assert reader.ids(path, "--seq-len", 1000, "--parse-special") == expected


def test_pieces_of_text_know_their_lines(reader):
    examples = reader.examples(reader.write("a.txt", "\ufeff" + "one two\r\n" * 40), "--seq-len", 16)
    texts = [reader.decode(example["input_ids"]) for example in examples]
    assert ("<s>" + "one two\n" * 40).startswith("".join(texts)) and len(texts) > 5
    assert [e["line"] for e in examples] == [1 + "".join(texts[:i]).count("\n") for i in range(len(texts))]


def test_threads_and_batches_keep_the_order_and_the_first_fault(reader):
    rows = [{"input_ids": [i % 800, i // 800]} for i in range(20_000)]
    for threads in (1, 5):
        assert reader.ids(rows, "--threads", threads) == [row["input_ids"] for row in rows]
    rows[9000:] = [{}] * 500
    assert "rows.jsonl:9001: " in reader.fails(rows, "--threads", 5)
