"""The product of two quantised operands, dense or for experts, and the layout of experts' rows that it needs."""

from __future__ import annotations

from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core import Planner, Spec, cdiv
from tilewright.core.dtypes import FLOATS, compute_dtype, short_name
from tilewright.kernels import gemm
from tilewright.kernels.experts import sort
from tilewright.kernels.experts.sort import SortedSlots
from tilewright.kernels.fp8 import padding
from tilewright.kernels.fp8.planning import BLOCK
from tilewright.kernels.gemm import Epilogue, Grouping, Groups, Scatter
from tilewright.kernels.gemm.matrices import as_matrices
from tilewright.kernels.gemm.scatter import NO_SCATTER, sum_slots
from tilewright.kernels.pointwise.copying import contiguous
from tilewright.operators.checks import described
from tilewright.operators.define import PRODUCT, Case, Declaration, Output, Sampler, SymInt, TensorLike
from tilewright.operators.fp8.quantize import padded
from tilewright.operators.moe.sort import SortSlots, sample_ids

_SIZES: dict[str, Any] = {"m": (8192, 131), "n": (4096, 136), "k": (4096, 256), "experts": (8, 2), "trains": False}


class Product(Declaration, name="fp8_product", **PRODUCT):
    """`x @ w.mT + bias`, for operands that `fp8_quantize` made.

    With `ends`, each expert has a range of x's rows if w is a batch, and otherwise a range of K and its own result.
    Rows after the last range are not written.
    """

    x: TensorLike  # [M, K]
    x_scales: TensorLike  # [M, K / 128]
    w: TensorLike  # [N, K] or [E, N, K]
    w_scales: TensorLike  # one for each block of 128 by 128
    bias: TensorLike | None  # [N] or [E, N]
    ends: TensorLike | None  # see PaddedSlots
    rows: TensorLike | None  # likewise. If given, the result has each token's sum over its rows
    dtype: torch.dtype

    cases = tuple([Case(f"fp8 product, {x}", form=x, **_SIZES) for x in ("dense", "by rows", "by tokens", "by depth")])

    def outputs(self) -> Output:
        self._check()
        m, n = self.x.shape[0] if self.rows is None else self.rows.shape[0], self.w.shape[-2]
        batch = self.ends.shape if self.ends is not None and self._is_by_depth() else ()
        return Output((*batch, m, n), self.dtype)

    def _is_by_depth(self) -> bool:
        return self.ends is not None and len(self.w.shape) == 2

    def _check(self) -> None:
        x, w, bias, ends = self.x, self.w, self.bias, self.ends
        *batch, n, k = w.shape
        shapes = [tuple(each.shape) for each in (x, self.x_scales, self.w_scales)]
        m, steps = x.shape[0], k // BLOCK
        if k % BLOCK or shapes != [(m, k), (m, steps), (*batch, cdiv(n, BLOCK), steps)]:
            raise ValueError(f"x, its scales and w's are {shapes}, which do not go with w {list(w.shape)}")
        if x.dtype is not w.dtype or x.dtype.itemsize != 1 or self.dtype not in FLOATS:
            raise ValueError(f"x is {described(x)} and w {described(w)}, which make no FP8 product in {self.dtype}")
        if (batch and (ends is None or [*ends.shape] != batch)) or (self.rows is not None and not batch):
            raise ValueError("experts' weights need an end for each expert, and only they can be summed by token")
        if bias is not None and tuple(bias.shape) != (*batch, n):
            raise ValueError(f"the bias must be {[*batch, n]}, not {list(bias.shape)}")

    def plan(self, p: Planner, out: Spec) -> None:
        if out.numel and self.x.dtype not in p.target.gemm.fp8_dtypes:
            raise ValueError(f"{p.target.name} cannot multiply {short_name(self.x.dtype)}")
        x = gemm.Scaled(as_matrices(self.x), as_matrices(self.x_scales))
        w = gemm.Scaled(as_matrices(self.w), as_matrices(self.w_scales))
        groups = self.ends and Groups(Grouping.DEPTH if self._is_by_depth() else Grouping.ROWS, self.ends)
        epilogue = Epilogue(gemm.affine, [[], [_as_row(self.bias)] if self.bias else []])
        result = p.empty((1, self.x.shape[0], out.shape[1]), out.dtype) if self.rows else as_matrices(out)
        gemm.launch(p, [result], x, [w], epilogue, groups=groups, pins=NO_SCATTER)
        if self.rows:
            rows = contiguous(p, self.rows)  # the sum does not read `slots`, and without any a slot is its own row
            sum_slots(p, as_matrices(out), result, Scatter(rows.shape[1], rows, self.x.shape[0], slots=rows))

    def reference(self) -> Tensor:
        wide = compute_dtype(self.dtype)
        x = self.x.to(wide) * self.x_scales.repeat_interleave(BLOCK, -1)
        w_scales = self.w_scales.repeat_interleave(BLOCK, -1).repeat_interleave(BLOCK, -2)
        w = self.w.to(wide) * w_scales[..., : self.w.shape[-2], :]
        bias = w.new_zeros(w.shape[:-1]) if self.bias is None else self.bias.to(wide)
        if self.ends is None:
            return F.linear(x, w, bias).to(self.dtype)
        ends = self.ends.tolist()
        spans = list(map(slice, [0, *ends], ends))
        if self._is_by_depth():
            return torch.stack([F.linear(x[:, span], w[:, span], bias) for span in spans]).to(self.dtype)
        result = torch.cat([F.linear(x[span], w[i], bias[i]) for i, span in enumerate(spans)]).to(self.dtype)
        if self.rows is None:
            return F.pad(result, (0, 0, 0, len(x) - len(result)), value=torch.nan)  # `verify` skips what is NaN
        return result[self.rows].where(self.rows[..., None] >= 0, 0).sum(1)

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        form = draw.pick("form", ("dense", "by rows", "by tokens", "by depth"), costly=True)
        m, n, k = draw.size("m", least=1), draw.side("n") or 1, padded(draw.size("k", least=1))
        experts, ends, batch = draw.size("experts", 4, least=1), None, list[int]()
        if not draw.fp8:  # such a target can only make an empty result
            form, m = "dense", 0
        if form != "dense":
            share = padded(cdiv(k if form == "by depth" else m, experts))
            ends = (torch.arange(1, experts + 1, dtype=torch.int32) * share).to(draw.device)
            m, k, batch = (m, share * experts, []) if form == "by depth" else (share * experts, k, [experts])
        fp8 = draw.fp8 or torch.float8_e4m3fn
        x, w = draw.view("x", (m, k)).to(fp8).contiguous(), draw.view("w", (*batch, n, k)).to(fp8).contiguous()
        x_scales = draw.view("x_scales", (k // BLOCK, m), torch.float32).mT
        w_scales = draw.view("w_scales", (*batch, cdiv(n, BLOCK), k // BLOCK), torch.float32, spread=k**-0.5)
        rows = draw.indices("rows", (m // 2, 2), -1, m).int() if form == "by tokens" else None
        return cls(x, x_scales, w, w_scales, draw.maybe("bias", *batch, n), ends, rows, torch.bfloat16)


def _as_row(bias: Spec) -> Spec:
    matrix = as_matrices(bias)
    return matrix._replace(
        shape=(matrix.shape[1], 1, matrix.shape[2]), strides=(matrix.strides[1], 0, matrix.strides[2])
    )


class PadSlots(Declaration, name="fp8_pad_slots"):
    """Returns the fields of a PaddedSlots."""

    ids: TensorLike
    experts: SymInt

    cases = (Case("fp8 slots", tokens=(8192, 131), experts=(128, 3), trains=False),)

    def outputs(self) -> list[Output]:
        ends, _, slots, rows = SortSlots(self.ids, self.experts).outputs()
        return [ends, slots._replace(shape=(padding.most_rows(slots.shape[0], self.experts),)), rows]

    def plan(self, p: Planner, *tables: Spec) -> None:
        routing = SortedSlots(*[p.empty(shape, torch.int32) for shape in sort.shapes(self.ids, self.experts)])
        sort.launch(p, self.ids, routing)
        padding.launch(p, padding.PaddedSlots(*tables), routing)

    def reference(self) -> list[Tensor]:
        ids = self.ids.flatten()
        chosen = [torch.where(ids == expert)[0] for expert in range(self.experts)]
        groups = [F.pad(x, (0, padded(len(x) or 1) - len(x)), value=-1) for x in chosen]
        slots = torch.cat(groups)
        slots = F.pad(slots, (0, padding.most_rows(len(ids), self.experts) - len(slots)), value=-1)
        rows = slots.new_full(ids.shape, -1).index_put((slots[slots >= 0],), torch.where(slots >= 0)[0])
        return [x.int() for x in (slots.new_tensor([*map(len, groups)]).cumsum(0), slots, rows.view(self.ids.shape))]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        return cls(sample_ids(draw, experts := draw.size("experts", least=1)), experts)
