"""A model that says set things: each token has one successor, whatever came before it."""

import json

import numpy as np
from safetensors.numpy import save_file

END, BOS, CALLS = "<|end|>", "<|bos|>", "[TOOL_CALLS]"
WIDTH = 64

# A prompt's last character starts the script of that name. The end token follows each script.
SCRIPTS = {
    "1": [b"ok E", b"N", b"D!"],
    "2": [b"5 \xe2\x82", b"\xac", b" each"],
    "3": [
        b"Let me look.",
        b"\n<tool",
        b'_call>\n{"name": "weather", "argu',
        b'ments": {"city": "K\xc3\xb6ln", "days": 0.1}}\n</tool_call>',
        b'\n<tool_call>{"name": "time"}</tool_call>',
    ],
    "4": [CALLS.encode(), b' [{"name": "weather", ', b'"parameters": {}}]'],
    "5": [b"<tool_call>", b'{"name": "launch", "arguments": {}}</tool_call>'],
    "6": [b"red\x1b[31m"],
}
# This character's script repeats it for ever.
ENDLESS = "~"

TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for message in messages %}|{{ message.role }}:"
    "{% for call in message.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}"
    "{{ '' + message.content }}{% endfor %}"
)


def spell(piece):
    """In the alphabet of byte-level tokenizers."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return "".join(chr(byte if byte in printable else 256 + others.index(byte)) for byte in piece)


def write_tokenizer(folder, pieces):
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

    tokenizer = Tokenizer(models.BPE({spell(piece): id for id, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([END, BOS, CALLS])
    bos = (BOS, tokenizer.token_to_id(BOS))
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[bos])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"bos_token": BOS, "eos_token": END, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def write_scripted_model(folder):
    """Ids below 256 are the bytes, 256 is END and 257 is BOS."""
    spoken = [piece for script in SCRIPTS.values() for piece in script]
    pieces = list(
        dict.fromkeys([*(bytes([byte]) for byte in range(256)), END.encode(), BOS.encode(), *spoken])
    )
    write_tokenizer(folder, pieces)
    successors = {ENDLESS.encode(): ENDLESS.encode()}
    for name, script in SCRIPTS.items():
        successors |= zip([name.encode(), *script], script, strict=False)

    # A token with a successor has a channel of its own. All others share channel 0, which says END.
    embedding, head = np.zeros((2, len(pieces), WIDTH), np.float32)
    embedding[:, 0], head[256, 0] = 1, 8
    for channel, (piece, successor) in enumerate(successors.items(), 1):
        embedding[pieces.index(piece)] = np.eye(WIDTH)[channel]
        head[pieces.index(successor), channel] = 8
    tensors = {"model.embed_tokens": embedding, "lm_head": head}
    for name in ["norm", "layers.0.input_layernorm", "layers.0.post_attention_layernorm"]:
        tensors[f"model.{name}"] = np.ones(WIDTH, np.float32)
    for name in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        tensors[f"model.layers.0.{name}_proj"] = np.zeros((WIDTH, WIDTH), np.float32)
    save_file({f"{name}.weight": values for name, values in tensors.items()}, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": len(pieces),
        "hidden_size": WIDTH,
        "intermediate_size": WIDTH,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 1 << 17,
        "tie_word_embeddings": False,
        "eos_token_id": 256,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder
