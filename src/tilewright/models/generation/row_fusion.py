"""Gives each product of few rows one launch. That of a single row takes in the norms and the sum before it.

The norms that are left, the choice of experts and a single row's experts let the next kernel start early.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from torch import Tensor

from tilewright.compat import storage_id
from tilewright.core.spec import ALIGNMENT, spec_of
from tilewright.kernels.decode.few_rows import MAX_ROWS
from tilewright.kernels.decode.row_product import MAX_DEPTH
from tilewright.models.generation.program import Node, Program, aten, is_same, map_tensors
from tilewright.operators.library import tensors_in
from tilewright.operators.moe.experts_operators import Experts
from tilewright.operators.moe.route import Route
from tilewright.operators.packed_linear import PackedProject
from tilewright.operators.projections import Project
from tilewright.operators.rms_norm import RmsNorm
from tilewright.operators.row_product import (
    NO_NORM,
    EarlyExperts,
    EarlyRmsNorm,
    EarlyRoute,
    FewRowsProduct,
    PackedFewRowsProduct,
    PackedRowProduct,
    RowProduct,
    are_alike_addends,
    share_a_launch,
)

_MOST_ROWS_OF_MM = 16  # with more, cuBLAS is as quick on a model's head


def fuse_rows(program: Program) -> None:
    """`project` shows that the switch allows fused products, and then the head's plain one is taken too."""
    if any([node.call(Project, PackedProject) for node in program.nodes]):
        _RowFusion(program).apply()


