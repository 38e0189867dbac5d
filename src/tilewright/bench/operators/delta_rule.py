"""Times the parts of Qwen3.5's gated delta net against transformers' own PyTorch code, and optionally fla-core."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from inspect import unwrap
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright import nn
from tilewright.bench import runner
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.compat import tree_leaves
from tilewright.operators.gated_norm import gated_rms_norm
from tilewright.tuning import timing
from tilewright.tuning.timing import Timed

_HEAD_SIZE, _TAPS, _EPS = 128, 4, 1e-6
_TURNS = 3
_SPIN_CYCLES = 4_000_000  # 2 ms: longer than the host takes to launch fla-core's kernels


class _Part(NamedTuple):
    inputs: list[Tensor]
    stock: Callable[..., Any]
    ours: Callable[..., Any]
    fla: Callable[..., Any] | None = None


def _stock() -> Any:
    """Its functions are unwrapped before use, or they would call fla-core where that is installed."""
    from transformers.models.qwen3_5 import modeling_qwen3_5

    return modeling_qwen3_5


def _fla_chunked(*inputs: Tensor) -> Any:
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return chunk_gated_delta_rule(*inputs, use_qk_l2norm_in_kernel=True)


def _fla_recurrent(*inputs: Tensor, **options: Any) -> Any:
    from fla.ops.gated_delta_rule import fused_recurrent_gated_delta_rule

    q, k, v, g, beta = inputs
    return fused_recurrent_gated_delta_rule(q, k, v, g=g, beta=beta, use_qk_l2norm_in_kernel=True, **options)


def _new(bench: Bench, *shape: int, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    return torch.randn(shape, dtype=dtype, device=bench.device)


def _rule(bench: Bench, *gates: int) -> _Part:
    """q, k and v are contiguous, since fla-core would copy a model's slices."""
    g = -0.05 * _new(bench, *gates, dtype=torch.float32).exp()
    inputs = [*[_new(bench, *gates, _HEAD_SIZE) for _ in range(3)], g, _new(bench, *gates).sigmoid()]
    stock = partial(unwrap(_stock().torch_chunk_gated_delta_rule), use_qk_l2norm_in_kernel=True)
    return _Part(inputs, stock, partial(nn.gated_delta_rule, normalize_qk=True), _fla_chunked)


def _decoding(bench: Bench, batch: int, length: int, heads: int) -> _Part:
    def with_state(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        return lambda *inputs: function(*inputs[:5], initial_state=inputs[5], output_final_state=True, **options)

    state = _new(bench, batch, heads, _HEAD_SIZE, _HEAD_SIZE, dtype=torch.float32)
    stock = with_state(unwrap(_stock().torch_recurrent_gated_delta_rule), use_qk_l2norm_in_kernel=True)
    ours = with_state(nn.gated_delta_rule, normalize_qk=True)
    return _Part([*_rule(bench, batch, length, heads).inputs, state], stock, ours, with_state(_fla_recurrent))


def _convolution(bench: Bench, batch: int, length: int, heads: int) -> _Part:
    channels = 3 * heads * _HEAD_SIZE
    stock, ours = [partial(f, activation="silu") for f in (unwrap(_stock().causal_conv1d_fn), nn.causal_conv1d)]
    return _Part([_new(bench, batch, length, channels).mT, _new(bench, channels, _TAPS)], stock, ours)


def _norm(bench: Bench, batch: int, length: int, heads: int) -> _Part:
    module = _stock().Qwen3_5RMSNormGated(_HEAD_SIZE, _EPS).to(bench.device, torch.bfloat16)
    x, gate = [_new(bench, batch * length * heads, _HEAD_SIZE) for _ in range(2)]
    return _Part([x, gate, module.weight], lambda x, gate, _: module(x, gate), partial(gated_rms_norm, eps=_EPS))


def _results(function: Callable[..., Any], inputs: list[Tensor], grads: list[Tensor]) -> list[Tensor]:
    """With the inputs' gradients, if there are `grads`."""
    with torch.set_grad_enabled(bool(grads)):
        results = [x for x in tree_leaves(function(*inputs)) if x is not None]
        return [*results, *torch.autograd.grad(results, inputs, grads)] if grads else results


def _is_right(bench: Bench, name: str, call: Timed, expected: list[Tensor]) -> bool:
    try:
        runner.compare(name, call(), expected)
    except Exception as error:  # fla-core's backward refuses Hopper on some versions of Triton
        bench.log(f"fla gives no figure for {name}: {error}")
        return False
    return True


def _row(bench: Bench, name: str, make: Callable[..., _Part], batch: int, length: int, trains: bool) -> Row:
    part = make(bench, bench.size(batch, 1), bench.size(length, min(length, 5)), bench.size(16, 1))
    inputs = [x.requires_grad_(trains) for x in part.inputs]
    grads = [torch.randn_like(x) for x in _results(part.ours, inputs, [])] if trains else []
    calls: list[Timed] = [partial(_results, function, inputs, grads) for function in (part.stock, part.ours)]
    expected: Any = calls[0]()
    runner.compare(name, calls[1](), expected)
    fla = partial(_results, part.fla, inputs, grads) if part.fla and "fla" in bench.peers else None
    if fla and _is_right(bench, name, fla, expected):
        calls.append(fla)
    stock_us, ours_us, *peer_us = timing.gpu_times_in_turns(calls, _TURNS, _SPIN_CYCLES)
    moved = sum(x.nbytes for x in (*inputs, *grads, *expected))
    row = Row(bench.group, name, stock_us, ours_us, ceiling_share=runner.floor_us(moved) / ours_us)
    row.peers_us = {"fla": next(iter(peer_us), None)} if fla else {}
    return row


def measure(bench: Bench) -> Iterator[Row | FailedRow]:
    for batch, length in ((4, 4096), (1, 8192)):
        yield bench.attempt(f"delta rule, {batch}x{length}: forward", _row, _rule, batch, length, False)
    for batch in (1, 32):
        yield bench.attempt(f"delta rule, batch {batch}: decode", _row, _decoding, batch, 1, False)
    for name, make in (("delta rule", _rule), ("convolution", _convolution), ("gated norm", _norm)):
        yield bench.attempt(f"{name}, 4x1024: forward", _row, make, 4, 1024, False)
        yield bench.attempt(f"{name}, 4x1024: and backward", _row, make, 4, 1024, True)
