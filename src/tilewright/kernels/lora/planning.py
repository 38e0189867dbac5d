"""Plans the launches of the adapters that share an input.

Their `hidden` is float32 [rows, width]: each adapter's `scale * dropout(x) @ a.T` in turn, padded with zeros.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl

from tilewright.core import Multiple, Planner, Scalar, Spec, are_multiples, cdiv
from tilewright.core.sizes import maximum
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.hints import ONE, next_power_of_2
from tilewright.kernels.lang.grid import capped_grid
from tilewright.kernels.lang.philox import dropout_draw
from tilewright.kernels.lora import kernels
from tilewright.kernels.lora.kernels import SUMMED, TILE, Extent, Matrix, Sum, Term

_LEAST_WIDTH = 16  # of a tensor core's operand
_MOST_WIDTH = 64  # of one launch's terms together. A higher rank is cut into several terms
# No length decides how columns are shared out, so a token's result is the same in any batch.
_SHRINK_SPAN = 512
_LEAST_EXPAND_SPAN, _MOST_EXPAND_SPLITS = 256, 64
_ROOMY_SHARED_BYTES = 128 * 1024


class AdapterSpecs(NamedTuple):
    a: Spec  # [rank, in]
    b: Spec  # [out, rank]
    layer: int
    scale: float
    dropout_p: float
    kept: Spec | None  # bool, like x. With none, a dropout's mask is computed


class DropoutState(NamedTuple):
    """Where PyTorch's generator stood before the first mask that is computed, and how its kernel walks a tensor."""

    seed: Any
    offset: Any
    resident_blocks: int
    vector: int


class _Slice(NamedTuple):
    """Some of an adapter's rank."""

    index: int  # type: ignore[assignment]
    first: int
    rank: int
    width: int
    column: int  # in `hidden`


def hidden_width(ranks: Sequence[int]) -> int:
    return sum([part.width for part in _slices(ranks)])


def _slices(ranks: Sequence[int]) -> list[_Slice]:
    slices, column = [], 0
    for index, whole in enumerate(map(int, ranks)):
        for first in range(0, whole, _MOST_WIDTH):
            rank = min(whole - first, _MOST_WIDTH)
            slices.append(_Slice(index, first, rank, max(next_power_of_2(rank), _LEAST_WIDTH), column))
            column += slices[-1].width
    return slices


