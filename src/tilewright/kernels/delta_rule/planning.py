"""Plans the delta rule's launches."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton.language as tl

from tilewright.core import Decline, Descriptor, Multiple, Planner, Scalar, Spec, cdiv
from tilewright.kernels import reduction
from tilewright.kernels.delta_rule import chunk_kernels, gradient_kernels, scan_kernels
from tilewright.kernels.delta_rule.access import FACTOR_ROWS, Inputs, Scratch, Sizes, View
from tilewright.kernels.delta_rule.gradient_kernels import PairGradients
from tilewright.kernels.delta_rule.problem import DeltaProblem
from tilewright.kernels.delta_rule.scan_kernels import Ends
from tilewright.kernels.delta_rule.tiles import Pass, arithmetic_for, chunk_for, tile_for
from tilewright.kernels.hints import ZERO, needs_int64, register_budget, row_strides
from tilewright.kernels.lang.grid import launch_tiles
from tilewright.kernels.pointwise import tiling as pointwise
from tilewright.kernels.pointwise.copying import contiguous, copy

_MAX_RECURRENT_TOKENS = 4
_MAX_LENGTH = 2**30  # a position and a chunk must fit 32 bits
_SLOTS_IN_A_STEP = 128


@dataclass(frozen=True)
class Form:
    """What a binary knows of its call."""

    chunk: int
    levels: int  # log2(chunk)
    key_width: int
    value_width: int
    value_block: int
    stages: int
    normalize: bool
    operand: tl.dtype  # of the products
    precision: str  # of a float32 product
    inverse_operand: tl.dtype  # the same two, while the inverse is built
    inverse_precision: str


_form = cache(Form)  # constants are told apart by identity


def forward(p: Planner, problem: DeltaProblem, out: Spec, final_state: Spec | None) -> None:
    chunks, ends = _Chunks(p, problem), Ends(_view(problem.initial_state), _view(final_state))
    most = 1 if p.policy.batch_invariant else _MAX_RECURRENT_TOKENS
    if problem.cu_seqlens is None and problem.v.shape[1] <= most:
        step = _Launch(p, chunks, Pass.RECURRENT)
        step.per_sequence(
            scan_kernels.tilewright_delta_rule_recurrent, step.inputs(with_v=True), step.values(out), ends, chunks.scale
        )
    else:
        scratch, step = _prepare(p, chunks), _Launch(p, chunks, Pass.SCAN)
        step.per_sequence(
            scan_kernels.tilewright_delta_rule_scan,
            step.inputs(with_v=True),
            *step.for_scan(scratch),
            step.values(out),
            ends,
        )


def backward(p: Planner, problem: DeltaProblem, grad_out: Spec, grad_ends: Ends, grads: Sequence[Spec]) -> None:
    """`grads` are the contiguous outputs for q, k, v, g and beta."""
    if problem.v.shape[1] == 0:
        if grad_ends.initial:
            dtypes = (torch.float32,) * 2
            pointwise.launch(p, copy, [grad_ends.initial], [grad_ends.final or Scalar(0, torch.float32)], dtypes)
        return
    chunks, (keys, values) = _Chunks(p, problem), problem.widths
    prepared, step = _prepare(p, chunks), _Launch(p, chunks, Pass.SCAN)
    scratch = prepared._replace(errors=chunks.empty(values, chunks.size), states=chunks.empty(values, keys))
    ends = Ends(_view(problem.initial_state), None)
    step.per_sequence(
        scan_kernels.tilewright_delta_rule_scan, step.inputs(with_v=True), *step.for_scan(scratch), None, ends
    )

    # The other gradients derive from v's, so it keeps the range and precision of the products' operands until the end.
    grad_v = grads[2] if grads[2].dtype is chunks.dtype else p.empty(grads[2].shape, chunks.dtype)
    grad_states, step = chunks.empty(values, keys), _Launch(p, chunks, Pass.SCAN_BACKWARD)
    tensors = (
        step.inputs(),
        *step.for_scan(prepared),
        step.values(grad_out),
        step.values(grad_v),
        step.by_values(grad_states),
    )
    step.per_sequence(scan_kernels.tilewright_delta_rule_scan_backward, *tensors, Ends(*map(_view, grad_ends)))
    _chunk_gradients(p, chunks, scratch, grad_out, grad_states, [*grads[:2], grad_v, *grads[3:]])
    if grad_v is not grads[2]:
        pointwise.launch(p, copy, [grads[2]], [grad_v], (chunks.dtype,) * 2)


def _prepare(p: Planner, chunks: _Chunks) -> Scratch:
    size, step = chunks.size, _Launch(p, chunks, Pass.PREPARE)
    scratch = Scratch(chunks.empty(FACTOR_ROWS.value, size, torch.float32), chunks.empty(2 * size, size))
    step.per_chunk(chunk_kernels.tilewright_delta_rule_prepare, step.inputs(), step.scratch(scratch), chunks.scale)
    return scratch


def _chunk_gradients(
    p: Planner, chunks: _Chunks, scratch: Scratch, grad_out: Spec, grad_states: Spec, grads: Sequence[Spec]
) -> None:
    grad_q, grad_k, grad_v, grad_g, grad_beta = grads
    # The scans are done with the matrices, so their gradients take their place.
    matrices, gates = scratch.matrices, chunks.empty(2, chunks.size, torch.float32)
    scratch, step = scratch._replace(matrices=None), _Launch(p, chunks, Pass.PAIRS)
    tensors = step.inputs(), step.scratch(scratch._replace(states=None)), step.values(grad_out), step.values(grad_v)
    pairs = PairGradients(step.rows(matrices, chunks.size), gates)
    step.per_chunk(gradient_kernels.tilewright_delta_rule_pair_gradients, *tensors, pairs, chunks.scale)

    totals, group, step = (grad_q, grad_k), chunks.sizes.group, _Launch(p, chunks, Pass.GRADIENTS)
    by_head = totals if group == 1 else [p.empty((*grad_v.shape[:3], x.shape[3]), x.dtype) for x in totals]
    dq, dk = map(step.keys, by_head)
    q, k = map(_tokens, chunks.problem[:2])  # by pointer, to keep to eight descriptors
    step.per_chunk(
        gradient_kernels.tilewright_delta_rule_gradients,
        step.inputs()._replace(q=q, k=k),
        step.scratch(scratch),
        step.values(grad_out),
        step.by_values(grad_states),
        PairGradients(step.rows(matrices, chunks.size), gates),
        Inputs(dq, dk, step.values(grad_v), _gates(grad_g), _gates(grad_beta)),
    )
    if by_head is not totals:
        for total, terms in zip(totals, by_head):
            _sum_groups(p, total, terms, group)


def _sum_groups(p: Planner, total: Spec, terms: Spec, group: int) -> None:
    width = total.shape[3]
    rows = total.numel // width
    total = total._replace(shape=(rows, width), strides=(width, 1))
    terms = terms._replace(shape=(rows, group, width), strides=(group * width, width, 1))
    reduction.sum_partials(p, total, terms, [1])


class _Chunks:
    """How a call's tokens fall into chunks. With packed documents, making one launches the kernel that finds them."""

    def __init__(self, p: Planner, problem: DeltaProblem) -> None:
        (batch, length, heads, _), cu_seqlens = problem.v.shape, problem.cu_seqlens
        if length > _MAX_LENGTH:
            raise Decline("the sequences are too long for 32-bit positions")
        self._p, self.problem, self.scale = p, problem, Scalar(problem.query_scale, torch.float32)
        self.dtype = torch.bfloat16 if problem.v.dtype is torch.bfloat16 else torch.float32  # of the products' operands
        self.size = size = chunk_for(p.target, problem.v.dtype, *problem.widths)
        self.sizes = Sizes(length, heads, heads // problem.k.shape[2], None, None)
        # The host does not know the documents' lengths, so document n starts at slot `cu_seqlens[n] // size + n`.
        self.slots = batch * cdiv(length, size) if cu_seqlens is None else length // size + problem.sequences
        if cu_seqlens is not None:
            spans = p.empty((self.slots, 2), torch.int32)
            self.sizes = self.sizes._replace(cu_seqlens=contiguous(p, cu_seqlens), spans=spans)
            documents = problem.sequences
            launch_tiles(
                p, chunk_kernels.tilewright_delta_rule_spans, documents, self.sizes, CHUNK=size, SLOTS=_SLOTS_IN_A_STEP
            )

    def empty(self, rows: int, columns: int, dtype: torch.dtype | None = None) -> Spec:
        """A matrix for each chunk of each head."""
        return self._p.empty((self.slots * self.sizes.heads, rows, columns), dtype or self.dtype)


class _Launch:
    """One kernel's tile, and its views of the tensors."""

    def __init__(self, p: Planner, chunks: _Chunks, kind: Pass) -> None:
        problem, size, (keys, values) = chunks.problem, chunks.size, chunks.problem.widths
        tile = tile_for(kind, p.target, size, keys)
        self._p, self._chunks, self._problem, self._tile = p, chunks, problem, tile
        self._by_tma = tile.by_tma and p.target.has_tma
        products, inverse = arithmetic_for(p.target, problem.v.dtype, problem.normalize)
        shape = size, size.bit_length() - 1, keys, values, min(tile.values, values)
        self._form = _form(*shape, tile.stages, problem.normalize, *products, *inverse)

    def inputs(self, with_v: bool = False) -> Inputs:
        """A descriptor costs host time even if it is unused, and a launch may have only eight."""
        q, k, v, g, beta = self._problem[:5]
        return Inputs(self.keys(q), self.keys(k), self.values(v) if with_v else None, _gates(g), _gates(beta))

    def keys(self, x: Spec) -> View:
        return self._blocks(x, self._form.key_width)

    def values(self, x: Spec) -> View:
        return self._blocks(x, self._form.value_block)

    def _blocks(self, x: Spec, columns: int) -> View:
        """TMA cannot stop at the end of a packed document, where the next one's NaN would come in."""
        view = _tokens(x)
        x = view.base
        if self._by_tma and self._problem.cu_seqlens is None and type(view.strides) is Multiple:
            strides = [stride if size > 1 else view.strides.of for size, stride in zip(x.shape[:3], x.strides)]
            if all(strides):
                descriptor = Descriptor(x, x.shape, (*strides, 1), (1, 1, self._form.chunk, columns))
                return view._replace(base=descriptor, strides=None)
        return view

    def scratch(self, scratch: Scratch) -> Scratch:
        factors, matrices, errors, chunk_states = scratch
        return Scratch(factors, self.rows(matrices, self._form.chunk), *map(self.by_values, (errors, chunk_states)))

    def for_scan(self, scratch: Scratch) -> tuple[Scratch, Spec]:
        """A scan reads rows of the factors as tiles, and also needs their address."""
        return self.scratch(scratch)._replace(factors=self.rows(scratch.factors, 1)), scratch.factors

    def by_values(self, x: Spec | None) -> Any:
        return self.rows(x, self._form.value_block)

    def rows(self, x: Spec | None, count: int) -> Any:
        """A view for `load_rows` and `store_rows`."""
        return Descriptor(x, x.shape, x.strides, (1, count, int(x.shape[2]))) if x and self._by_tma else x

    def per_chunk(self, kernel: Any, *args: Any) -> None:
        self._launch(kernel, self._chunks.slots, args)

    def per_sequence(self, kernel: Any, *args: Any) -> None:
        self._launch(kernel, self._problem.sequences * (self._form.value_width // self._form.value_block), args)

    def _launch(self, kernel: Any, tiles_per_head: int, args: tuple[Any, ...]) -> None:
        p, tile = self._p, self._tile
        options = (("num_stages", tile.stages), *(register_budget(p.target, tile.registers) if tile.registers else ()))
        tiles, sizes = tiles_per_head * self._problem.v.shape[2], self._chunks.sizes
        launch_tiles(p, kernel, tiles, *args, sizes, FORM=self._form, num_warps=tile.warps, options=options)


def _heads_first(values: tuple[int, ...]) -> tuple[int, ...]:
    return values[0], values[2], values[1], *values[3:]


@cache
def _constants(wide: bool, width: int) -> tuple[Any, Any]:
    return tl.constexpr(torch.int64 if wide else torch.int32), tl.constexpr(width)


def _view(x: Spec | None) -> View | None:
    return x and View(x, row_strides(x), *_constants(needs_int64(x), int(x.shape[3])))


def _tokens(x: Spec) -> Any:
    return _view(x._replace(shape=_heads_first(x.shape), strides=_heads_first(x.strides)))


def _gates(x: Spec) -> View:
    return View(x._replace(aligned=False), (*_heads_first(x.strides), ZERO), *_constants(needs_int64(x), 1))
