"""bf16 products on a processor that lacks the instructions."""

import pytest
import torch
from torch.nn import functional

from nbutils.model import emulation
from nbutils.model.loading import load_model

pytestmark = pytest.mark.skipif(not torch.cpu._is_avx2_supported(), reason="needs a PC processor")


@pytest.fixture
def slices(monkeypatch):
    """Emulates on any PC, in narrow slices, and notes the shape of each."""
    seen, linear = [], emulation.onednn_linear
    monkeypatch.setattr(emulation, "is_needed", lambda: True)
    monkeypatch.setattr(emulation, "_SLICE", 1000)
    monkeypatch.setattr(
        emulation,
        "onednn_linear",
        lambda left, right: seen.append(right.shape) or linear(left, right),
    )
    was_installed = emulation.install.cache_info().currsize
    yield seen
    if not was_installed and emulation.install.cache_info().currsize:
        emulation.install()._destroy()
        emulation.install.cache_clear()


def random_bf16(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).bfloat16().requires_grad_() for shape in shapes]


def test_a_product_and_its_gradients_are_the_exact_ones_rounded_once(slices):
    emulation.install()
    rounded = random_bf16((50, 64), (70, 64), (70,))
    exact = [tensor.detach().double().requires_grad_() for tensor in rounded]
    (slope,) = random_bf16((50, 70))
    found, expected = (functional.linear(*tensors) for tensors in (rounded, exact))
    found.backward(slope)
    expected.backward(slope.double())
    pairs = [(found, expected), *((a.grad, b.grad) for a, b in zip(rounded, exact, strict=True))]
    for ours, theirs in pairs:
        assert (ours == theirs.bfloat16()).float().mean() > 0.99
    assert len(slices) > 3  # there are three products


def test_attentions_gradient_is_within_rounding_of_the_exact_one(slices):
    emulation.install()
    states, mask = random_bf16((2, 4, 20, 16), (1, 1, 20, 20))
    exact = states.detach().double().requires_grad_()
    for x in (states, exact):
        attended = functional.scaled_dot_product_attention(x, x, x, mask.detach().to(x), scale=0.1)
        attended.square().sum().backward()
    assert (states.grad - exact.grad).norm() < 0.01 * exact.grad.norm()


def test_other_types_scaled_sums_and_empty_products_are_left_to_pytorch(slices):
    emulation.install()
    ones = torch.ones(2, 2, dtype=torch.bfloat16)
    assert (ones.float() @ ones.float()).eq(2).all()
    assert torch.addmm(ones, ones, ones, beta=3, alpha=2).eq(7).all()
    assert (ones[:, :0] @ ones[:0]).eq(0).all()
    assert not slices


@pytest.mark.cpu
@pytest.mark.parametrize("precision", ["float32", "bf16", "bf16-weights"])
def test_only_a_model_in_bf16_asks_for_it(smoke, monkeypatch, precision):
    asked = []
    monkeypatch.setattr(emulation, "is_needed", lambda: True)
    monkeypatch.setattr(emulation, "install", lambda: asked.append(precision))
    load_model(smoke(compute__precision=precision))
    assert bool(asked) == (precision != "float32")
