"""Checks and times `tilewright.moe.experts` against the stock layer, from top-k ids."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from statistics import median

import torch
from torch import Tensor

from tilewright.bench import runner
from tilewright.bench.expert_layers import GPT_OSS, LAYERS, Inputs, LayerSizes, exact, stock
from tilewright.bench.expert_peers import PEERS
from tilewright.bench.runner import Row
from tilewright.moe import MXFP4, BlockFP8, experts
from tilewright.tuning import timing
from tilewright.tuning.timing import Call

Function = Callable[..., Tensor]

_MIB = 2**20
_DIFFERENTIABLE = ("x", "gate_up", "down", "weights")
_HOST_TURNS = _GPU_TURNS = 5
_SPIN_CYCLES = 8_000_000  # 4 ms: a backward pass, or one call of triton_kernels, takes the host over 1.5
_in_turns = partial(timing.gpu_times_in_turns, turns=_GPU_TURNS, spin_cycles=_SPIN_CYCLES)


def measure(group: str, peers: Sequence[str] = (), device: str = "cuda") -> Iterator[Row]:
    layers, rows_of = GROUPS[group]
    for layer in layers:
        yield from rows_of(group, layer, layer.inputs(device), [peer for peer in peers if peer in PEERS])


def _forward(group: str, layer: LayerSizes, inputs: Inputs, peers: Sequence[str]) -> Iterator[Row]:
    calls = [partial(function, *inputs) for function in (stock, experts)]
    expected, actual = (call() for call in calls)
    runner.compare(layer.name, actual, expected)
    rivals = {peer: call for peer in peers if (call := _checked_peer(peer, inputs, expected))}
    stock_us, ours_us, *others = _in_turns([*calls, *rivals.values()])
    row = Row(group, layer.name, stock_us, ours_us, peers_us=dict.fromkeys(peers) | dict(zip(rivals, others)))
    row.ceiling_share = _floor_us(layer, inputs) / row.ours_us
    row.figures["error"] = _errors(expected, actual, exact(*inputs))
    yield row


def _training(group: str, layer: LayerSizes, inputs: Inputs, peers: Sequence[str]) -> Iterator[Row]:
    leaves = [getattr(inputs, name).requires_grad_() for name in _DIFFERENTIABLE]
    grad = inputs.x.detach().flip(0)

    def step(function: Function) -> tuple[Tensor, ...]:
        return torch.autograd.grad(function(*inputs), leaves, grad)

    expected, actual = step(stock), step(experts)
    runner.compare(layer.name, actual, expected)
    stock_us, ours_us = _in_turns([partial(step, stock), partial(step, experts)])
    row = Row(group, layer.name, stock_us, ours_us)
    row.ceiling_share = 3 * _floor_us(layer, inputs) / row.ours_us
    row.stock_peak_bytes, row.ours_peak_bytes = (runner.peak_bytes(partial(step, f)) for f in (stock, experts))
    gradients = sum(leaf.nbytes for leaf in leaves)
    row.figures["MiB held for backward"] = _held_bytes(stock, inputs) / _MIB, _held_bytes(experts, inputs) / _MIB
    row.figures["peak MiB above inputs and gradients"] = (
        (row.stock_peak_bytes - gradients) / _MIB,
        (row.ours_peak_bytes - gradients) / _MIB,
    )
    for name, *results in zip(_DIFFERENTIABLE, expected, actual, _exact_gradients(inputs, grad)):
        row.figures[f"error of the gradient for {name}"] = _errors(*results)
    yield row


def _wall(group: str, layer: LayerSizes, inputs: Inputs, peers: Sequence[str]) -> Iterator[Row]:
    calls = [partial(function, *inputs) for function in (stock, experts)]
    runner.compare(layer.name, calls[1](), calls[0]())
    stock_us, ours_us = map(median, zip(*([timing.host_time(call) for call in calls] for _ in range(_HOST_TURNS))))
    figures = {"wall µs, against our GPU µs": (timing.gpu_time(calls[1], spin_cycles=_SPIN_CYCLES), ours_us)}
    yield Row(group, layer.name, stock_us, ours_us, figures=figures)


def _packed(group: str, layer: LayerSizes, inputs: Inputs, peers: Sequence[str]) -> Iterator[Row]:
    """Stock, and our own bf16, run on the unpacked weights."""
    x, gate_up, down, ids, weights = inputs
    for packing in (MXFP4, BlockFP8):
        name = f"{packing.__name__}, {layer.name}"
        first, second = packing.quantize(gate_up), packing.quantize(down)
        unpacked = Inputs(x, first.dequantize(), second.dequantize(), ids, weights)
        call = partial(experts, x, first, second, ids, weights)
        expected, actual = stock(*unpacked), call()
        runner.compare(name, actual, expected)
        stock_us, plain_us, ours_us = _in_turns([partial(stock, *unpacked), partial(experts, *unpacked), call])
        row = Row(group, name, stock_us, ours_us)
        sizes = gate_up.nbytes + down.nbytes, sum(part.nbytes for part in (*first, *second))
        row.ceiling_share = _floor_us(layer, inputs, sizes[1]) / ours_us
        row.figures["µs, against our bf16"] = plain_us, ours_us
        row.figures["MiB of weights"] = sizes[0] / _MIB, sizes[1] / _MIB
        row.figures["error"] = _errors(expected, actual, exact(*unpacked))
        yield row


def _checked_peer(peer: str, inputs: Inputs, expected: Tensor) -> Call | None:
    try:
        call = PEERS[peer][1](inputs)
        runner.compare(peer, call(), expected)
        return call
    except Exception:
        return None


def _exact_gradients(inputs: Inputs, grad: Tensor) -> tuple[Tensor, ...]:
    leaves = {name: getattr(inputs, name).detach().double().requires_grad_() for name in _DIFFERENTIABLE}
    return torch.autograd.grad(exact(*inputs._replace(**leaves)), list(leaves.values()), grad.double())


def _errors(expected: Tensor, actual: Tensor, reference: Tensor) -> tuple[float, float]:
    """Stock's and ours: the worst element's error, as a share of the largest element."""
    stock_error, our_error = ((reference - x).norm(torch.inf) / reference.norm(torch.inf) for x in (expected, actual))
    return stock_error.item(), our_error.item()


def _held_bytes(function: Function, inputs: Inputs) -> int:
    """What a forward pass leaves allocated, less its result."""
    before = torch.cuda.memory_allocated()
    result = function(*inputs)
    return torch.cuda.memory_allocated() - before - result.nbytes


def _floor_us(layer: LayerSizes, inputs: Inputs, weight_bytes: int = 0) -> float:
    """Only the experts that have tokens are read."""
    weight_bytes = weight_bytes or inputs.gate_up.nbytes + inputs.down.nbytes
    return runner.floor_us(weight_bytes * len(inputs.ids.unique()) / layer.experts, layer.flops)


GROUPS: dict[str, tuple[list[LayerSizes], Callable[[str, LayerSizes, Inputs, Sequence[str]], Iterator[Row]]]] = {
    "experts-forward": (LAYERS, _forward),
    "experts-training": ([layer for layer in LAYERS if layer.tokens == 8192], _training),
    "experts-wall": ([layer for layer in LAYERS if layer.tokens == 1], _wall),
    "experts-packed": ([layer for layer in LAYERS if layer.model == GPT_OSS.model], _packed),
    "experts-skewed": ([layer._replace(skewed=True) for layer in LAYERS if layer.tokens > 1], _forward),
}
