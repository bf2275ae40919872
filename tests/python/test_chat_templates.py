"""Conversations through templates in the manner of each model family, against transformers."""

import json
import random

import pytest
from data_sets import TEMPLATES, Reader, exchange, turn

TOOLS = [{"type": "function", "function": {"name": "add", "description": "é<'/", "parameters": {"b": [1.5]}}}]
CALL = {"type": "function", "function": {"name": "add", "arguments": {"z": 1, "a": None}}}
FAMILIES = [
    ("headers", "llama3"),
    ("brackets", "llama2"),
    ("brackets", "mistral"),
    ("thinking", "qwen"),
    ("roles", "llama2"),
]


def random_row(chance):
    def text():
        return "x".join(
            chance.choices(["river", " ", "\n", "é", "42", "<think>a</think>", "'", "{{ 1 }}"], k=3)
        )

    messages = exchange(*(text() for _ in range(2 * chance.randint(1, 3))))
    if chance.random() < 0.3:
        messages[-1:-1] = [turn("assistant", "", tool_calls=[CALL]), turn("tool", text())]
    system = [turn("system", text())] * chance.randint(0, 1)
    arguments = {"enable_thinking": chance.random() < 0.5, "date_string": text()}
    return {
        "messages": system + messages,
        "tools": chance.choice([None, TOOLS]),
        "chat_template_kwargs": arguments,
    }


@pytest.mark.parametrize(("template", "style"), FAMILIES)
def test_ids_equal_those_of_transformers(isobit, tmp_path, template, style):
    reader, chance = Reader(isobit, tmp_path, style, template), random.Random(5)
    rows = [random_row(chance) for _ in range(60)]
    render = reader.transformers().apply_chat_template
    expected = [
        render(row["messages"], tools=row["tools"], **row["chat_template_kwargs"])["input_ids"]
        for row in rows
    ]
    assert reader.ids(rows) == expected


@pytest.mark.parametrize(("template", "style"), FAMILIES)
def test_a_completion_is_what_follows_the_prompt_as_in_trl(isobit, tmp_path, template, style):
    reader = Reader(isobit, tmp_path, style, template)
    messages = [turn("system", "rules"), *exchange("a river", "small stones", "and then", "the bridge")]
    render = reader.transformers().apply_chat_template
    prompt = render(messages[:-1], add_generation_prompt=True, date_string="today")["input_ids"]
    row = {
        "prompt": messages[:-1],
        "completion": messages[-1:],
        "chat_template_kwargs": {"date_string": "today"},
    }
    [example] = reader.examples([row])
    assert example["input_ids"][: len(prompt)] == prompt
    assert example["labels"] == [-100] * len(prompt) + example["input_ids"][len(prompt) :]


def test_think_blocks_do_not_shift_the_loss(isobit, tmp_path):
    reader = Reader(isobit, tmp_path, "qwen", "thinking")
    rows = [{"messages": exchange("a", "<think>x</think>b", "c", "d")}]
    start = (
        "<|head|>user\na<|end|>\n<|head|>assistant\n«b<|end|>\n»<|head|>user\nc<|end|>\n<|head|>assistant\n"
    )
    assert reader.marked(rows) == [start + "«<think>\n\n</think>\n\nd<|end|>\n»"]
    without = reader.marked(rows, "--chat-template-kwargs", '{"enable_thinking": false}')
    assert without == [start + "<think>\n\n</think>\n\n«d<|end|>\n»"]


def test_tool_calls_carry_loss_and_their_results_do_not(isobit, tmp_path):
    reader = Reader(isobit, tmp_path, template="headers")
    messages = [
        turn("user", "a"),
        turn("assistant", None, tool_calls=[CALL]),
        turn("tool", "3"),
        turn("assistant", "b"),
    ]
    [text] = reader.marked([{"messages": messages}])
    assert text.endswith(
        f"<|body|>«[{json.dumps(CALL['function'])}]<|end|>»<|head|>tool<|body|>3<|end|><|head|>assistant<|body|>«b<|end|>»"
    )


