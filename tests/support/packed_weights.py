"""Random packed weights, each with the exact values that it stands for. They are worked out from the codes here."""

import torch

from support import DEVICE
from tilewright.operators.packed_weight import PackedWeight

FP4 = [0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6]


def normal_quantiles():
    """NF4's values, by the QLoRA paper's construction. They agree with its table to a few units of float32."""
    quantile = torch.distributions.Normal(0, 1).icdf
    sides = [quantile(torch.linspace(0.9677083, 0.5, count, dtype=torch.float64)) for count in (8, 9)]
    values = torch.cat([-sides[0], sides[1].flip(0)[1:]])
    return (values / values[-1]).to(DEVICE)


def _integers(high, *shape):
    return torch.randint(high, shape, device=DEVICE)


def _scales(mean, *shape):
    return (torch.rand(shape, device=DEVICE) + 0.5) * mean


def _spread(scales, rows, columns, shape):
    down, across = [torch.arange(size, device=DEVICE) // each for size, each in zip(shape[-2:], (rows, columns))]
    return scales.double()[..., down[:, None], across]


def fp8(shape, rows=128, columns=128):
    values = torch.randn(shape, device=DEVICE).to(torch.float8_e4m3fn)
    scales = _scales(shape[-1] ** -0.5, *shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // columns))
    return PackedWeight(values, scales), values.double() * _spread(scales, rows, columns, shape)


def int4(shape, group=64, dtype=torch.bfloat16, has_zeros=True):
    codes, groups = _integers(16, *shape), (*shape[:-1], shape[-1] // group)
    words = sum(codes[..., i::8] << 4 * i for i in range(8)).int()
    scales = _scales(shape[-1] ** -0.5 / 6, *groups).to(dtype)
    zeros = _integers(17, *groups) if has_zeros else torch.full(groups, 8, device=DEVICE)
    exact = (codes - _spread(zeros, 1, group, shape)) * _spread(scales, 1, group, shape)
    return PackedWeight(words, torch.stack([scales, zeros.to(dtype)], -1) if has_zeros else scales), exact


def nf4(shape, is_nested=False):
    codes, groups = _integers(16, *shape), (*shape[:-1], shape[-1] // 64)
    parts = (scales := _scales(2 * shape[-1] ** -0.5, *groups),)
    if is_nested:
        inner, table, factors = _integers(256, *groups), _scales(1, 256) - 1, _scales(0.05, -(-scales.numel() // 256))
        places = torch.arange(scales.numel(), device=DEVICE).view(groups)
        scales = table[inner] * factors[places // 256] + 0.0625
        parts = inner.byte(), torch.cat([table, table.new_tensor([0.0625]), factors])
    exact = normal_quantiles()[codes] * _spread(scales, 1, 64, shape)
    return PackedWeight((codes[..., 0::2] * 16 + codes[..., 1::2]).byte(), *parts), exact


def mxfp4(shape):
    codes, powers = _integers(16, *shape), _integers(3, *shape[:-1], shape[-1] // 32) - 8
    blocks = (codes[..., 0::2] + codes[..., 1::2] * 16).byte().unflatten(-1, (-1, 16))
    exact = torch.tensor(FP4, device=DEVICE)[codes] * _spread(2.0**powers, 1, 32, shape)
    return PackedWeight(blocks, (powers + 127).byte()), exact


FOR_EXPERTS = {
    "fp8 by blocks": fp8,
    "fp8 by rows": lambda shape: fp8(shape, 1, shape[-1]),
    "fp8 as a whole": lambda shape: fp8(shape, *shape[-2:]),
    "int4": int4,
    "int4, symmetric in 96s": lambda shape: int4(shape, 96, has_zeros=False),
    "int4 with float16 scales": lambda shape: int4(shape, 32, torch.float16),
    "int4 with float32 scales, by rows": lambda shape: int4(shape, shape[-1], torch.float32),
    "nf4": nf4,
    "mxfp4": mxfp4,
}
FORMATS = FOR_EXPERTS | {"nf4, nested": lambda shape: nf4(shape, is_nested=True)}  # K is a multiple of 192


def assert_within_twice(found, plain, exact):
    """`plain` is the result of the same weights, rounded and multiplied by PyTorch."""
    ours, theirs = [(x.double() - exact).norm() for x in (found, plain)]
    assert found.dtype is plain.dtype and ours <= 2 * theirs + 1e-6 * exact.norm()
