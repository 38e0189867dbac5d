"""Whether a result is PyTorch's, up to rounding. `verify` and the tests share this one rule."""

from __future__ import annotations

import torch

_ULPS = 4
FLOAT32_EPS = 2.0**-23


def is_float(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.is_floating_point()


def layout_difference(actual: torch.Tensor, expected: torch.Tensor) -> str | None:
    """The stride of a dimension that is never stepped along does not count."""
    for name in ("dtype", "shape", "device"):
        if getattr(actual, name) != getattr(expected, name):
            return f"{name} {getattr(actual, name)}, not {getattr(expected, name)}"
    if actual.numel() and any(a != b and n > 1 for n, a, b in zip(actual.shape, actual.stride(), expected.stride())):
        return f"strides {actual.stride()}, not {expected.stride()}"
    return None


def agreeing(
    actual: torch.Tensor,
    expected: torch.Tensor,
    exact: torch.Tensor,
    scale: float | torch.Tensor = 0.0,
    overall: bool = False,
) -> torch.Tensor:
    """A mask. An integer is equal. A float is within a few last places of stock's `expected`, or no further from the
    float64 result `exact` than twice stock's own error.

    Where a formula subtracts, its error follows the terms and not the result: `scale` is their size.
    Where results come from sums, errors fall on other elements than stock's: `overall` allows its worst anywhere.
    """
    if not expected.is_floating_point():
        return actual == expected
    info, rounded = torch.finfo(expected.dtype), exact.detach().to(expected.dtype).double()
    actual, expected, exact = (x.detach().double() for x in (actual, expected, exact))
    size = torch.where(expected.isfinite(), expected, exact).abs().clamp(min=info.tiny)
    last_places = (1 if info.bits <= 16 else _ULPS) * info.eps * size
    allowed = (last_places + _ULPS * min(info.eps, FLOAT32_EPS) * scale).nan_to_num(0, 0, 0)
    stock_error = (expected - exact).abs().nan_to_num(0, 0, 0)
    if overall and stock_error.numel():
        stock_error = stock_error.max()
    return (
        (actual == expected)
        | (actual == rounded)
        | (actual.isnan() & expected.isnan())
        | ((actual - expected).abs() <= allowed)
        | ((actual - exact).abs() <= 2 * stock_error + allowed)
    )