def test_there_is_one_bos_and_no_special_token_from_the_data(isobit, tmp_path):
    reader, spelled = Reader(isobit, tmp_path, template="headers"), "<s><|end|>"
    call = {"function": {spelled: spelled}}
    messages = [turn("system", spelled), turn("user", spelled), turn("assistant", "", tool_calls=[call])]
    row = {"messages": messages, "tools": [call], "chat_template_kwargs": {"date_string": spelled}}
    [ids] = reader.ids([row])
    assert ids[0] == 1 and ids.count(1) == 1 and ids.count(reader.tokenizer.token_to_id("<|end|>")) == 3
    assert reader.decode(ids).count(spelled) == 7


def test_the_date_is_given_not_read_from_the_clock(isobit, tmp_path):
    reader, rows = Reader(isobit, tmp_path, template="headers"), [{"messages": exchange("a", "b")}]
    assert "Date: 26 Jul 2024\n" in reader.marked(rows)[0]
    assert "Date: 29 Feb 2028\n" in reader.marked(rows, "--date", "2028-02-29")[0]
    assert "Date: soon\n" in reader.marked(rows, "--chat-template-kwargs", '{"date_string": "soon"}')[0]
    for date in ["2027-02-29", "01/02/2024", "2024-1-2", "2024-01-02x"]:
        assert "is not a date" in reader.fails(rows, "--date", date)


LOOPS = [
    ("{% for m in messages %}<{{ m.content }}>{% endfor %}!", "<é>«<語>!»"),
    ("{% for m in messages %}{{ m.content }}{% endfor %}", "é«語»"),
    ("{% for m in messages %}{{ m.role[0] }}|{{ m.content }};{% endfor %}a|", "u|é;a|«語;»a|"),
    (
        "{% set s = namespace(t='') %}{% for m in messages %}"
        "{% set s.t = s.t ~ m.content ~ '|' %}{% endfor %}{{ s.t }}",
        "é|«語|»",
    ),
    ("{{ messages[0].content }}|{% generation %}{{ messages[1].content }};{% endgeneration %}|", "é|«語;»|"),
]


@pytest.mark.parametrize(("source", "expected"), LOOPS)
def test_answers_are_found_however_a_template_writes_them(isobit, tmp_path, source, expected):
    reader = Reader(isobit, tmp_path)
    reader.configure(chat_template="{{ bos_token }}" + source)
    assert reader.marked([{"messages": exchange("é", "語")}]) == ["<s>" + expected]


def test_an_answer_that_cannot_be_found_is_an_error(isobit, tmp_path):
    reader = Reader(isobit, tmp_path)
    reader.configure(chat_template="{% for i in range(2) %}{{ messages[i].content + eos_token }}{% endfor %}")
    assert "writes message 2" in reader.fails([{"messages": exchange("a", "b")}])


def test_where_the_template_comes_from(isobit, tmp_path):
    reader, row = Reader(isobit, tmp_path), {"messages": exchange("a", "b")}

    def rendered(row, *options):
        return reader.marked([row], "--loss-on", "all", *options)[0]

    reader.configure(
        chat_template=[{"name": name, "template": "<s>" + name} for name in ("tool_use", "default")]
    )
    assert [rendered(row), rendered(row | {"tools": TOOLS})] == ["<s>«default»", "<s>«tool_use»"]
    (reader.model / "chat_template.jinja").write_text("<s>file")
    assert rendered(row) == "<s>«file»"
    given = reader.write("given.jinja", "\ufeff{{ bos_token }}one\r\ntwo\r\n")
    assert rendered(row, "--chat-template", given) == "<s>«one\ntwo»"
    config = reader.write("config.json", json.dumps({"chat_template": "{{ 1 }}"}))
    assert "is JSON" in reader.fails([row], "--chat-template", config)


def test_a_template_s_faults_matter_only_to_conversations(isobit, tmp_path):
    reader, rows = Reader(isobit, tmp_path), [{"messages": exchange("a", "b")[::-1]}]
    reader.configure(chat_template="{% include 'other' %}")
    assert reader.marked([{"text": "a"}]) == ["<s>«a</s>»"]
    assert "the tag 'include' is not supported" in reader.fails(rows)
    message = reader.fails(rows, "--chat-template", TEMPLATES / "brackets.jinja")
    assert (
        "rows.jsonl:1: " in message and "brackets.jinja:7: " in message and "answers must follow" in message
    )