class _RowFusion:
    def __init__(self, program: Program) -> None:
        self._program, self._readers = program, program.readers()
        self._order = {node: index for index, node in enumerate(program.nodes)}
        self._absorbed: set[Node] = set()

    def apply(self) -> None:
        nodes = {node: self._fused(node) or node for node in self._program.nodes}
        self._program.nodes = [new for old, new in nodes.items() if old not in self._absorbed]

    def _fused(self, node: Node) -> Node | None:
        if node.call(RmsNorm):
            return Node.of(EarlyRmsNorm(*node.args), node.results)
        if layers := node.call(PackedProject):
            return self._packed(node, layers)
        if node.call(Route):
            return Node.of(EarlyRoute(*node.args), node.results)
        if (layer := node.call(Experts)) and len(layer.x) == 1:
            return Node.of(EarlyExperts(*node.args), node.results)
        call = node.call(Project) or _as_projection(node)
        if call is None or not self._fits(call):
            return None
        x, addends = call.x, [y for y in call.addends if y is not None]
        if x.numel() == x.size(-1):
            flat = [y.view(-1) for y in addends]
            return self._with_prologue(node, RowProduct(x, *NO_NORM, call.weights, flat, call.gate))
        if x.itemsize != 2 or not are_alike_addends(addends):
            return None
        return Node.of(FewRowsProduct(x, call.weights, addends, call.gate), node.results)

    def _packed(self, node: Node, call: PackedProject) -> Node | None:
        x, specs = call.x, PackedProject(*map_tensors(spec_of, node.args))
        if x.itemsize != 2 or not all(map(self._is_weight, tensors_in(call.weights()))) or not share_a_launch(specs):
            return None
        if x.numel() == x.size(-1) <= MAX_DEPTH:
            return self._with_prologue(node, PackedRowProduct(x, *NO_NORM, *node.args[1:]))
        return Node.of(PackedFewRowsProduct(*node.args), node.results) if x.numel() <= MAX_ROWS * x.size(-1) else None

    def _with_prologue(self, node: Node, fused: RowProduct | PackedRowProduct) -> Node:
        outer, norm = self._norm_behind(fused.x, node)
        if outer is None or storage_id(fused.x) in map(storage_id, tensors_in(fused.addends)):
            return Node.of(fused, node.results)

        with_norm = replace(fused, x=norm.x, outer_weight=norm.weight, eps=norm.eps, offset=norm.offset, cast=norm.cast)
        adder = outer if norm.residual is not None else self._sum_behind(norm.x)
        if adder is None or not self._is_first_reader(node, outer, adder.results[-1]):
            if adder is outer:
                return Node.of(fused, node.results)
            self._absorbed.add(outer)
            return Node.of(with_norm, node.results)

        self._absorbed |= {outer, adder}
        terms = (norm.x, norm.residual) if adder is outer else adder.args
        with_sum = replace(with_norm, x=terms[0], residual=terms[1])
        for x, residual in (terms, terms[::-1]):
            inner, first = self._norm_behind(x, adder)
            is_alike = inner and (first.eps, first.offset, first.cast) == (norm.eps, norm.offset, norm.cast)
            if inner and is_alike and first.residual is None and storage_id(x) != storage_id(residual):
                self._absorbed.add(inner)
                with_sum = replace(with_sum, x=first.x, inner_weight=first.weight, residual=residual)
                break
        # The results keep their recorded shapes, which may differ from the call's by dimensions of one.
        return Node.of(with_sum, [*node.results, adder.results[-1]])

    def _fits(self, call: Project) -> bool:
        x, addends = call.x, [y for y in call.addends if y is not None]
        if x.size(-1) > MAX_DEPTH or x.size(-1) * x.itemsize % ALIGNMENT or call.head_size:
            return False
        is_dense = all([each.is_contiguous() for each in (x, *call.weights, *addends)])
        return is_dense and len(addends) in (0, len(call.weights)) and all(map(self._is_weight, call.weights))

    def _is_weight(self, x: Tensor) -> bool:
        """The kernel loads weights early, so no call of the step may produce them."""
        return storage_id(x) not in self._program.creators and storage_id(x) not in self._program.written

    def _norm_behind(self, x: Tensor, reader: Node) -> tuple[Node | None, Any]:
        """The norm of the whole row that gave `x` for this reader alone, and its arguments."""
        node = self._program.source(x)
        norm = node and node.call(RmsNorm)
        if not (node and norm and is_same(node.results[0], x) and self._readers[storage_id(x)] == [reader]):
            return None, None
        terms = [norm.x] if norm.residual is None else [norm.x, norm.residual]
        fits = norm.weight.is_contiguous() and self._is_weight(norm.weight) and _are_rows_like(x, terms)
        return (node, norm) if fits else (None, None)

    def _sum_behind(self, x: Tensor) -> Node | None:
        node = self._program.source(x)
        if not node or node.op is not aten.add.Tensor or node.kwargs or node in self._absorbed:
            return None
        return node if is_same(node.results[0], x) and _are_rows_like(x, node.args) else None

    def _is_first_reader(self, product: Node, norm: Node, summed: Tensor) -> bool:
        """The product will write the sum, so every other reader must come after it."""
        readers = [node for node in self._readers[storage_id(summed)] if node is not norm]
        return all([self._order[node] > self._order[product] for node in readers])


def _as_projection(node: Node) -> Project | None:
    """For a linear layer that `patch` left to PyTorch, such as the head or a router."""
    if node.op not in (aten.mm.default, aten.addmm.default) or node.kwargs:
        return None
    x, w = node.args[-2:]
    bias = node.args[0] if node.op is aten.addmm.default else None
    is_linear = bias is None or (bias.shape, bias.dtype) == ((w.size(1),), x.dtype)
    return Project(x, [w.T], [bias], None, 0) if is_linear and x.itemsize == 2 and len(x) <= _MOST_ROWS_OF_MM else None


def _are_rows_like(x: Tensor, others: Any) -> bool:
    def is_alike(y: Any) -> bool:
        return isinstance(y, Tensor) and y.is_contiguous() and (y.dtype, y.shape[-1:]) == (x.dtype, (x.numel(),))

    return all([is_alike(y) and y.numel() == x.numel() for y in others])
