"""The operators behind `tilewright.matmul(groups=...)`."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import compress
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import FLOATS, INDEX_DTYPES, short_name
from tilewright.core.layout import is_contiguous
from tilewright.kernels import gemm
from tilewright.kernels.experts import gradients
from tilewright.kernels.experts.ends import sanitize_ends
from tilewright.kernels.experts.sort import SortedSlots
from tilewright.kernels.gemm import Epilogue, Grouping, Groups, Indexed, activations, gates
from tilewright.kernels.gemm.matrices import as_matrices, transposed
from tilewright.kernels.gemm.scatter import NO_SCATTER, as_column, gather_rows
from tilewright.kernels.pointwise.copying import contiguous, copy_bits
from tilewright.operators.activations import plain_activation, require_backward, sample_activation
from tilewright.operators.checks import described
from tilewright.operators.define import PRODUCT, Case, Declaration, Gradients, Output, Sampler, SymInt, TensorLike
from tilewright.operators.moe.expert_weights import ExpertWeights, check_options, sample_format, weight_gradient
from tilewright.operators.moe.sort import SortSlots, sample_ids
from tilewright.operators.pins import pins_from_text

_OPTIONAL_GRADIENTS = ("x", "w", "bias", "row_scale")  # in the order of `wanted`


class GroupedProduct(Declaration):
    """The arguments that the forward and the backward operator share."""

    x: TensorLike
    w: TensorLike
    bias: TensorLike | None
    row_scale: TensorLike | None
    scales: TensorLike | None  # of packed weights
    ends: TensorLike
    tokens: TensorLike | None  # these three are the rest of a SortedSlots, or None
    slots: TensorLike | None
    rows: TensorLike | None
    gather: bool
    scatter: bool
    activation: str | None
    interleaved: bool
    out_dtype: torch.dtype | None
    expected: SymInt
    pins: str | None

    public = "tilewright.matmul with groups"

    @property
    def has_ragged_k(self) -> bool:
        return len(self.w.shape) == 2 and self.scales is None

    @property
    def matrices(self) -> ExpertWeights:
        return ExpertWeights("w", self.w, self.scales, self.bias, transposed=self.scales is None)

    @property
    def fused_activation(self) -> activations.Activation:
        return activations.IDENTITY if self.activation is None else activations.named(self.activation)

    def checked_outputs(self) -> list[Output]:
        """The result and, with ragged rows, the pre-activations. Raises if the arguments do not go together."""
        x, ends, dtype = self.x, self.ends, self.out_dtype or self.x.dtype
        if len(x.shape) != 2 or x.dtype not in FLOATS:
            raise ValueError(f"with groups, x must be a matrix of 16- to 64-bit floats, not {described(x)}")
        if dtype not in FLOATS:
            raise ValueError(f"out_dtype must be a float of 16 to 64 bits, not {short_name(dtype)}")
        if len(ends.shape) != 1 or ends.dtype not in INDEX_DTYPES:
            raise ValueError(f"groups must be a Routing, or a vector of int32 or int64 ends, not {described(ends)}")
        check_options(ends.shape[0], self.fused_activation.gated, self.interleaved, self.expected)
        shapes = [self._ragged_k_shape()] if self.has_ragged_k else self._ragged_rows_shapes()
        return [Output(shape, dtype) for shape in shapes]

    def _ragged_k_shape(self) -> tuple[Any, ...]:
        x, w = self.x, self.w
        if x.shape[1] != w.shape[0] or x.dtype is not w.dtype:
            raise ValueError(f"x is {described(x)} and w {described(w)}; they must be [M, K] and [K, N] in one dtype")
        if self.gather or self.scatter or any([a is not None for a in (self.bias, self.row_scale, self.activation)]):
            raise ValueError(
                "with a 2-D w the groups divide K, which takes no bias, activation, row_scale, gather or scatter"
            )
        if self.slots is not None and self.rows is not None and self.slots.shape[0] != x.shape[1]:
            raise ValueError(f"x {list(x.shape)} must have a column for each slot of ids {list(self.rows.shape)}")
        return self.ends.shape[0], x.shape[0], w.shape[1]

    def _ragged_rows_shapes(self) -> list[tuple[Any, ...]]:
        x, scale, gated = self.x, self.row_scale, self.fused_activation.gated
        experts, n, k = self.matrices.checked_shape(x.dtype)
        if (experts, k) != (self.ends.shape[0], x.shape[1]):
            raise ValueError(
                f"x {list(x.shape)} in {self.ends.shape[0]} groups needs as many matrices of depth {x.shape[1]}, "
                f"and w {list(self.w.shape)} has {experts} of depth {k}"
            )
        if gated and n % 2:
            raise ValueError(f"a gated activation needs an even number of columns, and w is {list(self.w.shape)}")
        self.matrices.check_bias("bias", (experts, n), x.dtype)
        if self.rows is None or self.slots is None:
            if self.gather or self.scatter:
                raise ValueError("gather and scatter need groups from tilewright.moe.sort, and these are only ends")
            rows, by_slot = x.shape[0], tuple(x.shape[:1])
        else:
            rows, by_slot = self.slots.shape[0], tuple(self.rows.shape)
            if x.shape[0] != (by_slot[0] if self.gather else rows):
                unit = "token" if self.gather else "slot"
                raise ValueError(
                    f"with gather={self.gather}, x {list(x.shape)} needs a row for each {unit} of ids {list(by_slot)}"
                )
        if scale is not None and (tuple(scale.shape) != by_slot or scale.dtype not in FLOATS):
            raise ValueError(f"row_scale is {described(scale)}; it must be floats {list(by_slot)}")
        return [(by_slot[0] if self.scatter else rows, n // 2 if gated else n), (rows, n)]

    def plan_groups(self, p: Planner, outputs: Sequence[Spec]) -> tuple[Groups, Any]:
        """Returns the groups, and the SortedSlots or None. Zeroes the `outputs`' rows that are in no group."""
        routing = self.rows and SortedSlots(self.ends, self.tokens, self.slots, self.rows)
        if routing and not all(map(is_contiguous, routing)):
            raise ValueError("the routing's tensors are not as tilewright.moe.sort laid them out")
        rows = routing.slots.numel if routing else self.x.shape[0]
        ends = self.ends if routing and not outputs else sanitize_ends(p, self.ends, rows, outputs)
        return Groups(Grouping.ROWS, ends, self.expected), routing


