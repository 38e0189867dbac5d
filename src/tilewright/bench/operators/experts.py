"""Times `tilewright.moe.experts` on SwiGLU layers, from top-k ids, against stock PyTorch and other libraries."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.bench import runner
from tilewright.bench.runner import MIB, Bench, Row
from tilewright.moe import MXFP4, BlockFP8, experts
from tilewright.tuning import timing
from tilewright.tuning.timing import Timed

_SKEW = 4.0  # at the real sizes, nearly every token takes the first expert and many experts get none
_DIFFERENTIABLE = ("x", "gate_up", "down", "weights")
_TURNS = 5
_SPIN_CYCLES = 8_000_000  # 4 ms: the host takes over 1.5 ms to launch a backward pass, or one call of triton_kernels
_in_turns = partial(timing.gpu_times_in_turns, turns=_TURNS, spin_cycles=_SPIN_CYCLES)


class Inputs(NamedTuple):
    x: Tensor
    gate_up: Tensor
    down: Tensor
    ids: Tensor
    weights: Tensor


class LayerSizes(NamedTuple):
    model: str
    hidden: int
    intermediate: int
    experts: int
    k: int
    tokens: int = 1
    skewed: bool = False

    @property
    def name(self) -> str:
        return f"{self.model}, {self.tokens} token" + "s" * (self.tokens != 1)

    @property
    def flops(self) -> int:
        return 6 * self.tokens * self.k * self.hidden * self.intermediate

    def inputs(self, device: str) -> Inputs:
        """Seeded bf16 inputs, scaled so that the activations stay near 1."""
        generator = torch.Generator(device).manual_seed(0)

        def normal(*shape: int, std: float = 1.0, dtype: torch.dtype = torch.bfloat16) -> Tensor:
            return torch.empty(shape, dtype=dtype, device=device).normal_(std=std, generator=generator)

        logits = normal(self.tokens, self.experts, dtype=torch.float32)
        preference = _SKEW * self.skewed * torch.arange(1, self.experts + 1, device=device).log()
        ids = (logits - preference).topk(self.k).indices
        return Inputs(
            normal(self.tokens, self.hidden),
            normal(self.experts, 2 * self.intermediate, self.hidden, std=self.hidden**-0.5),
            normal(self.experts, self.hidden, self.intermediate, std=self.intermediate**-0.5),
            ids,
            logits.gather(1, ids).softmax(1).bfloat16(),
        )


QWEN3 = LayerSizes("Qwen3-30B", 2048, 768, 128, 8)
MIXTRAL = LayerSizes("Mixtral", 4096, 14336, 8, 2)
GPT_OSS = LayerSizes("gpt-oss-20b", 2880, 2880, 32, 4)
LAYERS = [layer._replace(tokens=tokens) for layer in (QWEN3, MIXTRAL, GPT_OSS) for tokens in (1, 64, 8192)]


def stock(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """Sort, gather, grouped GEMM, SwiGLU, grouped GEMM, scale, unsort and sum, with no host sync."""
    tokens, k = ids.shape
    sorted_ids, order = ids.flatten().sort()
    ends = torch.searchsorted(sorted_ids, torch.arange(len(down), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // k], gate_up.mT, ends).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * up, down.mT, ends) * weights.flatten()[order, None]
    places = torch.empty_like(order).scatter_(0, order, torch.arange(len(order), device=x.device))
    return rows[places].view(tokens, k, -1).sum(1)


def exact(x: Tensor, gate_up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    """The layer in float64, one expert at a time."""
    x, weights = x.double(), weights.double()
    result = torch.zeros_like(x)
    for expert, (first, second) in enumerate(zip(gate_up, down)):
        token, slot = torch.where(ids == expert)
        gate, up = F.linear(x[token], first.double()).chunk(2, -1)
        result.index_add_(0, token, F.linear(F.silu(gate) * up, second.double()) * weights[token, slot, None])
    return result


def measure(bench: Bench) -> Iterator[Row]:
    layers, rows_of = SUITES[bench.group]
    for layer in layers:
        yield from rows_of(bench, layer, layer.inputs(bench.device))


def _forward(bench: Bench, layer: LayerSizes, inputs: Inputs) -> Iterator[Row]:
    calls = [partial(function, *inputs) for function in (stock, experts)]
    expected, actual = (call() for call in calls)
    runner.compare(layer.name, actual, expected)
    peers = [peer for peer in bench.peers if peer in PEERS]
    rivals = {peer: call for peer in peers if (call := _checked_peer(peer, inputs, expected))}
    stock_us, ours_us, *others = _in_turns([*calls, *rivals.values()])
    row = Row(bench.group, layer.name, stock_us, ours_us, peers_us=dict.fromkeys(peers) | dict(zip(rivals, others)))
    row.ceiling_share = _floor_us(layer, inputs) / row.ours_us
    row.figures["error"] = _errors(expected, actual, exact(*inputs))
    yield row


def _training(bench: Bench, layer: LayerSizes, inputs: Inputs) -> Iterator[Row]:
    leaves = [getattr(inputs, name).requires_grad_() for name in _DIFFERENTIABLE]
    grad = inputs.x.detach().flip(0)

    def step(function: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(function(*inputs), leaves, grad)

    expected, actual = step(stock), step(experts)
    runner.compare(layer.name, actual, expected)
    stock_us, ours_us = _in_turns([partial(step, stock), partial(step, experts)])
    row = Row(bench.group, layer.name, stock_us, ours_us)
    row.ceiling_share = 3 * _floor_us(layer, inputs) / row.ours_us
    row.stock_peak_bytes, row.ours_peak_bytes = (runner.peak_bytes(partial(step, f)) for f in (stock, experts))
    gradients = sum(leaf.nbytes for leaf in leaves)
    row.figures["MiB held for backward"] = _held_bytes(stock, inputs) / MIB, _held_bytes(experts, inputs) / MIB
    row.figures["peak MiB above inputs and gradients"] = (
        (row.stock_peak_bytes - gradients) / MIB,
        (row.ours_peak_bytes - gradients) / MIB,
    )
    for name, *results in zip(_DIFFERENTIABLE, expected, actual, _exact_gradients(inputs, grad)):
        row.figures[f"error of the gradient for {name}"] = _errors(*results)
    yield row


def _wall(bench: Bench, layer: LayerSizes, inputs: Inputs) -> Iterator[Row]:
    calls = [partial(function, *inputs) for function in (stock, experts)]
    runner.compare(layer.name, calls[1](), calls[0]())
    stock_us, ours_us = map(median, zip(*([timing.host_time(call) for call in calls] for _ in range(_TURNS))))
    figures = {"wall µs, against our GPU µs": (timing.gpu_time(calls[1], spin_cycles=_SPIN_CYCLES), ours_us)}
    yield Row(bench.group, layer.name, stock_us, ours_us, figures=figures)


def _packed(bench: Bench, layer: LayerSizes, inputs: Inputs) -> Iterator[Row]:
    """The baselines are stock and our own bf16 kernels, both on the dequantized weights."""
    x, gate_up, down, ids, weights = inputs
    for packing in (MXFP4, BlockFP8):
        name = f"{packing.__name__}, {layer.name}"
        first, second = packing.quantize(gate_up), packing.quantize(down)
        unpacked = Inputs(x, first.dequantize(), second.dequantize(), ids, weights)
        call = partial(experts, x, first, second, ids, weights)
        expected, actual = stock(*unpacked), call()
        runner.compare(name, actual, expected)
        stock_us, plain_us, ours_us = _in_turns([partial(stock, *unpacked), partial(experts, *unpacked), call])
        row = Row(bench.group, name, stock_us, ours_us)
        sizes = gate_up.nbytes + down.nbytes, sum(part.nbytes for part in (*first, *second))
        row.ceiling_share = _floor_us(layer, inputs, sizes[1]) / ours_us
        row.figures["µs, against our bf16"] = plain_us, ours_us
        row.figures["MiB of weights"] = sizes[0] / MIB, sizes[1] / MIB
        row.figures["error"] = _errors(expected, actual, exact(*unpacked))
        yield row


def _checked_peer(peer: str, inputs: Inputs, expected: Tensor) -> Timed | None:
    try:
        call = PEERS[peer](inputs)
        runner.compare(peer, call(), expected)
        return call
    except Exception:
        return None


def _exact_gradients(inputs: Inputs, grad: Tensor) -> tuple[Tensor, ...]:
    leaves = {name: getattr(inputs, name).detach().double().requires_grad_() for name in _DIFFERENTIABLE}
    return torch.autograd.grad(exact(*inputs._replace(**leaves)), list(leaves.values()), grad.double())


def _errors(expected: Tensor, actual: Tensor, reference: Tensor) -> tuple[float, float]:
    """Stock's largest error and ours, each as a share of the reference's largest element."""
    stock_error, our_error = ((reference - x).norm(torch.inf) / reference.norm(torch.inf) for x in (expected, actual))
    return stock_error.item(), our_error.item()


def _held_bytes(function: Callable[..., Tensor], inputs: Inputs) -> int:
    """What a forward pass leaves allocated, less its result."""
    before = torch.cuda.memory_allocated()
    result = function(*inputs)
    return torch.cuda.memory_allocated() - before - result.nbytes


def _floor_us(layer: LayerSizes, inputs: Inputs, weight_bytes: int = 0) -> float:
    """Only the experts that have tokens are read."""
    weight_bytes = weight_bytes or inputs.gate_up.nbytes + inputs.down.nbytes
    return runner.floor_us(weight_bytes * len(inputs.ids.unique()) / layer.experts, layer.flops)


def _flag_gems(inputs: Inputs) -> Timed:
    from flag_gems.fused.fused_moe import fused_experts_impl

    x, gate_up, down, ids, weights = inputs
    return partial(fused_experts_impl, x, gate_up, down, weights, ids.int())


def _triton_kernels(inputs: Inputs) -> Timed:
    from triton_kernels import matmul_ogs as ogs
    from triton_kernels.swiglu import swiglu_fn
    from triton_kernels.tensor import make_ragged_tensor_metadata
    from triton_kernels.topk import topk

    x, gate_up, down, ids, weights = inputs
    count, k = len(down), ids.shape[1]
    # Its SwiGLU takes interleaved columns and adds 1 to the up half, which a bias takes off again.
    interleaved = torch.stack(gate_up.chunk(2, 1), 2).flatten(1, 2)
    bias = torch.zeros(interleaved.shape[:2], device=x.device)
    bias[:, 1::2] = -1
    swiglu = ogs.FusedActivation(ogs.FnSpecs("swiglu", swiglu_fn, ("alpha", "limit"), reduction_n=2), (1.0, math.inf))
    # Given the ids, its top-k searches for nothing: it reads their weights and builds the routing mask.
    scores, chosen = weights.new_zeros(len(x), count).scatter_(1, ids, weights), ids.int()

    def call() -> torch.Tensor:
        sparse = topk(scores, k, apply_softmax=False, y_indx=chosen)
        mask = sparse.mask_metadata
        by_expert, by_token = mask.col_sorted_indx, mask.row_sorted_indx
        ragged = make_ragged_tensor_metadata(mask.col_sum, len(by_token))
        routing = ogs.RoutingData(sparse.vals.flatten()[by_expert], mask.col_sum, count, k, ragged)
        gather, scatter = ogs.GatherIndx(by_expert, by_token), ogs.ScatterIndx(by_token, by_expert)
        hidden = ogs.matmul_ogs(x, interleaved.mT, bias, routing, gather_indx=gather, fused_activation=swiglu)
        return ogs.matmul_ogs(hidden, down.mT, None, routing, scatter_indx=scatter, gammas=routing.gate_scal)

    return call


# Each converts the inputs to the form that its library prefers, before any timing.
PEERS = {"flaggems": _flag_gems, "triton_kernels": _triton_kernels}
SUITES = {
    "experts-forward": (LAYERS, _forward),
    "experts-training": ([layer for layer in LAYERS if layer.tokens == 8192], _training),
    "experts-wall": ([layer for layer in LAYERS if layer.tokens == 1], _wall),
    "experts-packed": ([layer for layer in LAYERS if layer.model == GPT_OSS.model], _packed),
    "experts-skewed": ([layer._replace(skewed=True) for layer in LAYERS if layer.tokens > 1], _forward),
}
