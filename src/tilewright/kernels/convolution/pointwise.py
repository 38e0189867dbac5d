"""A convolution of one tap in channels first, as a product for each image. Its images are contiguous."""

from __future__ import annotations

from math import prod

from tilewright.core import Planner, Spec, are_multiples
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels import gemm
from tilewright.kernels.convolution.geometry import Correlation
from tilewright.kernels.gemm.windows import Coordinate, Windows


def serves(call: Correlation) -> bool:
    """The call must have one group. Each channel's pixels must be whole vectors, so that loads can be pipelined."""
    return call.is_pointwise and are_multiples(ALIGNMENT // call.x.dtype.itemsize, prod(call.x.shape[2:]))


def convolve(p: Planner, call: Correlation, bias: Spec | None, is_transposed: bool) -> None:
    out, x, weight, _ = call
    (images, outputs, pixels), inputs = _planes(out).shape, x.shape[1]
    strides = weight.strides[1::-1] if is_transposed else weight.strides[:2]
    filters = weight._replace(shape=(images, outputs, inputs), strides=(0, *strides))
    columns = x._replace(shape=(images, pixels, inputs), strides=(inputs * pixels, 1, pixels))
    biases = [bias._replace(shape=(images, outputs, 1), strides=(0, *bias.strides, 0))] if bias else []
    gemm.launch(p, [_planes(out)], filters, [columns], gemm.Epilogue(gemm.affine, ([], biases)))


def weight_gradient(p: Planner, call: Correlation) -> None:
    """`call.out` is the output's gradient, and `call.weight` receives the weight's."""
    grad, x, weight, _ = call
    result = weight._replace(shape=(1, *weight.shape[:2]), strides=(weight.numel, weight.shape[1], 1))
    gemm.launch(p, [result], _over_images(grad), [_over_images(x)], gemm.PLAIN)


def _planes(x: Spec) -> Spec:
    """[images, channels, pixels]."""
    pixels = prod(x.shape[2:])
    return x._replace(shape=(*x.shape[:2], pixels), strides=(x.shape[1] * pixels, pixels, 1))


def _over_images(x: Spec) -> Windows:
    """[1, channels, the pixels of every image]."""
    images, channels, pixels = map(Coordinate, _planes(x).shape, _planes(x).strides)
    return Windows(x, Coordinate(1, 0), [pixels, images], [channels], k_major=True)
