"""The operator workloads. Data is random bf16 unless a workload says otherwise."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Data:
    """Makes a workload's tensors. Tests divide the large sizes by `shrink`."""

    device: str
    shrink: int = 1

    def size(self, size: int) -> int:
        return size // self.shrink if size >= 2048 else size

    def __call__(self, *shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
        return torch.randn([self.size(size) for size in shape], dtype=dtype, device=self.device)

    def ids(self, count: int, limit: int) -> torch.Tensor:
        return torch.randint(self.size(limit), (self.size(count),), device=self.device)


@dataclass(frozen=True)
class Workload:
    name: str
    function: Callable[..., Any]
    inputs: Callable[[Data], tuple[Any, ...]]


_SQUARE = (8192, 8192)
_ROWS = (16384, 4096)
_SMALL = (8, 1024)


def _one(*shape: int, dtype: torch.dtype = torch.bfloat16) -> Callable[[Data], tuple[Any, ...]]:
    return lambda new: (new(*shape, dtype=dtype),)


def _two(first: tuple[int, ...], second: tuple[int, ...]) -> Callable[[Data], tuple[Any, ...]]:
    return lambda new: (new(*first), new(*second))


def _full(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.full(shape, 1.5, dtype=torch.bfloat16, device=device)


def _full_inputs(*shape: int) -> Callable[[Data], tuple[Any, ...]]:
    return lambda new: (tuple(map(new.size, shape)), torch.device(new.device))


POINTWISE = [
    Workload("add", torch.add, _two(_SQUARE, _SQUARE)),
    Workload("add, row broadcast", torch.add, _two(_SQUARE, (8192,))),
    Workload("mul, column broadcast", torch.mul, _two(_SQUARE, (8192, 1))),
    Workload("add, one transposed", torch.add, lambda new: (new(*_SQUARE), new(*_SQUARE).t())),
    Workload("mul, bf16 by fp32", torch.mul, lambda new: (new(*_SQUARE), new(*_SQUARE, dtype=torch.float32))),
    Workload("silu of a left half", F.silu, lambda new: (new(8192, 16384).chunk(2, -1)[0],)),
    Workload("gelu", F.gelu, _one(*_SQUARE)),
    Workload("cast to fp32", lambda x: x.float(), _one(*_SQUARE)),
    Workload("t().contiguous()", lambda x: x.t().contiguous(), _one(*_SQUARE)),
    Workload("swap heads and tokens", lambda x: x.transpose(1, 2).contiguous(), _one(8, 2048, 32, 128)),
    Workload("where", torch.where, lambda new: (new(*_SQUARE) > 0, new(*_SQUARE), new(*_SQUARE))),
    Workload("full", _full, _full_inputs(*_SQUARE)),
]

REDUCTIONS = [
    Workload("cat", lambda x, y: torch.cat([x, y], -1), _two((8, 32, 2048, 64), (8, 32, 2048, 64))),
    Workload("sum", torch.sum, _one(*_SQUARE)),
    Workload("sum(-1)", lambda x: x.sum(-1), _one(*_ROWS)),
    Workload("sum(0)", lambda x: x.sum(0), _one(*_ROWS)),
    Workload("argmax(-1)", lambda x: x.argmax(-1), _one(512, 128256)),
    Workload("softmax", lambda x: x.softmax(-1), _one(*_ROWS)),
    Workload("log_softmax", lambda x: x.log_softmax(-1), _one(2048, 128256)),
    Workload(
        "layer_norm", lambda x, w, b: F.layer_norm(x, w.shape, w, b), lambda new: (new(*_ROWS), new(4096), new(4096))
    ),
    Workload("rms_norm", lambda x, w: F.rms_norm(x, w.shape, w), _two(_ROWS, (4096,))),
    Workload("cumsum, fp32", lambda x: x.cumsum(-1), _one(4096, 8192, dtype=torch.float32)),
    Workload("embedding", F.embedding, lambda new: (new.ids(16384, 32000), new(32000, 4096))),
    Workload("topk(8), fp32", lambda x: x.topk(8).values, _one(16384, 128, dtype=torch.float32)),
]


def _backward(name: str, shape: tuple[int, int]) -> Workload:
    """Of the forward workload of that name, for every input."""
    forward = next(workload for workload in REDUCTIONS if workload.name == name)

    def inputs(new: Data) -> tuple[Any, ...]:
        leaves = [x.requires_grad_() for x in forward.inputs(new)]
        return forward.function(*leaves), leaves, new(*shape)

    return Workload(name, lambda y, leaves, grad: torch.autograd.grad(y, leaves, grad, retain_graph=True), inputs)


BACKWARD = [
    _backward("softmax", _ROWS),
    _backward("log_softmax", (2048, 128256)),
    _backward("layer_norm", _ROWS),
    _backward("rms_norm", _ROWS),
]

SWEEP_WIDTHS = (8, 31, 64, 197, 512, 1000, 2047, 4096, 8191, 16384, 32768, 50257, 131072, 262144)
_SWEEP_ELEMENTS = 2**25
_ROW_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "softmax": lambda x, w: x.softmax(-1),
    "log_softmax": lambda x, w: x.log_softmax(-1),
    "layer_norm": lambda x, w: F.layer_norm(x, w.shape, w, w),
    "rms_norm": lambda x, w: F.rms_norm(x, w.shape, w),
    "sum": lambda x, w: x.sum(-1),
}


def _rows_of(width: int, dtype: torch.dtype) -> Callable[[Data], tuple[Any, ...]]:
    return lambda new: (new(_SWEEP_ELEMENTS // width, width, dtype=dtype), new(width, dtype=dtype))


# Named "series: width", by which the chart draws them.
WIDTHS = [
    Workload(f"{name}, {label}: {width}", function, _rows_of(width, dtype))
    for name, function in _ROW_FUNCTIONS.items()
    for label, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32))
    for width in SWEEP_WIDTHS
]

HOST = [
    Workload("add", lambda x, y: x + y, _two(_SMALL, _SMALL)),
    Workload("times a number", lambda x: x * 0.5, _one(*_SMALL)),
    Workload("silu", F.silu, _one(*_SMALL)),
    Workload("cast", lambda x: x.float(), _one(*_SMALL)),
    Workload("full", _full, _full_inputs(*_SMALL)),
    Workload("mean", lambda x: x.mean(-1), _one(*_SMALL)),
    Workload("softmax", lambda x: x.softmax(-1), _one(*_SMALL)),
    Workload("cat", lambda x, y: torch.cat([x, y], -1), _two(_SMALL, _SMALL)),
    Workload("mm", torch.mm, _two((8, 256), (256, 256))),
]
