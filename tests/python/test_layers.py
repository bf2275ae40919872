"""Each layer, loss and optimizer of the C library in f32, against PyTorch in f64.

The cases are in tests/c/support/layer_cases.c. Their operands are numbered in the order of their making, and
the last one weighs the result, whose mean is then the loss.
"""

import functools
import subprocess

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file


def cnn(x, weight1, bias1, weight2, bias2, weight3, bias3):
    x = F.conv2d(x / 8, weight1, bias1, padding=1).tanh()
    x = F.conv2d(F.max_pool2d(x + x.relu(), 2), weight2, bias2, (1, 2), (1, 2))
    return F.linear(F.max_pool2d(x.relu(), 2, 1).flatten(1), weight3, bias3)


def shapes(x, other):
    x = x.transpose(1, 3)
    y = torch.cat([x, other, x.narrow(2, 2, 4)], -2)
    return y.reshape(len(y), y.shape[2], -1)


def rope(x):
    half = x.shape[3] // 2
    angles = torch.arange(x.shape[1])[:, None, None] * 10000 ** (-torch.arange(half).double() / half)
    turned = torch.complex(x[..., :half], x[..., half:]) * torch.polar(torch.ones_like(angles), angles)
    return torch.cat([turned.real, turned.imag], -1)


def attention(*operands, causal=False):
    heads_first = [x.transpose(1, 2) for x in operands]
    return F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=True).transpose(1, 2)


def attention_stages(queries, keys, values, bias):
    keys, values = (x.repeat_interleave(2, 2).transpose(1, 2) for x in (keys, values))
    scores = queries.transpose(1, 2) @ keys.mT * 0.3
    masked = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(2), -torch.inf)
    weights = masked.softmax(-1)
    mean = (weights * scores).sum(-1, keepdim=True)
    return ((weights + (masked + bias).softmax(-1)) @ values + mean).transpose(1, 2)


def on_labels(loss):
    return lambda x, labels: loss(x.transpose(1, 2), labels, reduction="none")


def kinked(a, b):
    """Ties give the slope to the first operand."""
    larger, smaller = torch.where(a >= b, a, b), torch.where(a <= 0.5, a, 0.5)
    return larger * b.abs() + smaller + torch.where(a >= b, a * 2, -b) + (a > 1)


LAYERS = {
    "linear": F.linear,
    "tied_embedding": lambda ids, table: F.linear(F.embedding(ids, table), table * 0.5 + 0.125),
    "conv2d": functools.partial(F.conv2d, stride=2, padding=(2, 1), dilation=(2, 1)),
    "wide_conv2d": functools.partial(F.conv2d, stride=2, padding=(1, 0)),
    "pooled_conv2d": lambda *operands: F.max_pool2d(F.conv2d(*operands, padding=1).relu(), 2),
    "sparse_conv2d": lambda x, weight: F.max_pool2d(F.conv2d(x, weight, None, (2, 1), (2, 0), (1, 2)), 2),
    "max_pool2d": lambda x: F.max_pool2d(x, (3, 2), (2, 1), (1, 1)),
    "avg_pool2d": lambda x: F.avg_pool2d(x, (2, 3), padding=(0, 1)),
    "cnn": cnn,
    "rms_norm": lambda x, weight: F.rms_norm(x, weight.shape, weight, 1e-5),
    "layer_norm": lambda x, weight, bias: F.layer_norm(x, weight.shape, weight, bias),
    "group_norm": lambda x, weight, bias: F.group_norm(x, 3, weight, bias),
    "softmax": lambda x: x.masked_fill(torch.ones(x.shape[1:]).triu(2).bool(), -torch.inf).softmax(-1),
    "log_softmax": lambda x: x.log_softmax(1),
    "sum": lambda x: x.sum(2, keepdim=True),
    "broadcast": lambda x, column, row, one, down, across: (one - 0.75 * (x * column + row)) * down + across,
    "shapes": shapes,
    "rope": rope,
    "causal_attention": functools.partial(attention, causal=True),
    "attention": attention,
    "attention_stages": attention_stages,
    "matmul": torch.matmul,
    "mse": functools.partial(F.mse_loss, reduction="none"),
    "cross_entropy": on_labels(F.cross_entropy),
    "nll": on_labels(F.nll_loss),
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    "smooth_formula": lambda a, b: F.softplus(-a) / (b * b + 1).sqrt() - (b.exp2() + 2).log2() * a.erf(),
    "kinked_formula": kinked,
}
LABELLED = {"tied_embedding": 0, "cross_entropy": 1, "nll": 1}

