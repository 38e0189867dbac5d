"""Our own float32 pow, against float64 and against C's rules for special values."""

import math

import pytest
import torch
from support import DEVICE, served, tensor
from support.compare import assert_agrees, in_float64

COUNT = 4096
MAGNITUDES = [0, 1e-45, 1e-39, 0.5, 1 - 2**-24, 1, 1 + 2**-23, 2, 2.5, 3, 2**24 - 1, 2**24, 3e38, math.inf]
SPECIAL = [*MAGNITUDES, *(-float(value) for value in MAGNITUDES), math.nan]
BASES = {
    "any": lambda: torch.randint(1, 0x7F800000, (COUNT,), dtype=torch.int32, device=DEVICE).view(torch.float32),
    "where the series is longest": lambda: 1.35 + torch.rand(COUNT, device=DEVICE) / 8,
    "near 1": lambda: 1.00001 + torch.rand(COUNT, device=DEVICE) / 1000,
}


def _ulps(result, exact):
    errors = (result - exact).abs() / 2 ** (exact.abs().log2().floor().clamp(min=-126) - 23)
    return errors.masked_fill((result == exact.float()) | (result.isnan() & exact.isnan()), 0)


@pytest.mark.parametrize("bases", BASES)
def test_it_is_within_6_ulp_from_underflow_to_overflow(bases):
    x = BASES[bases]()
    y = torch.linspace(-155, 132, COUNT, device=DEVICE) / x.log2()
    assert _ulps(served(torch.pow, x, y), x.double() ** y.double()).max() <= 6
    assert _ulps(served(torch.pow, x, 2.5), x.double() ** 2.5).max() <= 1.5


def test_special_values_and_their_signs():
    x, y = tensor(SPECIAL)[:, None], tensor(SPECIAL)
    result, exact = served(torch.pow, x, y), x.double() ** y.double()
    assert _ulps(result, exact).max() <= 4
    assert ((result.signbit() == exact.signbit()) | exact.isnan()).all()


@pytest.mark.parametrize("number", [2.5, -2.5, 5.0, -5.0, 4.0, 1e30])
def test_a_number_on_either_side(number):
    x, rounded = tensor(SPECIAL), tensor(number).double()
    assert _ulps(served(torch.pow, x, number), x.double() ** rounded).max() <= 4
    assert _ulps(served(torch.pow, number, x), rounded ** x.double()).max() <= 4


def test_powers_of_integers_are_exact():
    x, y = torch.arange(-40, 41, device=DEVICE)[:, None], torch.arange(5, device=DEVICE)
    assert torch.equal(served(torch.pow, x.float(), y.float()), (x**y).float())
    exponents = torch.arange(-149.0, 128, device=DEVICE)
    assert served(torch.pow, 2.0, exponents).tolist() == [2.0**n for n in range(-149, 128)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gradients(dtype):
    def gradients(x, y):
        x, y = x.detach().requires_grad_(), y.detach().requires_grad_()
        return torch.autograd.grad(x**y, (x, y), torch.ones_like(x))

    values = tensor([0, 0.25, 1, 7, -1, -3, 2.5, math.inf, math.nan], dtype)
    x, y = torch.cartesian_prod(values, values).T
    assert_agrees(served(gradients, x, y), gradients(x, y), gradients(*in_float64((x, y))))
