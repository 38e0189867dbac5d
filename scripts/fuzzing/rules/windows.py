"""Pooling, upsampling and padding."""

from __future__ import annotations

from math import floor

import torch
from torch import Size

from fuzzing.draw import Draw
from fuzzing.rules import Arguments, rule
from tilewright.core.layout import suggests_channels_last
from tilewright.core.spec import spec_of


def _families(*patterns: str, ranks: tuple[int, ...]) -> list[str]:
    return [pattern.format(rank) + suffix for pattern in patterns for rank in ranks for suffix in ("", "_backward")]


def _images(d: Draw, least: int = 1) -> tuple[Size, int]:
    """A batch's shape, and the number of its axes."""
    rank = int(next(filter(str.isdigit, d.pair.family)))
    planes = d.size("batch", 3, least=1), d.pick("channels", (1, 3, 8, 16), costly=True)
    most = max((d.elements / 4) ** (1 / rank), 5)
    return Size([*planes, *[d.size(f"axis {axis}", most, least=least) for axis in range(rank)]]), rank


def _in_a_format(d: Draw, name: str, shape: Size) -> torch.Tensor:
    if not d.pick(f"{name}.channels last", (False, True), costly=True):
        return d.tensor(name, shape)
    return d.tensor(name, (shape[0], *shape[2:], shape[1])).movedim(-1, 1)


def _with_backward(d: Draw, given: Arguments) -> Arguments:
    """A backward's gradient has the forward's shape, and its indices are the forward's own."""
    if "backward" not in d.pair.family:
        return given
    name = d.pair.family.removesuffix("_backward")
    results = getattr(torch.ops.aten, name)(**given)
    output, indices = results if isinstance(results, tuple) else (results, None)
    grad = _in_a_format(d, "grad_output", output.shape)
    return given | {"grad_output": grad, "indices": indices, "input_size": list(given["self"].shape)}


@rule(*_families("max_pool{}d_with_indices", "avg_pool{}d", ranks=(2, 3)))
def _pool(d: Draw) -> Arguments:
    # With an axis shorter than the dilation, a window may be empty, and PyTorch's backward then writes out of bounds.
    shape, rank = _images(d, least=3)
    if rank == 3 and d.device == "cpu":  # in channels-last, PyTorch's kernel misplaces the index of a window of -inf
        d.values = ("normal", "ties")
    windows = ((2, 2, 0), (3, 2, 1), (3, 1, 1), (3, 2, 0), (1, 2, 0), (2, 3, 1), (8, 5, 3))
    usual = d.pick("window", windows, costly=True)
    sizes, strides, padding = zip(
        d.pick("first axis's window", (usual, *windows), costly=True, usually=0.7), usual, usual
    )
    x = _in_a_format(d, "self", shape)
    given = {"self": x, "ceil_mode": d.pick("ceil_mode", (False, True), costly=True)}
    given |= {"kernel_size": list(sizes[:rank]), "stride": list(strides[:rank]), "padding": list(padding[:rank])}
    if "max" in d.pair.family:
        given["dilation"] = [d.pick("dilation", (1, 2), costly=True, usually=0.6)] * rank
    else:
        # PyTorch 2.11's CUDA kernel for channels-last leaves the padding out of the gradient's positions.
        if d.pair.family == "avg_pool2d_backward" and d.device != "cpu" and suggests_channels_last(spec_of(x)):
            given["padding"] = [0, 0]
        given["count_include_pad"] = d.pick("count_include_pad", (True, False), costly=True)
        given["divisor_override"] = d.pick("divisor_override", (None, 3, -2), usually=0.6)
    return _with_backward(d, given)


@rule(*_families("adaptive_max_pool{}d", "adaptive_avg_pool{}d", "_adaptive_avg_pool{}d", ranks=(2, 3)))
def _adaptive_pool(d: Draw) -> Arguments:
    shape, rank = _images(d)
    sizes = [d.pick(f"output {axis}", (1, 2, 3, 7)) for axis in range(rank)]
    x = _in_a_format(d, "self", shape)
    if d.device != "cpu" and shape[1] == 1:  # PyTorch 2.11's CUDA kernel takes the channel's stride for the image's
        x = x.clone(memory_format=torch.contiguous_format)
    return _with_backward(d, {"self": x, "output_size": sizes})


@rule(*_families("reflection_pad{}d", "replication_pad{}d", ranks=(1, 2, 3)))
def _pad(d: Draw) -> Arguments:
    shape, rank = _images(d)
    padding = [
        max(-((size - 1) // 2), min(d.pick(f"pad {axis} {side}", (1, 0, 2, 4, -1, -2)), size - 1))
        for axis, size in enumerate(shape[: -rank - 1 : -1])
        for side in ("before", "after")
    ]
    if d.pair.family == "reflection_pad2d_backward" and torch.are_deterministic_algorithms_enabled():
        # PyTorch 2.11's kernel is then wrong where it crops, or where two reflections overlap.
        padding = [max(min(pad, (min(shape[2:]) - 2) // 2), 0) for pad in padding]
    return _with_backward(d, {"self": _in_a_format(d, "self", shape), "padding": padding})


@rule(
    *_families("upsample_nearest{}d", "_upsample_nearest_exact{}d", ranks=(1, 2, 3)),
    *_families("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d", ranks=(0,)),
)
def _upsample(d: Draw) -> Arguments:
    shape, rank = _images(d, least=2)
    # PyTorch's CPU kernels round positions otherwise than its GPU kernels, which we follow. That shows in `nearest`.
    exact = d.device == "cpu" and "nearest" in d.pair.family
    scale = d.pick("scale", (2.0, 0.5, 1.0, 4.0)[: 6 - rank] + (1.7, 0.6, 3.0) * (not exact), costly=True, usually=0.3)
    given = {"self": _in_a_format(d, "self", shape), "output_size": [floor(size * scale) for size in shape[2:]]}
    names = ("scales",) if rank == 1 else ("scales_d", "scales_h", "scales_w")[-rank:]
    given |= dict.fromkeys(names, scale if exact or d.pick("gives scales", (False, True)) else None)
    if "nearest" not in d.pair.family:
        given["align_corners"] = d.pick("align_corners", (False, True), costly=True)
    return _with_backward(d, given)
