"""Tokenizers trained in the style of each model family, and hard text for them."""

import functools
import json
import random

import small_models
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, processors, trainers
from tokenizers import pre_tokenizers as pre

LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_WORDS = LLAMA3_WORDS.replace("{1,3}", "")
FRAGMENTS = [
    *small_models.WORDS.split(),
    *["I'm", "DON'T", "it's", "we'LL", "'ſ", "’s", "1234567", "3.14", "½²", "٣٤٥", "Ⅻ", "x_y", "-->", "$5"],
    *["Привет", "Ελλάς", "ΟΔΟΣ", "İı", "مرحبا", "שָׁלוֹם", "नमस्ते", "ড়", "สวัสดี", "你好，世界。", "がんばれ", "ｶﾞ"],
    *[
        "한국어",
        "\u1112\u1161\u11ab",
        "e\u0301",
        "é",
        "a\u0323\u0307",
        "a\u0307\u0323",
        "\u212b",
        "ﬁ",
        "\u0958",
    ],
    *[
        "🙂",
        "👨‍👩‍👧",
        "🇯🇵",
        "👍🏽",
        "❤️",
        "\U0010ffff",
        "\ufffd",
        "\ufeff",
        "\x00",
        "\x04",
        "\x1c",
        "\x7f",
        "\xad",
    ],
    *[" "] * 12,
    *["  ", "    ", "\n", "\n\n", "\r\n", "\r", "\t", "\x0b", "\x0c", "\x85", "\xa0", "\u180e", "\u2003"],
    *["\u200b", "\u2028", "\u3000", "▁", "Ġ", '"', "\\", ".", "...", "!?", "<0x41>"],
    *[
        "<s>",
        "</s>",
        "<unk>",
        "<|endoftext|>",
        "<|im_end|>",
        "<|im_",
        "<think>",
        "<think>>",
        "[L]",
        "[R]",
        "Word",
    ],
]


def hard_text(fragments, seed):
    return "".join(random.Random(seed).choices(FRAGMENTS, k=fragments))


def train(normalizer=None, pre_tokenizer=None, alphabet=(), **model):
    tokenizer = Tokenizer(models.BPE(**model))
    tokenizer.normalizer = normalizer
    tokenizer.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(
        vocab_size=900,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=list(alphabet),
        show_progress=False,
    )
    # Without emoji here, some characters are outside every alphabet but that of bytes.
    lines = (hard_text(12, seed) for seed in range(1000, 2000))
    tokenizer.train_from_iterator(
        (line for line in lines if max(line) < "\U00010000" and "<" not in line), trainer
    )
    return tokenizer


def add_bos():
    return processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])


def sentencepiece(normalizer=None, pre_tokenizer=None):
    trained = json.loads(
        train(normalizer, pre_tokenizer, unk_token="<unk>", fuse_unk=True, byte_fallback=True).to_str()
    )
    vocabulary = trained["model"]["vocab"]
    vocabulary.update({f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)})
    tokenizer = Tokenizer.from_str(json.dumps(trained))
    tokenizer.post_processor = add_bos()
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return tokenizer


def byte_level(pre_tokenizer, normalizer=None, **model):
    tokenizer = train(normalizer, pre_tokenizer, pre.ByteLevel.alphabet(), **model)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def split_into_bytes(pattern):
    return pre.Sequence(
        [pre.Split(Regex(pattern), "isolated"), pre.ByteLevel(add_prefix_space=False, use_regex=False)]
    )


def llama2():
    return sentencepiece(normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]))


def llama3():
    tokenizer = byte_level(split_into_bytes(LLAMA3_WORDS), ignore_merges=True)
    tokenizer.post_processor = processors.Sequence([processors.ByteLevel(), add_bos()])
    return tokenizer


def qwen():
    tokenizer = byte_level(split_into_bytes(QWEN_WORDS), normalizers.NFC())
    tokenizer.add_special_tokens(["<|endoftext|>", "<|im_end|>"])
    tokenizer.add_tokens([AddedToken("<think>", normalized=False)])
    return tokenizer


def with_odd_added_tokens(tokenizer):
    tokenizer.add_tokens(
        [
            AddedToken("[L]", lstrip=True, normalized=False),
            AddedToken("[R]", rstrip=True, normalized=False),
            AddedToken("Word", single_word=True, normalized=False),
            AddedToken("<think>", normalized=True),
            AddedToken("<think>>", normalized=True),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return tokenizer


def split_by(behavior, invert):
    return lambda: train(None, pre.Split(Regex(r"[\s.e]"), behavior, invert), unk_token="<unk>")


STYLES = {
    "llama2": llama2,
    "mistral": lambda: sentencepiece(None, pre.Metaspace(prepend_scheme="first", split=False)),
    "llama3": llama3,
    "qwen": qwen,
    "metaspace-split": lambda: sentencepiece(normalizers.NFKC(), pre.Metaspace()),
    "metaspace-never": lambda: sentencepiece(normalizers.NFD(), pre.Metaspace(prepend_scheme="never")),
    "added-llama2": lambda: with_odd_added_tokens(llama2()),
    "added-prefix-space": lambda: with_odd_added_tokens(byte_level(pre.ByteLevel(add_prefix_space=True))),
    "falcon": lambda: byte_level(
        pre.Sequence([pre.Punctuation("contiguous"), pre.ByteLevel(add_prefix_space=False), pre.Digits()])
    ),
    "lowercase": lambda: train(
        normalizers.Sequence(
            [normalizers.NFKD(), normalizers.Lowercase(), normalizers.Replace(Regex(r"\.+"), "")]
        ),
        pre.WhitespaceSplit(),
        unk_token="<unk>",
        fuse_unk=True,
    ),
    **{
        behavior + "-inverted" * invert: split_by(behavior, invert)
        for behavior in ["removed", "merged_with_previous", "merged_with_next", "contiguous"]
        for invert in [False, True]
    },
}


@functools.cache
def trained(style):
    return STYLES[style]()
