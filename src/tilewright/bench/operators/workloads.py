"""Times single operators with the switch off and on. Inputs are random bf16 unless a workload says otherwise."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from tilewright.bench import runner
from tilewright.bench.runner import Bench, Data, FailedRow, Row
from tilewright.compat import tree_leaves
from tilewright.runtime.switch import enabled
from tilewright.tuning import timing


class Workload(NamedTuple):
    name: str
    function: Callable[..., Any]
    inputs: Callable[[Data], tuple[Any, ...]]


_SQUARE = (8192, 8192)
_ROWS = (16384, 4096)
_SMALL = (8, 1024)


def _random(*shapes: tuple[int, ...], dtype: torch.dtype = torch.bfloat16) -> Callable[[Data], tuple[Any, ...]]:
    return lambda new: tuple(new(*shape, dtype=dtype) for shape in shapes)


def _full(shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    return torch.full(shape, 1.5, dtype=torch.bfloat16, device=device)


def _full_inputs(*shape: int) -> Callable[[Data], tuple[Any, ...]]:
    return lambda new: (tuple(map(new.size, shape)), torch.device(new.device))


POINTWISE = [
    Workload("add", torch.add, _random(_SQUARE, _SQUARE)),
    Workload("add, row broadcast", torch.add, _random(_SQUARE, (8192,))),
    Workload("mul, column broadcast", torch.mul, _random(_SQUARE, (8192, 1))),
    Workload("add, one transposed", torch.add, lambda new: (new(*_SQUARE), new(*_SQUARE).t())),
    Workload("mul, bf16 by fp32", torch.mul, lambda new: (new(*_SQUARE), new(*_SQUARE, dtype=torch.float32))),
    Workload("silu of a left half", F.silu, lambda new: (new(8192, 16384).chunk(2, -1)[0],)),
    Workload("gelu", F.gelu, _random(_SQUARE)),
    Workload("cast to fp32", lambda x: x.float(), _random(_SQUARE)),
    Workload("t().contiguous()", lambda x: x.t().contiguous(), _random(_SQUARE)),
    Workload("swap heads and tokens", lambda x: x.transpose(1, 2).contiguous(), _random((8, 2048, 32, 128))),
    Workload("where", torch.where, lambda new: (new(*_SQUARE) > 0, new(*_SQUARE), new(*_SQUARE))),
    Workload("full", _full, _full_inputs(*_SQUARE)),
]

REDUCTIONS = [
    Workload("cat", lambda x, y: torch.cat([x, y], -1), _random((8, 32, 2048, 64), (8, 32, 2048, 64))),
    Workload("sum", torch.sum, _random(_SQUARE)),
    Workload("sum(-1)", lambda x: x.sum(-1), _random(_ROWS)),
    Workload("sum(0)", lambda x: x.sum(0), _random(_ROWS)),
    Workload("argmax(-1)", lambda x: x.argmax(-1), _random((512, 128256))),
    Workload("softmax", lambda x: x.softmax(-1), _random(_ROWS)),
    Workload("log_softmax", lambda x: x.log_softmax(-1), _random((2048, 128256))),
    Workload("layer_norm", lambda x, w, b: F.layer_norm(x, w.shape, w, b), _random(_ROWS, (4096,), (4096,))),
    Workload("rms_norm", lambda x, w: F.rms_norm(x, w.shape, w), _random(_ROWS, (4096,))),
    Workload("cumsum, fp32", lambda x: x.cumsum(-1), _random((4096, 8192), dtype=torch.float32)),
    Workload("embedding", F.embedding, lambda new: (new.ids(16384, 32000), new(32000, 4096))),
    Workload("topk(8), fp32", lambda x: x.topk(8).values, _random((16384, 128), dtype=torch.float32)),
]


def _backward(name: str, shape: tuple[int, int]) -> Workload:
    """The gradients of every input of the forward workload of that name, whose result has `shape`."""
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

# The chart parses these names as "series: width".
WIDTHS = [
    Workload(f"{name}, {label}: {width}", function, _random((_SWEEP_ELEMENTS // width, width), (width,), dtype=dtype))
    for name, function in _ROW_FUNCTIONS.items()
    for label, dtype in (("bf16", torch.bfloat16), ("fp32", torch.float32))
    for width in SWEEP_WIDTHS
]

HOST = [
    Workload("add", lambda x, y: x + y, _random(_SMALL, _SMALL)),
    Workload("times a number", lambda x: x * 0.5, _random(_SMALL)),
    Workload("silu", F.silu, _random(_SMALL)),
    Workload("cast", lambda x: x.float(), _random(_SMALL)),
    Workload("full", _full, _full_inputs(*_SMALL)),
    Workload("mean", lambda x: x.mean(-1), _random(_SMALL)),
    Workload("softmax", lambda x: x.softmax(-1), _random(_SMALL)),
    Workload("cat", lambda x, y: torch.cat([x, y], -1), _random(_SMALL, _SMALL)),
    Workload("mm", torch.mm, _random((8, 256), (256, 256))),
]

WORKLOADS = {"pointwise": POINTWISE, "reductions": REDUCTIONS, "backward": BACKWARD, "widths": WIDTHS, "host": HOST}


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    for name, function, make_inputs in WORKLOADS[bench.group]:
        yield bench.attempt(name, _row, function, make_inputs)


def _row(bench: Bench, name: str, function: Callable[..., Any], make_inputs: Callable[[Data], Any]) -> Row:
    timer, turns = (timing.host_time, 31) if bench.group == "host" else (timing.gpu_time, 1)
    inputs = make_inputs(bench.data())
    call = partial(function, *inputs)
    expected, served = runner.check(name, call, bench.mode, bench.device)

    times = runner.in_turns(partial(timer, call), bench.mode, turns, bench.device)
    row = Row(bench.group, name, *times, served, stock_peak_bytes=runner.peak_bytes(call))
    with enabled(bench.mode, device=bench.device):
        row.ours_peak_bytes = runner.peak_bytes(call)
    if bench.group not in ("host", "backward"):  # a backward also reads saved tensors, which are not among its inputs
        row.ceiling_share = runner.floor_us(_moved_bytes(function, inputs, expected)) / row.ours_us
    for peer in [peer for peer in bench.peers if peer in PEERS]:
        row.peers_us[peer] = _peer_us(peer, function, inputs, expected, timer)
    return row


def _peer_us(
    peer: str, function: Callable[..., Any], inputs: tuple[Any, ...], expected: Any, timer: Callable[..., float]
) -> float | None:
    try:
        with PEERS[peer](function) as theirs:
            actual, microseconds = theirs(*inputs), timer(partial(theirs, *inputs))
        runner.compare(peer, actual, expected)
    except Exception:
        return None
    return microseconds


def _moved_bytes(function: Callable[..., Any], inputs: tuple[Any, ...], result: Any) -> int:
    """The least traffic: each input is read once and each output is written once."""
    moved = sum(x.nbytes for x in tree_leaves((inputs, result)) if isinstance(x, torch.Tensor))
    if function is F.embedding:  # it reads only the rows that it returns
        moved += result.nbytes - inputs[1].nbytes
    return moved


@contextmanager
def _compiled(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    torch.compiler.reset()
    yield torch.compile(lambda *args: function(*args), dynamic=False)


@contextmanager
def _flag_gems(function: Callable[..., Any]) -> Iterator[Callable[..., Any]]:
    import flag_gems

    with flag_gems.use_gems():
        yield function


PEERS = {"compile": _compiled, "flaggems": _flag_gems}
