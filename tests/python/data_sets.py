"""Runs isobit data on folders that hold just a tokenizer, and reads its examples back."""

import itertools
import json
from pathlib import Path

import small_models
import tokenizer_styles
from tokenizers import Tokenizer

TEMPLATES = Path(__file__).parent / "templates"
CHAT_TOKENS = ["<|head|>", "<|body|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]


def turn(role, content, **more):
    return {"role": role, "content": content, **more}


def exchange(*texts):
    """Questions and answers in turn."""
    return [turn(("user", "assistant")[i % 2], text) for i, text in enumerate(texts)]


class Reader:
    """A tokenizer in one of tokenizer_styles' styles, with the test template of the given name."""

    def __init__(self, isobit, folder, style="llama3", template=None):
        self.isobit, self.folder, self.model = isobit, folder, folder / style
        self.model.mkdir(exist_ok=True)
        self.tokenizer = Tokenizer.from_str(tokenizer_styles.trained(style).to_str())
        self.tokenizer.add_special_tokens(CHAT_TOKENS)
        self.tokenizer.save(str(self.model / "tokenizer.json"))
        chat_template = template and (TEMPLATES / f"{template}.jinja").read_text()
        self.configure(chat_template=chat_template)

    def configure(self, **settings):
        config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<s>", "eos_token": "</s>"}
        (self.model / "tokenizer_config.json").write_text(json.dumps(config | settings))

    def write(self, name, content):
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    def arguments(self, data, options):
        """`data` is a path, or a list of rows."""
        path = small_models.write_jsonl(self.folder / "rows.jsonl", data) if isinstance(data, list) else data
        return ["data", "--model", self.model, "--data", path, *options]

    def run(self, data, *options):
        return self.isobit(*self.arguments(data, options))

    def fails(self, data, *options):
        return self.isobit.fails(*self.arguments(data, options))

    def examples(self, data, *options):
        return self.isobit.json(*self.arguments(data, options))

    def ids(self, data, *options):
        return [example["input_ids"] for example in self.examples(data, *options)]

    def decode(self, ids):
        return self.tokenizer.decode(ids, skip_special_tokens=False)

    def marked(self, data, *options):
        """Each example's text, with the targets between « and »."""
        texts = []
        for example in self.examples(data, *options):
            pairs = zip(example["input_ids"], example["labels"], strict=True)
            runs = itertools.groupby(pairs, key=lambda pair: pair[1] != -100)
            pieces = [(is_target, self.decode([token for token, _ in run])) for is_target, run in runs]
            texts.append("".join(f"«{text}»" if is_target else text for is_target, text in pieces))
        return texts

    def transformers(self):
        import transformers

        return transformers.PreTrainedTokenizerFast.from_pretrained(self.model)
