"""Plans the delta rule's launches."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton.language as tl

from tilewright.core import Decline, Descriptor, Multiple, Planner, Scalar, Spec, are_multiples
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels import reduction
from tilewright.kernels.delta_rule import chunk_kernels, gradient_kernels, scan_kernels
from tilewright.kernels.delta_rule.access import Inputs, Sizes, View
from tilewright.kernels.delta_rule.gradient_kernels import PairGradients
from tilewright.kernels.delta_rule.problem import DeltaProblem, Saved
from tilewright.kernels.delta_rule.scan_kernels import Ends
from tilewright.kernels.delta_rule.tiles import Pass, tile_for
from tilewright.kernels.hints import ONE, ZERO, needs_int64, register_budget
from tilewright.kernels.lang import states
from tilewright.kernels.pointwise import tiling as pointwise
from tilewright.kernels.pointwise.copying import contiguous, copy

_MAX_RECURRENT_TOKENS = 4
_MAX_LENGTH = 2**30  # a position and a chunk must fit 32 bits
_SLOTS_IN_A_STEP = 128
_ADD = reduction.Reduction(states.add)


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


def forward(p: Planner, problem: DeltaProblem, out: Spec, final_state: Spec | None, saved: Saved | None) -> None:
    """`saved` is given in training."""
    length, most = problem.v.shape[1], 1 if p.policy.batch_invariant else _MAX_RECURRENT_TOKENS
    ends, scale = Ends(_view(problem.initial_state), _view(final_state)), Scalar(problem.query_scale, torch.float32)
    sizes = _sizes(p, problem)
    if problem.cu_seqlens is None and (length == 0 or (saved is None and length <= most)):
        step = _Launch(p, problem, Pass.RECURRENT)
        step.per_sequence(scan_kernels.delta_rule_recurrent, step.inputs(), step.values(out), ends, sizes, scale)
        return

    saved = saved or Saved(*[p.empty(*layout) for layout in problem.saved_layouts()[:2]])
    prepare, scan = _Launch(p, problem, Pass.PREPARE), _Launch(p, problem, Pass.SCAN)
    prepare.per_chunk(
        chunk_kernels.delta_rule_prepare, prepare.inputs(), prepare.saved(Saved(*saved[:2])), sizes, scale
    )
    scan.per_sequence(scan_kernels.delta_rule_scan, *scan.for_scan(saved), scan.values(out), ends, sizes)


def backward(
    p: Planner, problem: DeltaProblem, saved: Saved, grad_out: Spec, grad_ends: Ends, grads: list[Spec]
) -> None:
    """`grads` are the contiguous outputs for q, k, v, g and beta."""
    (batch, length, heads, _), chunk = problem.v.shape, problem.chunk
    if length == 0:
        if grad_ends.initial:
            dtypes = (torch.float32,) * 2
            pointwise.launch(p, copy, [grad_ends.initial], [grad_ends.final or Scalar(0, torch.float32)], dtypes)
        return
    sizes, (grad_q, grad_k, grad_v, grad_g, grad_beta) = _sizes(p, problem), grads
    grad_states = p.empty(saved.states.shape, saved.states.dtype)
    scan = _Launch(p, problem, Pass.SCAN_BACKWARD)
    tensors = *scan.for_scan(Saved(*saved[:2])), scan.values(grad_out), scan.values(grad_v)
    ends = Ends(*map(_view, grad_ends))
    scan.per_sequence(scan_kernels.delta_rule_scan_backward, *tensors, scan.by_values(grad_states), ends, sizes)

    matrices = p.empty(saved.matrices.shape, saved.matrices.dtype)
    gates = p.empty((matrices.shape[0], 2, chunk), torch.float32)
    step = _Launch(p, problem, Pass.PAIRS)
    tensors = step.inputs(), step.saved(saved._replace(matrices=None)), step.values(grad_out), step.values(grad_v)
    pairs, scale = PairGradients(step.rows(matrices, chunk), gates), Scalar(problem.query_scale, torch.float32)
    step.per_chunk(gradient_kernels.delta_rule_pair_gradients, *tensors, pairs, sizes, scale)

    totals = grad_q, grad_k
    by_head = totals if sizes.group == 1 else [p.empty((batch, length, heads, x.shape[3]), x.dtype) for x in totals]
    step = _Launch(p, problem, Pass.GRADIENTS)
    step.per_chunk(
        gradient_kernels.delta_rule_gradients,
        step.inputs(),
        step.saved(saved._replace(matrices=None)),
        step.values(grad_out),
        step.by_values(grad_states),
        PairGradients(step.rows(matrices, chunk), gates),
        Inputs(*map(step.keys, by_head), step.values(grad_v), _gates(grad_g), _gates(grad_beta)),
        sizes,
    )
    for total, terms in zip(totals, by_head) if by_head is not totals else ():
        _sum_groups(p, total, terms, sizes.group)


def _sum_groups(p: Planner, total: Spec, terms: Spec, group: int) -> None:
    width = total.shape[3]
    rows = total.numel // width
    total = total._replace(shape=(rows, width), strides=(width, 1))
    terms = terms._replace(shape=(rows, group, width), strides=(group * width, width, 1))
    reduction.launch(p, _ADD, [total], [terms], [1], (torch.float32,), (Scalar(0, torch.float32),), any_order=True)


def _sizes(p: Planner, problem: DeltaProblem) -> Sizes:
    """With packed documents, this launches the kernel that checks their bounds and finds their chunks."""
    _, length, heads, _ = problem.v.shape
    if length > _MAX_LENGTH:
        raise Decline("the sequences are too long for 32-bit positions")
    sizes = Sizes(length, heads, heads // problem.k.shape[2], None, None)
    if problem.cu_seqlens is not None:
        spans = p.empty((problem.slots, 2), torch.int32)
        sizes = sizes._replace(cu_seqlens=contiguous(p, problem.cu_seqlens), spans=spans)
        constants: dict[str, Any] = {"CHUNK": problem.chunk, "SLOTS": _SLOTS_IN_A_STEP}
        p.launch(chunk_kernels.delta_rule_spans, (problem.sequences,), sizes, **constants)
    return sizes


class _Launch:
    """One kernel's tile, and its views of the tensors."""

    def __init__(self, p: Planner, problem: DeltaProblem, kind: Pass) -> None:
        self._p, self._problem, self._tile = p, problem, tile_for(kind, p.target, problem.chunk)
        self._by_tma = self._tile.by_tma and p.target.has_tma
        chunk, (keys, values), tile = problem.chunk, problem.widths, self._tile
        widths = keys, values, min(tile.values, values)
        self._form = _form(chunk, chunk.bit_length() - 1, *widths, tile.stages, problem.normalize, *self._arithmetic())

    def _arithmetic(self) -> tuple[tl.dtype, str, tl.dtype, str]:
        """The last four fields of Form."""
        target, dtype = self._p.target, self._problem.v.dtype
        has_tf32 = target.gemm.has_tf32 and target.backend == "cuda"  # AMD's back end cannot split an operand in two
        if dtype is not torch.bfloat16:
            precision = "tf32x3" if has_tf32 and dtype is torch.float16 else "ieee"
            return tl.float32, precision, tl.float32, precision
        # Errors in the inverse compound, so it needs more bits than bfloat16 has. Unit keys keep it in float16's range.
        if self._problem.normalize:
            return tl.bfloat16, "ieee", tl.float16, "ieee"
        return tl.bfloat16, "ieee", tl.float32, "tf32" if target.gemm.has_tf32 and not target.interpreted else "ieee"

    def inputs(self) -> Inputs:
        q, k, v, g, beta = self._problem[:5]
        return Inputs(self.keys(q), self.keys(k), self.values(v), _gates(g), _gates(beta))

    def keys(self, x: Spec) -> View:
        return self._tokens(x, self._form.key_width)

    def values(self, x: Spec) -> View:
        return self._tokens(x, self._form.value_block)

    def _tokens(self, x: Spec, columns: int) -> View:
        """TMA cannot stop at the end of a packed document, where the next one's NaN would come in."""
        x = x._replace(shape=_heads_first(x.shape), strides=_heads_first(x.strides))
        view: Any = _view(x)
        if self._by_tma and self._problem.cu_seqlens is None and type(view.strides) is Multiple:
            strides = [stride if size > 1 else view.strides.of for size, stride in zip(x.shape[:3], x.strides)]
            if all(strides):
                descriptor = Descriptor(x, x.shape, (*strides, 1), (1, 1, self._form.chunk, columns))
                return view._replace(base=descriptor, strides=None)
        return view

    def saved(self, saved: Saved) -> Saved:
        factors, matrices, errors, chunk_states = saved
        return Saved(factors, self.rows(matrices, self._form.chunk), *map(self.by_values, (errors, chunk_states)))

    def for_scan(self, saved: Saved) -> tuple[Inputs, Saved, Spec]:
        """A scan reads rows of the factors as tiles, and also needs their address."""
        return self.inputs(), self.saved(saved)._replace(factors=self.rows(saved.factors, 1)), saved.factors

    def by_values(self, x: Spec | None) -> Any:
        return self.rows(x, self._form.value_block)

    def rows(self, x: Spec | None, count: int) -> Any:
        """A view for `load_rows` and `store_rows`."""
        return Descriptor(x, x.shape, x.strides, (1, count, int(x.shape[2]))) if x and self._by_tma else x

    def per_chunk(self, kernel: Any, *args: Any) -> None:
        self._launch(kernel, self._problem.slots, args)

    def per_sequence(self, kernel: Any, *args: Any) -> None:
        self._launch(kernel, self._problem.sequences * (self._form.value_width // self._form.value_block), args)

    def _launch(self, kernel: Any, programs_per_head: int, args: tuple[Any, ...]) -> None:
        p, tile = self._p, self._tile
        options = (("num_stages", tile.stages), *(register_budget(p.target, tile.registers) if tile.registers else ()))
        grid = (programs_per_head * self._problem.v.shape[2],)
        p.launch(kernel, grid, *args, FORM=self._form, num_warps=tile.warps, options=options)


def _heads_first(values: tuple[int, ...]) -> tuple[int, ...]:
    return values[0], values[2], values[1], *values[3:]


@cache
def _constants(wide: bool, width: int) -> tuple[Any, Any]:
    return tl.constexpr(torch.int64 if wide else torch.int32), tl.constexpr(width)


def _view(x: Spec | None) -> View | None:
    if x is None:
        return None
    # The stride of a dimension of one could be anything, and must not choose a binary.
    outer = tuple([stride if size > 1 else 0 for size, stride in zip(x.shape[:3], x.strides)])
    vector = ALIGNMENT // x.dtype.itemsize
    in_vectors = x.aligned and x.strides[3] == 1 and are_multiples(vector, *outer)
    strides = Multiple((*outer, ONE), vector) if in_vectors else (*outer, x.strides[3])
    return View(x, strides, *_constants(needs_int64(x), int(x.shape[3])))


def _gates(x: Spec) -> View:
    return View(x._replace(aligned=False), (*_heads_first(x.strides), ZERO), *_constants(needs_int64(x), 1))
