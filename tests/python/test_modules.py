"""isobit.nn and isobit.optim beside PyTorch, and the Python examples."""

import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from isobit import InvalidError, nn, optim
from isobit.nn import functional as F

# The package loads the plain build, so the sanitizers would see nothing.
pytestmark = pytest.mark.slow

ROOT = Path(__file__).resolve().parents[2]
FASHION = Path("/usr/share/datasets/fashion-mnist")


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected.detach().numpy(), atol=1e-6, rtol=1e-5)


def perceptron(nn=nn):
    return nn.Sequential(nn.Linear(7, 9), nn.Tanh(), nn.Linear(9, 3))


def twins(make):
    """isobit's module in f32 and PyTorch's in f64, with the same parameters."""
    import torch

    torch.manual_seed(0)
    theirs = make(torch.nn)
    for parameter in theirs.parameters():
        parameter.data += 0.1 * torch.randn_like(parameter)
    ours = make(nn).to("cpu", math="f32")
    ours.load_state_dict(theirs.state_dict())
    return ours, theirs.double()


def bits(model):
    return b"".join(values.tobytes() for values in model.state_dict().values())


def take_steps(model, optimizer, steps):
    for step in steps:
        F.mse_loss(model(normal(5, 7, seed=step)), normal(5, 3)).backward()
        optimizer.step()


