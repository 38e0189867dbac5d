"""Times the operators of vision models, random numbers and long sorts, and ResNet-50's convolutions against cuDNN."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.bench import runner
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.tuning import timing

Call = Callable[[], Any]
_TINY_SIDE = 8
_VOCABULARY = 151936
_BATCH = 64
# The input's channels, the output's, the input's side, the filter's side and the stride.
RESNET_50 = [(3, 64, 224, 7, 2), (64, 64, 56, 1, 1), (64, 64, 56, 3, 1), (64, 256, 56, 1, 1), (256, 64, 56, 1, 1)]
for _width, _side in ((128, 28), (256, 14), (512, 7)):
    RESNET_50 += [(2 * _width, _width, 2 * _side, 1, 1), (_width, _width, 2 * _side, 3, 2)]
    RESNET_50 += [(_width, 4 * _width, _side, 1, 1), (2 * _width, 4 * _width, 2 * _side, 1, 2)]
    RESNET_50 += [(4 * _width, _width, _side, 1, 1), (_width, _width, _side, 3, 1)]


def _random(bench: Bench, *shape: int, last: bool = False, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    x = torch.randn(
        [min(size, _TINY_SIDE) for size in shape] if bench.tiny else shape, dtype=dtype, device=bench.device
    )
    return x.contiguous(memory_format=torch.channels_last) if last else x


def _backward(result: Tensor, *leaves: Tensor) -> Call:
    return partial(torch.autograd.grad, result, leaves, torch.randn_like(result), retain_graph=True)


def _batch_norm(bench: Bench, last: bool, backward: bool) -> Call:
    x = _random(bench, 64, 256, 56, 56, last=last).requires_grad_(backward)
    layer = torch.nn.BatchNorm2d(x.shape[1], device=x.device, dtype=x.dtype)
    call = partial(F.batch_norm, x, layer.running_mean, layer.running_var, layer.weight, layer.bias, training=True)
    return _backward(call(), x, layer.weight, layer.bias) if backward else call


def _max_pool_backward(bench: Bench) -> Call:
    x = _random(bench, 64, 64, 112, 112).requires_grad_()
    return _backward(F.max_pool2d(x, 3, 2, 1), x)


def _multinomial(bench: Bench) -> Call:
    return partial(torch.multinomial, _random(bench, 32, _VOCABULARY, dtype=torch.float32).softmax(1), 1)


def _depthwise(bench: Bench, shape: tuple[int, ...], taps: tuple[int, ...], last: bool) -> Call:
    x, weight = _random(bench, *shape, last=last), _random(bench, shape[1], 1, *taps, last=last)
    return partial(F.conv2d if last else F.conv1d, x, weight, padding=3, groups=x.shape[1])


def _on(function: Callable[..., Any], *shape: int, **options: Any) -> Callable[[Bench], Call]:
    return lambda bench: partial(function, _random(bench, *shape, **options))


CASES: dict[str, Callable[[Bench], Call]] = {
    **{
        f"batch_norm{' backward' * backward}, channels {'last' if last else 'first'}": partial(
            _batch_norm, last=last, backward=backward
        )
        for backward in (False, True)
        for last in (False, True)
    },
    "max_pool2d, channels last": _on(lambda x: F.max_pool2d(x, 3, 2, 1), 64, 64, 112, 112, last=True),
    "max_pool2d backward, channels first": _max_pool_backward,
    "avg_pool2d": _on(lambda x: F.avg_pool2d(x, 2), 64, 128, 56, 56),
    "upsample, nearest": _on(partial(F.interpolate, scale_factor=2), 8, 640, 64, 64),
    "upsample, bilinear": _on(partial(F.interpolate, scale_factor=2, mode="bilinear"), 8, 256, 64, 64),
    "dropout": _on(partial(F.dropout, p=0.1), 16384, 4096),
    "randn_like": _on(torch.randn_like, 16384, 4096),
    "multinomial": _multinomial,
    "sort": _on(partial(torch.sort, stable=True), 32, _VOCABULARY, dtype=torch.float32),
    "depthwise conv1d": partial(_depthwise, shape=(4, 6144, 2048), taps=(4,), last=False),
    "depthwise 7x7, channels last": partial(_depthwise, shape=(64, 192, 56, 56), taps=(7, 7), last=True),
}


def operators(bench: Bench) -> Iterator[Row | FailedRow]:
    for name in filter(bench.wants, CASES):
        yield bench.attempt(name, lambda _, name: _row(bench, name, CASES[name](bench)))


def convolutions(bench: Bench) -> Iterator[Row | FailedRow]:
    """Each layer's forward, and its backward as training calls it: the first layer's input needs no gradient."""
    for layer in RESNET_50:
        inputs, outputs, side, taps, stride = layer
        for way in ("forward", "backward"):
            if bench.wants(name := f"{taps}x{taps}/{stride}, {inputs} to {outputs} at {side}, {way}"):
                yield replace(bench, mode="all").attempt(name, _convolution, layer, way == "backward")


def _convolution(bench: Bench, name: str, layer: tuple[int, ...], backward: bool) -> Row:
    inputs, outputs, side, taps, stride = layer
    x, weight = (
        _random(bench, _BATCH, inputs, side, side, last=True),
        _random(bench, outputs, inputs, taps, taps, last=True),
    )
    leaves = [each.requires_grad_(backward) for each in ([weight] if layer is RESNET_50[0] else [weight, x])]
    call = partial(F.conv2d, x, weight, None, stride, taps // 2)
    return _row(bench, name, _backward(call(), *leaves) if backward else call)


def _row(bench: Bench, name: str, call: Call) -> Row:
    def seeded() -> Any:
        torch.manual_seed(bench.seed)
        return call()

    _, served = runner.check(name, seeded, bench.mode, bench.device)
    return Row(bench.group, name, *runner.in_turns(partial(timing.gpu_time, call), bench.mode, 1, bench.device), served)
