"""The kernels behind `F.interpolate`: nearest, nearest-exact, linear in one to three dimensions, and bicubic."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from math import ceil
from typing import Any, Literal, NamedTuple

import torch

from tilewright.core import Decline, Planner, Spec, op
from tilewright.core.dtypes import FLOATS, compute_dtype
from tilewright.core.layout import suggests_channels_last
from tilewright.core.spec import Shape
from tilewright.kernels.pointwise.copying import as_bits, copy_bits
from tilewright.kernels.views import checked_shape, view
from tilewright.kernels.windows import combiners, resampling, tiling
from tilewright.kernels.windows.operands import dense_result, image_sizes, may_yield_to_atomics, require_like, resized
from tilewright.kernels.windows.resampling import Resize
from tilewright.kernels.windows.tiling import Taps

aten = torch.ops.aten

_SCALE_UNIT = 2**20  # scales are compared with sizes in fixed point, which a general plan can follow
_SPARSE_GRADIENT = 64  # inputs for each output, beyond which nearly all of the input's gradient is zero


class _Form(NamedTuple):
    rank: int
    mode: Literal["nearest", "nearest-exact", "linear", "cubic"]
    channels_last_gradient: bool = False  # the backward keeps the memory format, as every forward does

    @property
    def is_nearest(self) -> bool:
        return self.mode.startswith("nearest")

    def taps(self, resizes: Sequence[Resize], dtype: torch.dtype, backward: bool) -> Taps:
        if self.is_nearest:
            return resampling.nearest_taps(resizes, self.mode == "nearest-exact", backward)
        return resampling.interpolation_taps(resizes, self.mode == "cubic", compute_dtype(dtype), backward)


def _parse(form: _Form, x: Spec, inputs: Shape, output_size: Shape, args: Sequence[Any]) -> tuple[list[Resize], Any]:
    """Takes the arguments after the sizes. Returns each axis's resize, and the `out=` tensor or None."""
    if len(x.shape) != form.rank + 2 or len(output_size) != form.rank:
        raise Decline("the input or the output's size has the wrong rank")
    align_corners, *rest = (False, *args) if form.is_nearest else args
    scales = [scale if scale and scale > 0 and not align_corners else None for scale in rest[: form.rank]]
    resizes = [Resize(*axis, align_corners) for axis in zip(inputs, output_size[::-1], scales[::-1])]
    for source, result, scale, _ in resizes:
        if not scale:
            continue
        if scale > _SCALE_UNIT or result * _SCALE_UNIT > source * (ceil(scale * _SCALE_UNIT) + 1):
            raise Decline("the output is longer than the scale makes it")
        if scale != 1 and source == result and source > 1:
            raise Decline("a scale leaves a size unchanged, and only some of PyTorch's kernels then ignore it")
    return resizes, (*rest, None)[form.rank]


def upsample(form: _Form, p: Planner, x: Spec, output_size: Shape, *args: Any) -> Spec:
    inputs = image_sizes(x, form.rank, FLOATS | {torch.uint8} if form.is_nearest else FLOATS)
    resizes, out = _parse(form, x, inputs, output_size, args)
    result = dense_result(p, out, resized(x, output_size[::-1]), x.dtype, form.rank, suggests_channels_last(x))
    if result.shape == x.shape:
        return copy_bits(p, result, x)
    taps = form.taps(resizes, x.dtype, backward=False)
    if form.is_nearest:
        tiling.launch(p, combiners.COPY, taps, [as_bits(result)], [as_bits(x)])
    else:
        tiling.launch(p, combiners.WEIGHTED_SUM, taps, [result], [x])
    return result


def upsample_backward(form: _Form, p: Planner, grad: Spec, output_size: Shape, input_size: Shape, *args: Any) -> Spec:
    x = view(grad, checked_shape(input_size), ())
    resizes, out = _parse(form, x, image_sizes(x, form.rank, FLOATS), output_size, args)
    require_like(grad, resized(x, output_size[::-1]), grad.dtype)
    channels_last = form.channels_last_gradient and suggests_channels_last(grad)
    result = dense_result(p, out, input_size, grad.dtype, form.rank, channels_last)
    if result.shape == grad.shape:
        return copy_bits(p, result, grad)
    if not form.is_nearest and may_yield_to_atomics(p) and result.numel > _SPARSE_GRADIENT * grad.numel:
        raise Decline("PyTorch is as fast, by scattering into zeros")
    taps = form.taps(resizes, grad.dtype, backward=True)
    tiling.launch(p, combiners.WEIGHTED_SUM, taps, [result], [grad], stock_gathers=form.is_nearest)
    return result


def _declare(name: str, form: _Form) -> None:
    forward, backward = getattr(aten, name), getattr(aten, f"{name}_backward")
    scales = ("scales", "scales_d", "scales_h", "scales_w")
    op(forward.default, forward.out, static=scales, accumulates=not form.is_nearest)(partial(upsample, form))
    op(backward.default, backward.grad_input, static=scales, accumulates=True)(partial(upsample_backward, form))


for _rank in (1, 2, 3):
    _declare(f"upsample_nearest{_rank}d", _Form(_rank, "nearest", channels_last_gradient=_rank == 2))
    _declare(f"_upsample_nearest_exact{_rank}d", _Form(_rank, "nearest-exact", channels_last_gradient=_rank == 2))
_declare("upsample_linear1d", _Form(1, "linear"))
_declare("upsample_bilinear2d", _Form(2, "linear", channels_last_gradient=True))
_declare("upsample_trilinear3d", _Form(3, "linear", channels_last_gradient=True))
_declare("upsample_bicubic2d", _Form(2, "cubic"))