ADAM = {"betas": (0.8, 0.95), "eps": 1e-4}
# The optimizer, the bias's decay and the clipping norm.
OPTIMIZERS = {
    "sgd": (torch.optim.SGD, 0, 0.05),
    "momentum": (functools.partial(torch.optim.SGD, momentum=0.9), 0.1, torch.inf),
    "momentum_bf16": (functools.partial(torch.optim.SGD, momentum=0.9), 0, 0.5),
    "adam": (functools.partial(torch.optim.Adam, **ADAM), 0, torch.inf),
    "adamw": (functools.partial(torch.optim.AdamW, **ADAM), 0, 0.05),
    "adamw_bf16": (functools.partial(torch.optim.AdamW, **ADAM), 0, torch.inf),
}


@pytest.fixture(scope="module")
def folder(isobit, tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    subprocess.run([isobit.path.parent / "test_layers", "--write", folder], check=True)
    return folder


def trials(folder, name):
    """Each seed's results, and its operands."""
    for seed in (1, 2, 3):
        results = load_file(folder / f"{name}.{seed}.safetensors")
        count = sum(key.startswith("leaf") for key in results)
        leaves = [results[f"leaf{i}"] for i in range(count)]
        yield (
            results,
            [
                x.view(torch.int32).long() if LABELLED.get(name) == i else x.double().requires_grad_()
                for i, x in enumerate(leaves)
            ],
        )


def assert_close(got, expected):
    """Within 1e-6 + 1e-5 |expected|, once both are scaled so that the largest value is 1."""
    scale = expected.abs().max().item() or 1
    torch.testing.assert_close(got.double() / scale, expected / scale, atol=1e-6, rtol=1e-5)


def assert_layer(layer, results, leaves, targets=None):
    y = layer(*leaves[:-1])
    ((y * leaves[-1]).sum() / (targets or y.numel())).backward()
    assert_close(results["result"], y.detach())
    for i, x in enumerate(leaves):
        if x.requires_grad:
            assert_close(results[f"gradient{i}"], x.grad)


def test_every_case_has_a_twin(folder):
    assert {path.name.split(".")[0] for path in folder.iterdir()} == {*LAYERS, *OPTIMIZERS, "dropout"}


@pytest.mark.parametrize("name", LAYERS)
def test_layer(folder, name):
    for results, leaves in trials(folder, name):
        targets = (leaves[1] >= 0).sum() if LABELLED.get(name) == 1 else None
        assert_layer(LAYERS[name], results, leaves, targets)


def test_dropout(folder):
    """The backward pass draws its own mask, so its gradient is checked against a mask read from itself."""
    dropped = total = 0
    for results, (x, weights) in trials(folder, "dropout"):
        kept = results["gradient1"] != 0
        assert_close(results["gradient1"], (x * kept / 0.7 / x.numel()).detach())
        assert_close(results["gradient0"] * (x != 0), (weights * kept / 0.7 / x.numel()).detach())
        assert_close(results["result"], x.detach() * (results["result"] != 0) / 0.7)
        dropped, total = dropped + (~kept & (x != 0)).sum(), total + (x != 0).sum()
    assert abs(dropped / total - 0.3) < 4 * (0.21 / total) ** 0.5


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizer(folder, name):
    """Each step has two batches of different sizes, which must weigh as one."""
    make, bias_decay, clip = OPTIMIZERS[name]
    for results, (x, weight, bias, weights) in trials(folder, name):
        groups = [{"params": [weight], "weight_decay": 0.1}, {"params": [bias], "weight_decay": bias_decay}]
        optimizer = make(groups, lr=0.05)
        for _ in range(3):
            optimizer.zero_grad()
            (
                F.linear(torch.cat([x, x[:1]]), weight, bias) * torch.cat([weights, weights[:1]])
            ).mean().backward()
            torch.nn.utils.clip_grad_norm_([weight, bias], clip)
            optimizer.step()
        for got, expected in ((results["updated1"], weight), (results["updated2"], bias)):
            # Three steps of 0.05, from moments of eight bits.
            atol = 2e-3 if name.endswith("bf16") else 1e-6
            torch.testing.assert_close(got.double(), expected.detach(), atol=atol, rtol=1e-5)