class Launcher:
    """`dtype` is that of the adapters' products.

    With `by_b`, a term's wide factor is its adapter's `b.T`. Otherwise it is `a`, and the term has the mask.
    """

    def __init__(
        self, p: Planner, x: Spec, adapters: Sequence[AdapterSpecs], dropout: DropoutState, dtype: torch.dtype
    ) -> None:
        self._p, self._x, self._adapters, self._rows = p, x, adapters, x.shape[0]
        self._slices = _slices([adapter.a.shape[0] for adapter in adapters])
        # Partial sums grow with the rank, so at a high one each program takes a longer span.
        self._stretch = 1 + max([part.first for part in self._slices]) // _MOST_WIDTH
        tiles = cdiv(self._rows * self._stretch, _MOST_EXPAND_SPLITS * TILE.value)
        self._expand_span = maximum(tiles * TILE.value, _LEAST_EXPAND_SPAN * self._stretch)
        in_pieces = x.dtype is torch.bfloat16 and dtype is not x.dtype
        dot = x.dtype if in_pieces or dtype is x.dtype else torch.float32
        self._constants: dict[str, Any] = {"DOT": dot, "PIECES": 3 if in_pieces else 1}
        self._constants["STAGES"] = 3 if p.target.shared_bytes >= _ROOMY_SHARED_BYTES else 2
        self._masks: list[tuple[Any, Any]] = []
        for adapter in adapters:
            earlier = sum([bool(draw) for _, draw in self._masks])
            is_computed = adapter.dropout_p and not adapter.kept
            draw = dropout_draw(*dropout, x.numel, earlier, adapter.dropout_p) if is_computed else ()
            self._masks.append((_matrix(adapter.kept.reinterpret(torch.int8)) if adapter.kept else (), draw))

    def hidden(self, out: Spec) -> None:
        self._shrink(out, [(self._x, self._slices)], by_b=False)

    def updates(self, outs: Sequence[Spec], hidden: Spec, biases: Sequence[Spec | None]) -> None:
        """Each layer's `out` gets its bias and its adapters' updates."""
        for layer, (out, bias) in enumerate(zip(outs, biases)):
            addend = bias and bias._replace(shape=out.shape, strides=(0, bias.strides[0]))
            self._expand(out, addend, None, hidden, self._slices_of(layer), by_b=True)

    def gradients(
        self, grad_x: Spec | None, grad_as: Sequence[Spec], grad_bs: Sequence[Spec], grads: Sequence[Spec], hidden: Spec
    ) -> None:
        """`grads` has one for each layer. `grad_x` gets only what passes through the adapters."""
        p, splits = self._p, cdiv(self._rows, self._expand_span)
        grad_hidden = p.empty(hidden.shape, torch.float32)
        by_layer = [(grad, self._slices_of(layer)) for layer, grad in enumerate(grads)]
        self._shrink(grad_hidden, by_layer, by_b=True)
        for_a, for_b = [[p.empty((splits, *x.shape), torch.float32) for x in each] for each in (grad_as, grad_bs)]
        for grad, slices in reversed(by_layer):  # the last is the most likely to be in the cache
            self._expand(None, None, grad, hidden, slices, by_b=True, partials=list(map(_transposed, for_b)))
        self._expand(grad_x, None, self._x, grad_hidden, self._slices, by_b=False, partials=for_a)
        _add_partials(p, [*grad_as, *grad_bs], [*for_a, *for_b])

    def _slices_of(self, layer: int) -> list[_Slice]:
        return [part for part in self._slices if self._adapters[part.index].layer == layer]

    def _shrink(self, out: Spec, sources: Sequence[tuple[Spec, list[_Slice]]], by_b: bool) -> None:
        """Each slice's columns of `out` get its source times its wide factor's transpose, with the scale."""
        p, widest = self._p, max([x.shape[1] for x, _ in sources])
        splits = cdiv(max(widest, 1), _SHRINK_SPAN * self._stretch)
        partials = p.empty((splits, *out.shape), torch.float32)
        for x, slices in sources:
            span = cdiv(x.shape[1], splits * TILE.value) * TILE.value
            for batch in _batches(slices):
                terms = [self._term(part, by_b, None, partials.narrow(2, part.column, part.width)) for part in batch]
                extent = _extent(x, span, splits)
                self._launch(kernels.shrink, cdiv(self._rows, TILE.value) * splits, [_matrix(x)], terms, extent)
        _add_partials(p, [out], [partials])

    def _expand(
        self,
        out: Spec | None,
        addend: Spec | None,
        x: Spec | None,
        tall: Spec,
        slices: list[_Slice],
        by_b: bool,
        partials: Sequence[Spec] = (),
    ) -> None:
        large: Any = out or x
        extent = _extent(large, self._expand_span, cdiv(self._rows, self._expand_span))
        for batch in _batches(slices):
            sums = [partials[part.index].narrow(1, part.first, part.rank) if x else None for part in batch]
            terms = [self._term(part, by_b, tall, each) for part, each in zip(batch, sums)]
            matrices = [each and _matrix(each) for each in (out, addend, x)]
            programs = extent.splits * cdiv(large.shape[1], TILE.value)
            self._launch(kernels.expand, programs, matrices, terms, extent)
            addend = out

    def _term(self, part: _Slice, by_b: bool, tall: Spec | None, partials: Spec | None) -> Term:
        adapter = self._adapters[part.index]
        wide = (_transposed(adapter.b) if by_b else adapter.a).narrow(0, part.first, part.rank)
        matrices: list[Any] = [
            _matrix(x) if x else () for x in (tall and tall.narrow(1, part.column, part.width), wide, partials)
        ]
        factor = Scalar(adapter.scale / (1 - adapter.dropout_p), torch.float32)
        mask = () if by_b else self._masks[part.index]
        return Term(*matrices, factor, tl.constexpr(part.rank), tl.constexpr(part.width), *mask)  # type: ignore[call-arg]

    def _launch(self, kernel: Any, programs: int, matrices: list[Any], terms: list[Term], extent: Extent) -> None:
        # Whole tiles would spill with several masks, or with wide float32 products, whose operands sit in registers.
        is_wide = self._constants["DOT"] is torch.float32 and 2 * sum([x.width.value for x in terms]) > _MOST_WIDTH
        step = TILE.value // (2 if is_wide or sum([bool(term.draw) for term in terms]) > 1 else 1)
        grid, warps = capped_grid(self._p, programs), 8 if is_wide else 4
        self._p.launch(kernel, grid, *matrices, tuple(terms), extent, STEP=step, num_warps=warps, **self._constants)


def _batches(slices: Sequence[_Slice]) -> Iterator[list[_Slice]]:
    batch: list[_Slice] = []
    for part in slices:
        if sum([x.width for x in batch]) + part.width > _MOST_WIDTH:
            yield batch
            batch = []
        batch.append(part)
    yield batch


def _extent(x: Spec, span: int, splits: int) -> Extent:
    rows, columns = x.shape
    whole = Multiple(columns, 8) if are_multiples(8, columns) else columns
    return Extent(rows, whole, Multiple(span, TILE.value), splits)


def _add_partials(p: Planner, outs: Sequence[Spec], partials: Sequence[Spec]) -> None:
    counts = [out.numel for out in outs]
    blocks = sum([cdiv(count, SUMMED.value) for count in counts])
    hinted = [Multiple(count, 4) if are_multiples(4, count) else count for count in counts]
    sums = tuple([Sum(out, x, count, x.shape[0]) for out, x, count in zip(outs, partials, hinted)])
    p.launch(kernels.add_partials, capped_grid(p, blocks), sums)


def _transposed(x: Spec) -> Spec:
    *outer, rows, columns = zip(x.shape, x.strides)
    shape, strides = zip(*outer, columns, rows)
    return x._replace(shape=shape, strides=strides)


def _matrix(x: Spec) -> Matrix:
    """Adds the hints that let the compiler read and write vectors."""
    vector = ALIGNMENT // x.dtype.itemsize
    unit = next((dim for dim in (len(x.shape) - 1, len(x.shape) - 2) if x.strides[dim] == 1), None)
    strides = tuple([ONE if dim == unit else stride for dim, stride in enumerate(x.strides)])
    others = [stride for dim, stride in enumerate(x.strides) if dim != unit]
    return Matrix(x, Multiple(strides, vector) if unit is not None and are_multiples(vector, *others) else strides)
