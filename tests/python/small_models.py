"""Small random models, a tokenizer for them and text to train them on.

Importing torch and transformers takes seconds, so only the functions that need them do it.
"""

import functools
import json
import random

VOCABULARY = 384
END, TURN_START, TURN_END = SPECIAL_TOKENS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "tie_word_embeddings": True,
    "bos_token_id": None,
    "eos_token_id": 0,
}
WORDS = (
    "the a river lantern carries finds quiet green miller daughter under beyond bridge morning and then "
    "slowly counts seven stones winter harbour keeps remembers small garden café naïve 42 north window"
)


def sample_text(words, seed=0):
    """Seeded sentences with the given number of words in all."""
    chance = random.Random(seed)
    chosen = chance.choices(WORDS.split(), k=words)
    return "".join(word + chance.choices([" ", ", ", ".\n"], [8, 1, 1])[0] for word in chosen)


def random_documents(lengths, seed=0):
    chance = random.Random(seed)
    return [chance.choices(range(VOCABULARY), k=length) for length in lengths]


def write_ids(path, documents):
    return write_jsonl(path, ({"input_ids": ids} for ids in documents))


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@functools.cache
def trained_tokenizer():
    """Byte-level BPE whose first ids are SPECIAL_TOKENS."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=SPECIAL_TOKENS,
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([sample_text(2000)], trainer)
    return tokenizer


def write_tokenizer(folder):
    trained_tokenizer().save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END, "chat_template": CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_model(folder, family, *, seed=0, dtype="float32", max_shard_size="1GB", **config):
    """Other keywords override SHAPE in the model's config."""
    import torch
    import transformers

    transformers.logging.disable_progress_bar()
    family_shape = {"head_dim": 32} if family == "qwen3" else {}
    settings = transformers.AutoConfig.for_model(family, **{**SHAPE, **family_shape, **config})
    model = transformers.AutoModelForCausalLM.from_config(settings)
    # transformers starts biases at 0 and norms at 1, which would hide a fault that ignores them, and its
    # small matrices would make attention nearly uniform.
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            spread = parameter.shape[1] ** -0.5 if parameter.ndim == 2 else 0.2
            parameter.normal_(1.0 if "norm" in name else 0.0, spread, generator=generator)
    model.to(getattr(torch, dtype)).save_pretrained(folder, max_shard_size=max_shard_size)
    write_tokenizer(folder)


def load_model(folder):
    """The model as transformers reads it, in f32, with nothing missing or left over."""
    import torch
    import transformers

    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values()), report
    return model