class GroupedMatmul(GroupedProduct, name="grouped_matmul", **PRODUCT):
    keep: bool  # also return the pre-activations, gates first

    cases = (Case("groups' bias", form="ends", rows=(64, 37), k=(64, 24), n=(64, 40), groups=(4, 3), has_w_bias=True),)

    @property
    def constants(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.scales is None else ("w", "scales")

    def outputs(self) -> list[Output]:
        return self.checked_outputs()[: 1 + self.keep]

    def plan(self, p: Planner, result: Spec, *kept: Spec) -> None:
        x, activation, pins = as_matrices(self.x), self.fused_activation, gemm.as_pins(None, pins_from_text(self.pins))
        if self.has_ragged_k:
            groups, w = Groups(Grouping.DEPTH, sanitize_ends(p, self.ends, x.shape[2])), transposed(as_matrices(self.w))
            return gemm.launch(p, [result], x, [w], gemm.PLAIN, groups=groups, pins=NO_SCATTER + pins)
        weights = gates.weight_parts(self.matrices.operand(p), activation.gated, self.interleaved)
        scale = self.row_scale and contiguous(p, self.row_scale)
        out, pre = as_matrices(result), [as_matrices(x) for x in kept]
        groups, routing = self.plan_groups(p, pre if self.scatter else [out, *pre])
        row_scale = None
        if scale and not self.scatter:
            row_scale = Indexed(as_column(scale), routing.slots) if routing else as_column(scale)
        terms = gates.group_parts(self.matrices.terms(), activation.gated, self.interleaved)
        gemm.launch(
            p,
            [out, *(gates.parts(pre[0], activation.gated) if pre else ())],
            routing.gathered(x) if self.gather else x,
            weights,
            Epilogue(gemm.affine, terms, activation.forward, row_scale),
            groups=groups,
            scatter=routing.scatter(scale) if self.scatter else None,
            pins=pins if self.scatter else NO_SCATTER + pins,
        )

    def keeps(self) -> bool:
        return self.activation is not None or self.row_scale is not None

    def save(self, result: Tensor, *kept: Tensor) -> Sequence[Tensor]:
        return kept

    def backward(self, needs: Any, grads: Sequence[Any], saved: list[Tensor]) -> Gradients:
        grad = grads[0].to(self.x.dtype)
        if self.has_ragged_k:
            grad_x = self.call(*_by_ends(self.w, grad.mT, self.ends))[0].mT if needs.x else None
            return {"x": grad_x, "w": self.call(*_by_ends(self.x.mT, grad, self.ends))[0] if needs.w else None}
        if self.activation is not None:
            require_backward("tilewright.matmul", self.activation)
        *product, _keep = self.call.arguments_of(self)
        wanted = [getattr(needs, name) for name in _OPTIONAL_GRADIENTS]
        results = GroupedMatmulBackward.call(*product, grad, saved[0] if saved else None, wanted)
        return {name: x.mT if name == "w" else x for name, x in zip(compress(_OPTIONAL_GRADIENTS, wanted), results)}

    def reference(self) -> list[Tensor]:
        x, dtype = self.x[self.tokens] if self.gather else self.x, self.out_dtype or self.x.dtype
        stops = self.ends.clamp(0, x.shape[self.has_ragged_k]).cummax(0).values.tolist()
        spans = list(map(slice, [0, *stops], stops))
        if self.has_ragged_k:
            return [torch.stack([x[:, span] @ self.w[span] for span in spans]).to(dtype)]
        rows = torch.cat([F.linear(x[span], *linear) for span, linear in zip(spans, self.matrices.plain(x.dtype))])
        rows = plain_activation(rows, self.activation, self.interleaved)
        if self.row_scale is not None:
            factors = self.row_scale if self.slots is None else self.row_scale.flatten()[self.slots]
            rows = rows * factors[: len(rows), None]
        if not self.scatter:
            return [F.pad(rows.to(dtype), (0, 0, 0, len(x) - len(rows)))]
        assert self.rows is not None and self.tokens is not None
        total = rows.new_zeros(len(self.rows), rows.shape[1], dtype=dtype)
        return [total.index_add(0, self.tokens[: len(rows)], rows.to(dtype))]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        form = draw.pick("form", ("sorted slots", "ends", "ragged K"), costly=True, usually=0.3)
        packing, unit = (None, 0) if form == "ragged K" else sample_format(draw)
        groups, k, n = draw.size("groups", 8, least=1), draw.side("k", unit), draw.side("n")
        rows = draw.size("rows")
        ends = draw.indices("ends", (groups,), 0, 1 + (k if form == "ragged K" else rows)).sort().values
        if form == "ragged K":
            return cls(*_by_ends(draw.view("x", (rows, k)), draw.weights("w", n, k).mT, ends))
        tables: Sequence[Any] = ends, None, None, None
        by_slot, gather, scatter = torch.Size([rows]), False, False
        if form == "sorted slots":
            ids, gather, scatter = sample_ids(draw, groups), draw.flag("gather"), draw.flag("scatter")
            tables, by_slot, rows = SortSlots(ids, groups).reference(), ids.shape, len(ids) if gather else ids.numel()
        activation, interleaved, parts = sample_activation(draw, None)
        w = ExpertWeights.sample(draw, "w", (groups, parts * n, k), packing, transposed=not packing)
        tensors: Any = draw.view("x", (rows, k)), w.w, w.bias, draw.maybe("row_scale", *by_slot), w.scales, *tables
        return cls(*tensors, gather, scatter, activation, interleaved, None, 0, None, False)  # type: ignore[call-arg]


class GroupedMatmulBackward(GroupedProduct, name="grouped_matmul_backward", **PRODUCT):
    """For ragged rows. Returns the wanted ones of _OPTIONAL_GRADIENTS, where w's is [E, N, K]."""

    grad: TensorLike
    kept: TensorLike | None
    wanted: list[bool]

    def outputs(self) -> list[Output]:
        if (tuple(self.grad.shape), self.grad.dtype) != (self.checked_outputs()[0].shape, self.x.dtype):
            raise ValueError(f"the gradient is {described(self.grad)}, which the result was not")
        tensors = {name: getattr(self, name) for name in compress(_OPTIONAL_GRADIENTS, self.wanted)}
        return [self.matrices.gradient() if name == "w" else Output(x.shape, x.dtype) for name, x in tensors.items()]

    def plan(self, p: Planner, *outputs: Spec) -> None:
        x, out = as_matrices(self.x), dict(zip(compress(_OPTIONAL_GRADIENTS, self.wanted), outputs))
        w = self.matrices.backward_operand(p)
        groups, routing = self.plan_groups(p, [as_matrices(out["x"])] if "x" in out and not self.gather else [])
        grad_pre = self._plan_grad_pre(p, routing, groups.table, out.get("row_scale"))
        if "w" in out:
            weight_gradient(
                p, out["w"], grad_pre, gather_rows(p, routing.gathered(x)) if self.gather else x, groups.table
            )
        if "bias" in out:
            gradients.group_sums(p, out["bias"], grad_pre, groups.table)
        if "x" in out:
            scatter, pins = (routing.scatter(), ()) if self.gather else (None, NO_SCATTER)
            gemm.launch(
                p, [as_matrices(out["x"])], grad_pre, [w], gemm.PLAIN, groups=groups, scatter=scatter, pins=pins
            )

    def _plan_grad_pre(self, p: Planner, routing: Any, ends: Spec, grad_scale: Spec | None) -> Spec:
        """Returns the pre-activations' gradient, and writes row_scale's."""
        grad, activation, scale = as_matrices(self.grad), self.fused_activation, self.row_scale
        if self.scatter:
            grad = gather_rows(p, routing.gathered(grad))
        if self.kept is None:
            return grad
        grad_pre = p.empty((1, *self.kept.shape), grad.dtype)
        if scale is None:
            return gates.pre_activation_gradient(p, activation, grad_pre, grad, self.kept, self.interleaved)
        if not self.scatter:  # the next kernel writes over it
            grad = copy_bits(p, p.empty(grad.shape, grad.dtype), grad)
        grad_scale = grad_scale or p.empty(scale.shape, scale.dtype)
        routed = gradients.RowWeights(routing.slots if routing else 1, contiguous(p, scale))
        filled = ends.narrow(0, ends.numel - 1, 1)
        gradients.activation_backward(
            p, activation, self.interleaved, grad, self.kept, grad_pre, grad_scale, routed, filled
        )
        return grad_pre


def _by_ends(x: Tensor, w: Tensor, ends: Tensor) -> tuple[Any, ...]:
    """GroupedMatmul's arguments for a product with no options."""
    return x, w, None, None, None, ends, None, None, None, False, False, None, False, None, 0, None, False