LAYERS = {
    "Linear": (7, 5, False),
    "Conv2d": (4, 3, (3, 2), (2, 1), (1, 0), (1, 2)),
    "MaxPool2d": ((3, 2), (2, 1), (1, 0)),
    "AvgPool2d": (3, 2, 1),
    "RMSNorm": (7,),
    "LayerNorm": (7,),
    "GroupNorm": (2, 4),
    "Flatten": (2,),
    "Softmax": (1,),
    "LogSoftmax": (-1,),
    **dict.fromkeys(["ReLU", "SiLU", "GELU", "Sigmoid", "Tanh"], ()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers_agree_with_pytorch(name):
    import torch

    ours, theirs = twins(lambda nn: nn.Sequential(nn.Linear(6, 7), getattr(nn, name)(*LAYERS[name])))
    x = torch.tensor(normal(3, 4, 5, 6))
    expected = theirs(x.double())
    assert_close(torch.from_dlpack(ours(x)), expected)
    target = normal(*expected.shape, seed=1)
    nn.MSELoss()(ours(x), target).backward()
    torch.nn.MSELoss()(expected, torch.tensor(target).double()).backward()
    for mine, reference in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(mine.grad, reference.grad)


def test_operators_on_several_inputs_agree_with_pytorch():
    import torch

    def compute(model, cat, a, b):
        p, q = model(a), model(b)  # these start at the same input of the graph
        mixed = cat([(2 - p) * q / 3 - 1 / (2 + q * q), -p + 1, q - p / (q * q + 1), model(b - a)], 1)
        return mixed.view(-1, 3, 4).transpose(1, 2).narrow(1, 1, 2).sum(-1) + a.narrow(1, 0, 2)

    class Mixer(nn.Module):
        def forward(self, a, b):
            return compute(self.inner, F.cat, a, b)

    mixer = Mixer()
    mixer.inner, theirs = twins(perceptron)
    mixer.to(math="f32")
    for size in (4, 5):
        a, b = torch.tensor(normal(size, 7)).double(), torch.tensor(normal(size, 7, seed=1)).double()
        assert_close(mixer(a, b=b).numpy(), compute(theirs, torch.cat, a, b))


def test_attention_and_ignored_labels_agree_with_pytorch():
    import torch

    ours, theirs = twins(lambda nn: nn.Embedding(11, 64))
    ids, labels = np.arange(15).reshape(3, 5) % 11, np.array([[1, -100, 3, 4, 63]] * 3)
    x, y = (model(torch.tensor(ids)).view(3, 5, 2, 32).transpose(1, 2) for model in (ours, theirs))
    x = F.scaled_dot_product_attention(F.matmul(F.matmul(x, x.transpose(2, 3)), x) * 0.01, x, x)
    y = torch.nn.functional.scaled_dot_product_attention(y @ y.transpose(2, 3) @ y * 0.01, y, y)
    x = F.scaled_dot_product_attention(x * 0.3, x, x, is_causal=True)
    y = torch.nn.functional.scaled_dot_product_attention(y * 0.3, y, y, is_causal=True)
    x, y = (z.transpose(1, 2).flatten(2) for z in (x, y))
    expected = torch.nn.functional.cross_entropy(y.flatten(0, 1), torch.tensor(labels).flatten())
    assert_close(F.nll_loss(F.log_softmax(x, -1), labels).item(), expected)
    loss = F.cross_entropy(x, labels)
    loss.backward()
    expected.backward()
    assert_close(loss.item(), expected)
    assert_close(ours.weight.grad, theirs.weight.grad)


@pytest.mark.parametrize("causal", [False, True])
def test_attention_has_the_same_bits_in_both_forms(causal):
    x = np.random.RandomState(1).randn(2, 70, 48).astype(np.float32)
    outcomes = []
    for layered in (False, True):
        model = nn.SelfAttention(48, 4, 2, causal=causal, rope_theta=1e4, layered=layered).to("cpu", seed=1)
        F.mse_loss(model(x), x).backward()
        outcomes.append([model(x).numpy().tobytes(), *(p.grad.tobytes() for p in model.parameters())])
    assert outcomes[0] == outcomes[1]
    heads = model(x).view(2, 70, 4, 12)
    scores = F.scores(heads, heads) * 12**-0.5
    by_hand = F.mix(F.partial_softmax(F.fill_triangle(scores, -np.inf) if causal else scores), heads)
    assert by_hand.numpy().tobytes() == F.attention(heads, heads, heads, causal=causal).numpy().tobytes()
    with pytest.raises(InvalidError, match="mix: the weights must come straight from partial_softmax"):
        F.mix(F.softmax(scores, -1), heads)
    with pytest.raises(InvalidError, match=r"values must be \[batch, 70, a divisor of 4"):
        F.mix(F.partial_softmax(scores), heads.narrow(1, 0, 69))


@pytest.mark.parametrize(
    ("name", "options"),
    [("SGD", {"momentum": 0.9, "weight_decay": 0.1}), ("Adam", {"betas": (0.8, 0.9)}), ("AdamW", {})],
)
def test_optimizers_and_schedules_agree_with_pytorch(name, options):
    import torch

    ours, theirs = twins(perceptron)
    ours[0].bias.requires_grad = theirs[0].bias.requires_grad = False
    mine = getattr(optim, name)(ours.parameters(), 0.05, **options)
    reference = getattr(torch.optim, name)(theirs.parameters(), 0.05, **options)
    schedule = optim.Schedule(mine, "linear", 4)
    for step in range(4):
        take_steps(ours, mine, [step])
        schedule.step()
        x, target = torch.tensor(normal(5, 7, seed=step)).double(), torch.tensor(normal(5, 3)).double()
        reference.zero_grad()
        reference.param_groups[0]["lr"] = 0.05 * (1 - step / 4)
        torch.nn.functional.mse_loss(theirs(x), target).backward()
        reference.step()
    for actual, expected in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(actual.numpy(), expected)


def test_one_line_changes_the_machine_and_no_bit(tmp_path):
    def start(**machine):
        model = nn.Sequential(nn.Dropout(0.25), perceptron()).to(seed=3, **machine)
        return model, optim.AdamW(model.parameters(), 0.01, moments="bf16-m")

    whole, first, second = start(isa="reference"), start(threads=1), start(threads=3)
    take_steps(*whole, range(4))
    take_steps(*first, range(2))
    for index in range(2):
        first[index].save(tmp_path / str(index))
        second[index].load(tmp_path / str(index))
    second[0].eval()(normal(2, 7)).numpy()  # which must not shift the masks
    second[0].train()
    take_steps(*second, range(2, 4))
    assert bits(second[0]) == bits(whole[0]) != bits(first[0])


def test_a_loop_builds_its_graph_once():
    model = nn.Sequential(nn.Dropout(), perceptron())
    optimizer = optim.SGD(model.parameters())
    take_steps(model, optimizer, [0])
    built = len(model._net._built)
    take_steps(model, optimizer, range(3))
    assert len(model._net._built) == built


def test_inputs_are_copied_and_dropout_follows_the_mode():
    model, x = nn.Dropout(), np.ones((4, 50))
    first = model(x)
    x[:] = 3
    assert set(first.numpy().flat) == {0, 2}
    assert (F.dropout(-first) - F.dropout(-first)).numpy().any()
    assert (model.eval()(x).numpy() == 3).all()


def test_integers_and_strided_arrays_are_their_values():
    model, x = perceptron(), np.arange(35).reshape(7, 5).T - 9
    assert model(x).numpy().tobytes() == model(np.array(x.tolist(), np.float32)).numpy().tobytes()


class Chain(nn.Module):
    def __init__(self, *steps):
        super().__init__()
        self.steps = steps

    def forward(self, x, *others):
        for step in self.steps:
            x = step(x, *others)
        return x


@pytest.mark.parametrize("repeats", [1, 40])
def test_chained_formulas_give_the_bits_of_each_alone(repeats):
    """The chain has more operands than one formula takes, and when repeated more terms."""
    others = [normal(3, 37, 21, seed=n) for n in range(1, 6)] + [normal(3, 37, 1, seed=6)]
    steps = [lambda x, *others, n=n: F.tanh(x * others[n] + 0.25) for n in range(len(others))]
    steps = [*steps, lambda x, *_: F.gelu(x) * x] * repeats
    alone = {step: Chain(step).to("cpu") for step in steps}
    x = expected = normal(3, 37, 21)
    for step in steps:
        expected = alone[step](expected, *others).numpy()
    assert Chain(*steps).to("cpu")(x, *others).numpy().tobytes() == expected.tobytes()


@pytest.mark.parametrize("shape", [(2, 8, 8), (3, 2, 130, 17), (1, 33, 257)])
def test_a_transpose_is_numpys(shape):
    x = normal(*shape)
    turned = Chain(lambda x: x.transpose(-1, -2)).to("cpu")(x).numpy()
    assert turned.tobytes() == x.swapaxes(-1, -2).tobytes()


def test_a_formula_has_its_derivative():
    model = nn.Module()
    model.x = nn.Parameter([1.0, 2.0])
    model.to(math="f32")
    F.formula("a * a * a * b", model.x, [[1.0, 2.0]]).mean().backward()
    assert model.x.grad.tolist() == [1.5, 12]


def use_after_a_step(model):
    output = model(normal(5, 7))
    take_steps(model, optim.SGD(model.parameters()), [0])
    output.numpy()


def step_after_a_move(model):
    optimizer = optim.SGD(model.parameters())
    take_steps(model.to("cpu"), optimizer, [0])


def step_after_closing(model):
    with optim.SGD(model.parameters()) as optimizer:
        pass
    optimizer.step()


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda m: m(normal(5, 8)), "linear"),
        (lambda m: m(normal(0, 7)), "batch of numbers"),
        (lambda m: F.cross_entropy(m(normal(1, 7)), [1.0]), "integers"),
        (lambda m: m(normal(5, 7)).view(3, 5), "batch dimension"),
        (lambda m: m(normal(5, 7)).view(5, 1, 1, 1, 1, 1, 3), "6"),
        (lambda m: m(normal(5, 7)) + normal(4, 3), "5 and 4"),
        (lambda m: m(normal(5, 7)) + perceptron()(normal(5, 7)), "separate modules"),
        (lambda m: F.cross_entropy(m(normal(1, 7)), [3]).backward(), "3"),
        (lambda m: F.cross_entropy(m(normal(1, 7)), [2**32]), "32 bits"),
        (lambda m: F.formula("a +", m(normal(1, 7))), "formula"),
        (lambda m: m[0].weight.grad, "gradient"),
        (lambda m: m[0].weight.copy_(normal(7, 9)), "shape"),
        (lambda m: m.load_state_dict({}), "0.bias"),
        (lambda m: m[0].save("unwritten"), "outermost"),
        (lambda m: optim.SGD(m[0].parameters()), "whole model"),
        (use_after_a_step, "have changed"),
        (step_after_a_move, "have moved"),
        (step_after_closing, "closed"),
    ],
)
def test_misuse_raises_and_leaves_the_module_usable(misuse, words):
    model = perceptron().to("cpu")
    with pytest.raises(InvalidError, match=words):
        misuse(model)
    assert model(normal(2, 7)).numpy().shape == (2, 3)


def run_example(name, *arguments):
    command = [sys.executable, ROOT / "examples/python" / name, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": str(ROOT / "python")}
    return subprocess.run(command, env=environment, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.skipif(not FASHION.is_dir(), reason="needs Debian's dataset-fashion-mnist")
@pytest.mark.parametrize(("kind", "examples", "least"), [("classifier", 60000, 0.82), ("cnn", 5000, 0.65)])
def test_the_image_examples_learn(kind, examples, least):
    output = run_example("fashion.py", kind, "--examples", examples)
    assert float(re.search(r"accuracy (\S+)", output)[1]) > least


def test_the_tiny_llama_learns(tmp_path):
    (tmp_path / "text").write_text("the quick brown fox jumps over the lazy dog; " * 20)
    output = run_example("tiny_llama.py", tmp_path / "text", "--steps", 50)
    assert "the quick brown fox jumps over the lazy dog; the quick" in output
