"""isobit tokenize against Hugging Face's tokenizers."""

import json
import random
from pathlib import Path

import huggingface_hub
import pytest
from tokenizer_styles import STYLES, hard_text, trained
from tokenizers import Tokenizer

SHORT_TEXTS = ["", " ", "a</s>b", " a <s> b ", "<s>", "Word", "▁a"]


@pytest.fixture
def tokenize(isobit, tmp_path):
    """Tokenizes with a Tokenizer, or with the content of a tokenizer.json."""

    def run(tokenizer, text, *flags, fails=False):
        if isinstance(tokenizer, Tokenizer):
            tokenizer = tokenizer.to_str()
        content = tokenizer if isinstance(tokenizer, str) else json.dumps(tokenizer, indent=1)
        (tmp_path / "tokenizer.json").write_bytes(content.encode())
        arguments = ["tokenize", "--model", tmp_path, *flags]
        return (
            isobit.fails(*arguments, input=text)
            if fails
            else isobit.json(*arguments, input=text, timeout=60)[0]
        )

    return run


def tiny(vocabulary, merges=(), model=None, **parts):
    ids = {token: index for index, token in enumerate(vocabulary)}
    return {"model": {"type": "BPE", "vocab": ids, "merges": list(merges), **(model or {})}, **parts}


@pytest.mark.parametrize("style", STYLES)
def test_ids_equal_those_of_tokenizers(tokenize, style):
    tokenizer = trained(style)
    for text in [*SHORT_TEXTS, hard_text(20000, seed=1)]:
        assert tokenize(tokenizer, text) == tokenizer.encode(text).ids


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "openai-community/gpt2"])
def test_published_tokenizers(isobit, name):
    path = huggingface_hub.try_to_load_from_cache(name, "tokenizer.json")
    if not isinstance(path, str):
        pytest.skip(f"not in the cache; `isobit tokenize --model {name} < /dev/null` fetches it")
    text = hard_text(30000, seed=2)
    expected = Tokenizer.from_file(path).encode(text).ids
    assert isobit.json("tokenize", "--model", Path(path).parent, input=text) == [expected]


@pytest.mark.parametrize("style", ["llama2", "mistral", "llama3", "qwen"])
def test_special_tokens_can_stay_text_and_be_left_out(tokenize, style):
    tokenizer = Tokenizer.from_str(trained(style).to_str())
    tokenizer.encode_special_tokens = True
    text = hard_text(3000, seed=3)
    expected = tokenizer.encode(text, add_special_tokens=False).ids
    assert tokenize(tokenizer, text, "--literal", "--no-add-special") == expected


@pytest.mark.parametrize("ignore_merges", [False, True])
def test_no_merge_turns_text_into_a_special_token(tokenize, ignore_merges):
    special = [{"id": 2, "content": "ab", "special": True}]
    tokenizer = tiny(["a", "b", "ab"], ["a b"], {"ignore_merges": ignore_merges}, added_tokens=special)
    assert tokenize(tokenizer, "ab") == [2]
    assert tokenize(tokenizer, "ab", "--literal") == [0, 1]


@pytest.mark.parametrize(("ignore_merges", "expected"), [(True, [4]), (False, [3, 2])])
def test_ignore_merges(tokenize, ignore_merges, expected):
    assert (
        tokenize(tiny(["a", "b", "c", "ab", "abc"], ["a b"], {"ignore_merges": ignore_merges}), "abc")
        == expected
    )


def test_nfc_applies_only_where_declared(tokenize):
    assert tokenize(trained("qwen"), "e\u0301") == tokenize(trained("qwen"), "é")
    assert tokenize(trained("llama3"), "e\u0301") != tokenize(trained("llama3"), "é")


def test_space_after_a_special_token(tokenize):
    vocabulary, merges = ["▁", "a", "b", "▁a", "▁b", "</s>"], ["▁ a", "▁ b"]
    base = tiny(vocabulary, merges, added_tokens=[{"id": 5, "content": "</s>", "special": True}])
    prepend = {"type": "Prepend", "prepend": "▁"}
    first = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    assert tokenize({**base, "normalizer": prepend}, "a</s>b") == [3, 5, 4]
    assert tokenize({**base, "pre_tokenizer": first}, "a</s>b") == [3, 5, 2]


def test_letters_and_numbers_are_those_of_unicode_16(tokenize):
    tokenizer = json.loads(trained("llama3").to_str())
    tokenizer["pre_tokenizer"]["pretokenizers"][0].update(
        pattern={"Regex": r"[^\p{L}\p{N}]+"}, behavior="Removed"
    )
    text = "".join(map(chr, [*range(0xD800), *range(0xE000, 0x32400)]))
    assert tokenize(tokenizer, text) == Tokenizer.from_str(json.dumps(tokenizer)).encode(text).ids


