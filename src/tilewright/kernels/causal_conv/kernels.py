"""The convolution's kernels. A thread walks a run of tokens with the last inputs of its channels in registers.

So each input is read once, and the backward evaluates each activation once. `lag` is one less than the taps.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.language.extra import libdevice

from tilewright.kernels.lang.casts import cast, round_to, widen
from tilewright.kernels.lang.dependent_launch import wait_for_predecessor
from tilewright.kernels.lang.grid import nth_tile, program_tiles
from tilewright.kernels.lang.math import LOG2_E

_BITS = tl.constexpr(64)  # in the mask of document starts, which covers a run and `lag` tokens on either side


class View(NamedTuple):
    base: Any
    strides: Any  # of the batch, the channels and the tokens. A weight's taps count as tokens


class Inputs(NamedTuple):
    x: View
    weight: View
    bias: Any  # a View or None
    before: Any  # the `lag` inputs before x: a View or None
    cu_seqlens: Any
    seq_idx: Any
    bounds: Any  # the length of cu_seqlens
    channels: Any
    length: Any


class Run(NamedTuple):
    batch: tl.tensor
    channel: tl.tensor
    inside: tl.tensor  # the mask of channels
    first: tl.tensor  # token


@triton.jit
def _locate(tile: tl.tensor, inputs: Inputs, runs: tl.tensor, FORM: tl.constexpr) -> Run:
    blocks = tl.cdiv(inputs.channels, FORM.channels)
    run, block = tile // blocks, tile % blocks
    channel = block.to(FORM.index) * FORM.channels + tl.arange(0, FORM.channels)
    return Run((run // runs).to(FORM.index), channel, channel < inputs.channels, (run % runs).to(FORM.index) * FORM.run)


@triton.jit
def _address(x: View, run: Run, token: tl.tensor) -> tl.tensor:
    return x.base + (run.batch * x.strides[0] + token * x.strides[2]) + run.channel * x.strides[1]


@triton.jit
def _load(x: View, run: Run, token: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    return tl.load(_address(x, run, token), run.inside & wanted, 0.0)


@triton.jit
def _store(x: View, run: Run, token: tl.tensor, value: tl.tensor, wanted: tl.tensor) -> None:
    tl.store(_address(x, run, token), cast(value, x.base.dtype.element_ty), run.inside & wanted)


@triton.jit
def _load_step(x: View, run: Run, token: tl.tensor, length: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """The compiler moves no load above a store, so a step's loads are all issued before its first store."""
    values = ()  # type: tl.tuple
    for i in tl.static_range(COUNT):
        values = values + (_load(x, run, token + i, token + i < length),)
    return values


@triton.jit
def _start(inputs: Inputs, run: Run, FORM: tl.constexpr) -> tl.tuple:
    """Returns the weight's taps, the bias, and the `lag` inputs before the run."""
    LAG: tl.constexpr = FORM.lag
    taps, window = (), ()  # type: tl.tuple, tl.tuple
    for tap in tl.static_range(LAG + 1):
        taps = taps + (_load(inputs.weight, run, tap, True).to(FORM.compute),)
    bias = tl.zeros_like(taps[0])
    if inputs.bias is not None:
        bias = _load(inputs.bias, run, 0, True).to(FORM.compute)
    for tap in tl.static_range(LAG):
        token = run.first - FORM.lag + tap
        value = _load(inputs.x, run, token, token >= 0).to(FORM.compute)
        if inputs.before is not None:
            value += _load(inputs.before, run, token + FORM.lag, token < 0).to(FORM.compute)
        window = window + (value,)
    return taps, bias, window


