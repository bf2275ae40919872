"""The template language against Jinja as transformers sets it up, and its refusals and limits."""

import random

import pytest
from data_sets import TEMPLATES, Reader, exchange

MESSAGES = exchange("a", "b")
VARIABLES = {
    "word": "Café!",
    "spaced": "\u2003\x1c a  b\xa0c \n",
    "odd": 'q"\\\b\f\n\x00\x1f\x7f\xadé\u2028🙂</',
    "numbers": [3, 1, 2],
    "reals": [0.1, 100.0, 1e16, 1e15, 1e-4, 1.5e-5, -0.0, 1 / 3, 5e-324, 123456.789],
    "table": {"z": "é<'/", "a": [1, 2]},
    "people": [{"name": "Ada", "age": 36, "pet": "cat"}, {"name": "Bo", "age": 4}],
}
ROWS = [{"messages": MESSAGES, "chat_template_kwargs": VARIABLES}]


@pytest.fixture(scope="module")
def reader(isobit, tmp_path_factory):
    return Reader(isobit, tmp_path_factory.mktemp("jinja"))


@pytest.fixture(scope="module")
def oracle(reader):
    tokenizer = reader.transformers()
    return lambda source: tokenizer.apply_chat_template(
        MESSAGES, chat_template=source, tokenize=False, **VARIABLES
    )


def rendered(reader, source):
    reader.configure(chat_template=source)
    [ids] = reader.ids(ROWS, "--loss-on", "all", "--seq-len", 10**6)
    return reader.decode(ids)


@pytest.mark.parametrize("line", (TEMPLATES / "language.txt").read_text(encoding="utf-8").splitlines())
def test_constructs_render_as_in_transformers(reader, oracle, line):
    source = line.replace("⏎", "\n")
    assert rendered(reader, source) == oracle(source)


def test_tojson_keeps_order_and_escapes_nothing(reader):
    assert rendered(reader, "{{ table | tojson }}") == '{"z": "é<\'/", "a": [1, 2]}'


def test_random_white_space_around_tags(reader, oracle):
    chance = random.Random(2)

    def piece():
        left, right = chance.choices(["", "", "-", "+"], k=2)
        tags = [
            f"{{%{left} set x = 1 {right}%}}",
            f"{{#{left} c {right}#}}",
            f"{{{{{left} 1 {right.strip('+')}}}}}",
        ]
        return chance.choice([*tags, " ", "\t", "\n", "\n", "\r\n", "x", "\xa0"])

    source = "".join(piece() for _ in range(4000))
    assert rendered(reader, source) == oracle(source)


def test_random_slices_arithmetic_and_floats(reader, oracle):
    chance = random.Random(3)

    def line():
        start, stop = chance.choices(["", *range(-7, 8)], k=2)
        part = f"[{start}:{stop}:{chance.choice(['', -3, -1, 1, 2])}]"
        a, b, c = chance.choices([-7, -2, 1, 3, 10], k=3)
        first, second = chance.choices(["+", "-", "*", "//", "%", "<", "==", "and", "or"], k=2)
        real = chance.uniform(-1, 1) * 10.0 ** chance.randint(-20, 20)
        return f"{{{{ word{part}, numbers{part}, {a} {first} {b} {second} {c}, {real} }}}}"

    source = "\n".join(line() for _ in range(300))
    assert rendered(reader, source) == oracle(source)


REFUSALS = [
    ("{% import 'x' as y %}", "the tag 'import' is not supported"),
    ("{% raw %}{% endraw %}", "the tag 'raw' is not supported"),
    ("{{ word | wordwrap }}", "the filter 'wordwrap' is not supported"),
    ("{{ word is escaped }}", "the test 'escaped' is not supported"),
    ("{{ word.zfill(3) }}", "the method 'zfill' on this kind of value is not supported"),
    ("{{ people | join(attribute='name') }}", "the argument 'attribute' of join is not supported"),
    ("{{ '%s' % 1 }}", "formatting a string with % is not supported"),
    ("{{ dict(**table) }}", "unpacking with ** is not supported"),
    ("{% for x in numbers recursive %}{% endfor %}", "a recursive loop is not supported"),
    ("{% for x in numbers %}{{ loop.depth }}{% endfor %}", "loop.depth is not supported"),
    ("{{ strftime_now('%s') }}", "the date format '%s' is not supported"),
    ("{{ missing.key }}", "'missing' is undefined"),
    ("{{ word + 1 }}", "+ cannot take an integer"),
    ("{{ 1 // 0 }}", "division by zero"),
    ("{{ 9223372036854775807 + 1 }}", "the result of + does not fit"),
    ("{% if 1 %}\n{% endfor %}", "this block has no {% endif %} by line 3"),
    ("{% endif %}", "{% endif %} belongs to no open block"),
    ("{% break %}", "break and continue must be directly inside a loop"),
    ("{{ 'open }}", "a string is never closed"),
    ("{{ 1 + }}", "expected a value, not '}}'"),
    ("{{ " + "(" * 5000 + " }}", "the template or its data is nested over 400 deep"),
    ("{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "the template or its data is nested over 400 deep"),
    ("{{ range(10000000) }}", "a range has over 100000 items"),
    ("{{ 'abcdefgh' * 1000000 * 1000000 }}", "the template needs over 512 MiB"),
    (
        "{% set s = 'a' * 1000000 %}{% for i in range(999) %}{{ s | length }}{% endfor %}",
        "the template takes over",
    ),
]


@pytest.mark.parametrize(("source", "message"), REFUSALS, ids=[message for _, message in REFUSALS])
def test_a_refusal_names_the_construct_and_its_line(reader, source, message):
    reader.configure(chat_template="first line\n" + source)
    assert f"chat_template:2: {message}" in reader.fails(ROWS)