def test_merges_in_any_order_of_rank(tokenize):
    """Converted SentencePiece models list merges that make a token before those that make its parts."""
    chance = random.Random(4)
    for _ in range(20):
        vocabulary, merges = list("abc"), []
        for _ in range(25):
            pair = chance.choices(vocabulary[:12], k=2)
            merges.append(pair)
            vocabulary = list(dict.fromkeys([*vocabulary, "".join(pair)]))
        chance.shuffle(merges)
        tokenizer, text = tiny(vocabulary, merges), "".join(chance.choices("abc", k=500))
        assert tokenize(tokenizer, text) == Tokenizer.from_str(json.dumps(tokenizer)).encode(text).ids


@pytest.mark.parametrize("style", ["llama2", "qwen"])
@pytest.mark.parametrize("unit", [" ", "\n ", "the", "."])
def test_a_huge_word_ends_in_time(tokenize, style, unit):
    """A quadratic step would take hours on a million characters."""
    text = unit * (1_000_000 // len(unit)) + "x"
    assert trained(style).decode(tokenize(trained(style), text)) == text


def test_layout_of_the_file_does_not_matter(tokenize):
    document, text = json.loads(trained("llama2").to_str()), hard_text(500, seed=5)
    assert "\0" in document["model"]["vocab"]
    expected = trained("llama2").encode(text).ids
    assert tokenize("\ufeff" + json.dumps(document, indent=2).replace("\n", "\r\n"), text) == expected
    assert tokenize(json.dumps(document, sort_keys=True, separators=(",", ":")), text) == expected


def test_tokens_listed_only_in_the_tokenizer_config(tokenize, tmp_path):
    settings = {
        "added_tokens_decoder": {"7": {"content": "<x>", "special": True}},
        "model_max_length": 10**30,
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    assert tokenize(tiny("a"), "a<x>") == [0, 7]


def split_at(pattern):
    return tiny("a", pre_tokenizer={"type": "Split", "pattern": {"Regex": pattern}})


@pytest.mark.parametrize(
    ("tokenizer", "message"),
    [
        (tiny("a", model={"type": "Unigram"}), '"Unigram" is not implemented'),
        (tiny("a", model={"dropout": 0.1}), '"dropout"'),
        (tiny("a", model={"end_of_word_suffix": "</w>"}), '"end_of_word_suffix"'),
        (tiny("a", normalizer={"type": "Precompiled"}), 'normalizer "Precompiled"'),
        (tiny("a", pre_tokenizer={"type": "UnicodeScripts"}), 'pre-tokenizer "UnicodeScripts"'),
        (tiny("a", post_processor={"type": "BertProcessing"}), 'post-processor "BertProcessing"'),
        (tiny("a", decoder={"type": "WordPiece"}), 'decoder "WordPiece"'),
        (
            tiny("a", normalizer={"type": "Sequence", "normalizers": [{"type": "NFC"}] * 40}),
            "more than 32 steps",
        ),
        (split_at("("), "cannot compile"),
        (split_at("a*"), "can match no text"),
        (split_at("[a-z&&[^b]]"), '"&&" is not implemented'),
        (tiny("a", ["a b"]), "tokenizer.json:8: a merge uses"),
        (tiny("a", model={"vocab": {"a": 0, "b": 0}}), "tokenizer.json:6: two tokens have the id 0"),
        (tiny("a", model={"vocab": {"a": 10**12}}), "is not from 0 to"),
        ('{"model": {"vocab": {\n"a": 0\n}, "merges": []},\n oops}', "tokenizer.json:4: not valid JSON"),
        ('{"model": {"vocab": {"a": 0', "not valid JSON"),
        ("", "not valid JSON"),
        ("[]", 'must have a "vocab"'),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "",
)
def test_what_is_wrong_or_not_implemented_is_named(tokenize, tokenizer, message):
    assert message in tokenize(tokenizer, "a", fails=True)


def test_text_that_cannot_be_tokenized(tokenize):
    assert b"byte 7, on its line 2" in tokenize(tiny("a"), b"ok\ncaf\xe9", fails=True)
    assert "combining marks" in tokenize(trained("qwen"), "a" + "\u0301\u0323" * 100_000, fails=True)


def test_the_table_has_one_line_for_each_token(isobit, tmp_path):
    (tmp_path / "tokenizer.json").write_text(json.dumps(tiny("é\n")))
    assert isobit("tokenize", "--model", tmp_path, input="é\n").stdout == "0\té\n1\t\\x0A\n"