@triton.jit
def _either(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a | b


@triton.jit
def _document_starts(inputs: Inputs, run: Run, FORM: tl.constexpr) -> tl.tensor:
    """Bit i is set if a document other than the first starts at token `run.first - lag + i`."""
    origin, lane = run.first - FORM.lag, tl.arange(0, _BITS)
    bits = tl.zeros((_BITS,), tl.int64)
    if inputs.seq_idx is not None:
        token, ids = origin + lane, inputs.seq_idx.base + run.batch * inputs.seq_idx.strides[0]
        inside, stride = (token > 0) & (token < inputs.length), inputs.seq_idx.strides[2]
        differs = tl.load(ids + token * stride, inside, 0) != tl.load(ids + (token - 1) * stride, inside, 0)
        bits = differs.to(tl.int64) << lane
    if inputs.cu_seqlens is not None:
        for start in range(0, inputs.bounds, _BITS):
            bound = tl.load(inputs.cu_seqlens + start + lane, start + lane < inputs.bounds, 0)
            near = (bound > 0) & (bound >= origin) & (bound < origin + _BITS)
            bits |= near.to(tl.int64) << ((bound - origin) & (_BITS - 1))
    return tl.reduce(bits, 0, _either)


@triton.jit
def _if_seen(value: tl.tensor, starts: tl.tensor, step: tl.tensor, TAP: tl.constexpr, FORM: tl.constexpr) -> tl.tensor:
    """Zero if this tap of the run's token number `step` lies in an earlier document."""
    if FORM.packed and FORM.lag > TAP:
        value = tl.where((starts >> (step + TAP + 1)) & ((1 << (FORM.lag - TAP)) - 1) == 0, value, 0.0)
    return value


@triton.jit
def _convolve(
    window: tl.tuple, taps: tl.tuple, bias: tl.tensor, starts: tl.tensor, step: tl.tensor, FORM: tl.constexpr
) -> tl.tensor:
    total = bias
    for tap in tl.static_range(len(taps)):
        total += _if_seen(window[tap], starts, step, tap, FORM) * taps[tap]
    return round_to(total, FORM.rounding) if FORM.silu else total


@triton.jit
def _sigmoid(x: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The exact form takes a third of the kernel's instructions, and rounding to 16 bits hides the difference."""
    if FORM.rounding.primitive_bitwidth == 16:
        result = libdevice.fast_dividef(tl.full(x.shape, 1.0, tl.float32), 1 + tl.exp2(x * -LOG2_E))
    else:
        result = tl.sigmoid(x)
    return result


@triton.jit
def _forward(inputs: Inputs, out: View, run: Run, end: tl.tensor, FORM: tl.constexpr) -> None:
    taps, bias, window = _start(inputs, run, FORM)
    starts = _document_starts(inputs, run, FORM) if FORM.packed else 0
    for token in range(run.first, end, FORM.step):
        values = _load_step(inputs.x, run, token, end, FORM.step)
        for i in tl.static_range(len(values)):
            seen = window + (widen(values[i]),)
            total = _convolve(seen, taps, bias, starts, token + i - run.first, FORM)
            _store(out, run, token + i, total * _sigmoid(total, FORM) if FORM.silu else total, token + i < end)
            window = seen[1:]


@triton.jit
def tilewright_causal_conv(
    inputs: Inputs, out: View, runs: tl.tensor, tiles: tl.tensor | None, FORM: tl.constexpr, PDL: tl.constexpr
) -> None:
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        run = _locate(nth_tile(n), inputs, runs, FORM)
        _forward(inputs, out, run, tl.minimum(run.first + FORM.run, inputs.length), FORM)


@triton.jit
def tilewright_causal_conv_update(
    inputs: Inputs,
    out: View,
    state: View,
    tiles: tl.tensor | None,
    KEPT: tl.constexpr,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """One run takes all of x. `state` holds KEPT inputs, of which `inputs.before` is the last `lag`."""
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        run = _locate(nth_tile(n), inputs, 1, FORM)
        shifted = ()  # type: tl.tuple
        for place in tl.static_range(KEPT):
            source = place + inputs.length.to(FORM.index)
            old, new = _load(state, run, source, source < KEPT), _load(inputs.x, run, source - KEPT, source >= KEPT)
            shifted = shifted + (tl.where(source < KEPT, old, cast(new, old.dtype)),)
        _forward(inputs, out, run, run.first + inputs.length, FORM)
        tl.debug_barrier()  # another thread may have read what this one overwrites
        for place in tl.static_range(KEPT):
            _store(state, run, place, shifted[place], True)


@triton.jit
def tilewright_causal_conv_backward(
    inputs: Inputs,
    grad: View,
    grad_x: View,
    grad_before: View | None,
    partials: View | None,  # [batch * runs, channels, taps], and one more tap for a bias
    runs: tl.tensor,
    tiles: tl.tensor | None,
    FORM: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """An input's gradient is complete `lag` tokens after it, so a program walks that far past its run."""
    LAG: tl.constexpr = FORM.lag
    wait_for_predecessor(PDL)
    for n in range(program_tiles(tiles)):
        run = _locate(nth_tile(n), inputs, runs, FORM)
        taps, bias, window = _start(inputs, run, FORM)
        starts = _document_starts(inputs, run, FORM) if FORM.packed else 0
        end, zero = tl.minimum(run.first + FORM.run, inputs.length), tl.zeros_like(bias)
        pending, sums = (), (zero, zero)  # type: tl.tuple, tl.tuple
        for _ in tl.static_range(LAG):
            pending, sums = pending + (zero,), sums + (zero,)

        for start in range(run.first, end + LAG, FORM.step):
            values = _load_step(inputs.x, run, start, inputs.length, FORM.step)
            grads = _load_step(grad, run, start, inputs.length, FORM.step)
            for i in tl.static_range(len(values)):
                token, step, seen, dz = start + i, start + i - run.first, window + (widen(values[i]),), widen(grads[i])
                if FORM.silu:
                    total = _convolve(seen, taps, bias, starts, step, FORM)
                    sigmoid = _sigmoid(total, FORM)
                    dz *= sigmoid * (1 + total * (1 - sigmoid))
                own, so_far = tl.where(token < end, dz, 0.0), pending + (zero,)
                dx, added = (), ()  # type: tl.tuple, tl.tuple
                for tap in tl.static_range(LAG + 1):
                    dx = dx + (so_far[tap] + _if_seen(dz, starts, step, tap, FORM) * taps[tap],)
                    added = added + (sums[tap] + _if_seen(seen[tap], starts, step, tap, FORM) * own,)
                _store(grad_x, run, token - LAG, dx[0], (step >= LAG) & (token - LAG < end))
                if grad_before is not None:
                    _store(grad_before, run, token, dx[0], token < LAG)
                window, pending, sums = seen[1:], dx[1:], added + (sums[LAG + 1] + own,)

        if partials is not None:
            row = Run(run.batch * runs + run.first // FORM.run, run.channel, run.inside, run.first)
            for tap in tl.static_range(LAG + 1 + (inputs.bias is not None)):
                _store(partials, row, tap, sums[tap], True)
