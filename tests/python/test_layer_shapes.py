"""Broadcasting and windows on seeded random shapes and settings, beside PyTorch."""

import numpy as np
import pytest
import torch

from isobit import nn
from isobit.nn import functional as F

# The package loads the plain build, so the sanitizers would see nothing.
pytestmark = pytest.mark.slow


class Function(nn.Module):
    def __init__(self, function, a, b):
        self.function, self.a, self.b = function, nn.Parameter(a), nn.Parameter(b)

    def forward(self, *inputs):
        return self.function(F, self.a, self.b, *inputs)


def assert_agrees(function, random, *shapes):
    """`function` takes the functional module, two parameters, and inputs."""
    arrays = [random.standard_normal(shape, np.float32) for shape in shapes]
    ours = Function(function, *arrays[:2]).to("cpu", math="f32")
    theirs = [torch.tensor(array).double().requires_grad_() for array in arrays]
    y, expected = ours(*arrays[2:]), function(torch.nn.functional, *theirs)
    np.testing.assert_allclose(y.numpy(), expected.detach().numpy(), 1e-5, 1e-5, err_msg=str(shapes))
    (y * y).mean().backward()
    (expected * expected).mean().backward()
    for got, parameter in zip((ours.a, ours.b), theirs, strict=False):
        np.testing.assert_allclose(got.grad, parameter.grad.numpy(), 1e-4, 1e-4, err_msg=str(shapes))


def test_broadcasting():
    random = np.random.default_rng(0)
    for _ in range(100):
        sizes = random.integers(1, 5, random.integers(1, 5))
        a, b, x, y = ([int(size) if random.random() < 0.6 else 1 for size in sizes] for _ in range(4))
        a, b = (shape[random.integers(len(shape)) :] for shape in (a, b))
        assert_agrees(lambda _, a, b, x, y: (x + a * b) * y + b, random, a, b, [3, *x], [3, *y])


def test_windows():
    random = np.random.default_rng(0)
    for _ in range(25):
        kernel, stride, dilation, pool = (tuple(random.integers(1, 4, 2).tolist()) for _ in range(4))
        padding, (inputs, outputs) = (
            tuple(random.integers(0, 3, 2).tolist()),
            random.integers(1, 20, 2).tolist(),
        )

        def function(f, weight, bias, x, window=(stride, padding, dilation), pool=pool):
            x = f.conv2d(x, weight, bias, *window) * 0.1
            return f.max_pool2d(f.relu(x), pool, 1) + f.avg_pool2d(x, pool, 1)

        image = [2, inputs, *random.integers(13, 20, 2).tolist()]
        assert_agrees(function, random, [outputs, inputs, *kernel], [outputs], image)


@pytest.mark.parametrize("isa", ["avx2", "auto"])
@pytest.mark.parametrize("odd", [0, np.inf, np.nan])
def test_skipping_zeros_keeps_the_bits(isa, odd):
    """Pooling leaves gradients that are mostly zeros, and zero times infinity must stay NaN."""

    def function(f, weight, shift, x):
        return f.max_pool2d(f.conv2d(x + shift, weight, None, *window), 3, 2, 1)

    random = np.random.default_rng(1)
    for trial in range(8):
        kernel, stride, padding, dilation = (
            tuple(random.integers(1, most, 2).tolist()) for most in (5, 3, 3, 3)
        )
        inputs, outputs = (16 * random.integers(1, 4, 2)).tolist()
        window, image = (stride, padding, dilation), [3, inputs, *random.integers(8, 20, 2).tolist()]
        weight, shift, x = (
            random.standard_normal(shape, np.float32)
            for shape in ([outputs, inputs, *kernel], image[1:], image)
        )
        (x, weight)[trial % 2].flat[random.integers(256)] = odd
        Function(function, weight, shift).to("cpu", isa=isa, threads=3, dispatch="compare")(
            x
        ).mean().backward()
