"""The operators that quantise a product's operand, alone or as they compute an activation or its gradient."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core import Planner, Spec, cdiv
from tilewright.core.dtypes import UP_TO_FLOAT32, compute_dtype
from tilewright.kernels import mlp_activations
from tilewright.kernels.fp8 import planning, prologues
from tilewright.kernels.fp8.planning import BLOCK, Destination, Prologue
from tilewright.kernels.gemm.matrices import as_matrices
from tilewright.kernels.pointwise.copying import contiguous
from tilewright.operators.activations import GATED, MLP_ACTIVATIONS
from tilewright.operators.checks import described, require_same_shape
from tilewright.operators.define import Case, Declaration, Output, Sampler, SymInt, TensorLike
from tilewright.operators.derivatives import reference_gradients

LINES, BLOCKS, UNWANTED = "lines", "blocks", ""  # what shares a scale in a copy: 128 of one line, or of 128 lines


def padded(size: int) -> int:
    return cdiv(size, BLOCK) * BLOCK


def starts_of(widths: Sequence[int]) -> list[int]:
    """Where each part starts when parts lie side by side in whole tiles, and then where the last one ends."""
    return [0, *accumulate([padded(width) for width in widths])]


class Quantizing(Declaration):
    """Returns the values and scales of each wanted copy of a matrix, and then the sums if they are wanted.

    The copies are padded with zeros to whole tiles. A scale is a power of two, or NaN for an infinity or only NaNs.
    """

    parts: list[TensorLike]  # matrices, or batches of them
    upright: str  # LINES, BLOCKS or UNWANTED
    transposed: str
    sums: bool  # also return the sums of the columns of each 128 rows
    fnuz: bool  # which e4m3
    slots: TensorLike | None  # see PaddedSlots. A row of padding is zero

    def widths(self) -> list[int]:
        """Checks the arguments, and returns the widths of the matrix's parts."""
        raise NotImplementedError

    def matrices(self) -> Sequence[Tensor]:
        """Those parts in plain PyTorch."""
        raise NotImplementedError

    def outputs(self) -> list[Output]:
        self._check()
        *batch, rows, _ = self.parts[0].shape
        rows, columns = padded(rows) if self.slots is None else self.slots.shape[0], starts_of(self.widths())[-1]
        copies = self._copy(self.upright, batch, rows, columns) + self._copy(self.transposed, batch, columns, rows)
        return [*copies, Output((rows // BLOCK, columns), torch.float32)] if self.sums else copies

    def _check(self) -> None:
        parts, slots, kinds = self.parts, self.slots, {self.upright, self.transposed}
        if not (kinds <= {LINES, BLOCKS, UNWANTED} and any(kinds)):
            raise ValueError(f"one or both copies must be scaled by {LINES!r} or {BLOCKS!r}, not {sorted(kinds)}")
        ranks = (2,) if self.sums or slots is not None else (2, 3)
        if not parts or any([x.dtype not in UP_TO_FLOAT32 or len(x.shape) not in ranks for x in parts]):
            raise ValueError(f"the parts must be matrices of 16 or 32 bits, not {[described(x) for x in parts]}")
        if any([x.shape[:-1] != parts[0].shape[:-1] for x in parts]):
            raise ValueError(f"the parts must have the same rows, and are {[described(x) for x in parts]}")
        if slots is not None and (slots.dtype is not torch.int32 or len(slots.shape) != 1 or slots.shape[0] % BLOCK):
            raise ValueError(f"slots must be int32, in whole tiles of {BLOCK}, not {described(slots)}")

    def _copy(self, kind: str, batch: Sequence[int], lines: int, k: int) -> list[Output]:
        values, steps = Output((*batch, lines, k), self._dtype()), k // BLOCK
        if kind == LINES:
            strides = (*[lines * steps] * len(batch), 1, lines)
            return [values, Output((*batch, lines, steps), torch.float32, strides)]
        return [values, Output((*batch, lines // BLOCK, steps), torch.float32)] if kind else []

    def _dtype(self) -> torch.dtype:
        return torch.float8_e4m3fnuz if self.fnuz else torch.float8_e4m3fn

    def destinations(self, outputs: Sequence[Spec]) -> list[Any]:
        """Both copies and the sums, with None for what is not wanted."""
        specs = iter(outputs)
        copies = [
            Destination(as_matrices(next(specs)), as_matrices(next(specs)), kind == LINES) if kind else None
            for kind in (self.upright, self.transposed)
        ]
        return [*copies, next(specs) if self.sums else None]

    def reference(self) -> list[Tensor]:
        whole = torch.cat([F.pad(x, (0, -x.shape[-1] % BLOCK, 0, -x.shape[-2] % BLOCK)) for x in self.matrices()], -1)
        whole = whole.to(compute_dtype(whole.dtype))
        whole = whole if self.slots is None else whole.where(self.slots[:, None] >= 0, 0)
        copies = [(whole, self.upright), (whole.mT, self.transposed)]
        results = [y for x, kind in copies if kind for y in _quantized(x, kind, self._dtype())]
        return [*results, whole.unflatten(0, (-1, BLOCK)).sum(1)] if self.sums else results


def _quantized(x: Tensor, kind: str, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The values are widened again, since PyTorch has no arithmetic in FP8."""
    tiles = x.unflatten(-1, (-1, BLOCK)).unflatten(-3, (-1, 1 if kind == LINES else BLOCK))
    amax = tiles.abs().nan_to_num(-1, torch.inf).amax((-3, -1), keepdim=True).double()
    fraction, exponent = torch.frexp((amax / torch.finfo(dtype).max).clamp(min=2.0**-126))
    scales = torch.ldexp(torch.ones_like(amax), exponent - (fraction == 0.5).int()).float()
    scales = scales.where((amax >= 0) & (amax < torch.inf), torch.nan)
    return (tiles / scales).to(dtype).float().reshape(x.shape), scales.squeeze((-3, -1))


def _sample_options(draw: Sampler) -> tuple[str, str, bool, bool]:
    kinds = [(LINES, BLOCKS), (LINES, LINES), (BLOCKS, BLOCKS), (LINES, UNWANTED), (UNWANTED, LINES)]
    return *draw.pick("copies", kinds, costly=True), draw.flag("sums"), draw.fp8 is torch.float8_e4m3fnuz


def _sample_slots(draw: Sampler, rows: int, count: int) -> Tensor | None:
    return draw.indices("slots", (padded(rows),), -1, count).int() if draw.flag("routed") else None


_SIZES: dict[str, Any] = {"tokens": (8192, 131), "width": (4096, 136), "trains": False}


class Quantize(Quantizing, name="fp8_quantize"):
    """The matrix is the parts, side by side."""

    per_token: SymInt  # with `slots`, a row is that of its slot's token

    cases = (
        Case("fp8 quantize, input", **_SIZES),
        Case("fp8 quantize, weight", copies=(BLOCKS, BLOCKS), **_SIZES),
        Case("fp8 quantize, gathered gradient", copies=(LINES, LINES), routed=True, sums=True, **_SIZES),
    )

    def widths(self) -> list[int]:
        if self.slots is not None and self.per_token < 1:
            raise ValueError(f"a token must have one slot or more, not {self.per_token}")
        return [x.shape[-1] for x in self.parts]

    def plan(self, p: Planner, *outputs: Spec) -> None:
        upright, transposed, sums = self.destinations(outputs)
        prologue = Prologue(slots=contiguous(p, self.slots), per_token=self.per_token) if self.slots else Prologue()
        for x, start in zip(self.parts, starts_of(self.widths())):
            copies = upright and upright.from_k(start), transposed and transposed.from_line(start)
            own_sums = sums and sums.narrow(1, start, padded(x.shape[-1]))
            planning.launch(p, [as_matrices(x)], x.shape[-1], *copies, prologue, own_sums)

    def matrices(self) -> Sequence[Tensor]:
        return self.parts if self.slots is None else [x[self.slots // self.per_token] for x in self.parts]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        draw.limit_dtypes(UP_TO_FLOAT32)
        tokens, count = draw.size("tokens", least=1), draw.pick("parts", (1, 3), costly=True)
        parts = [draw.view(f"x{i}", (tokens, draw.side("width")), spread=draw.magnitude("x")) for i in range(count)]
        return cls(parts, *_sample_options(draw), _sample_slots(draw, tokens, 2 * tokens), 2)


class QuantizeActivation(Quantizing, name="fp8_quantize_activation"):
    """The matrix is the activation of the parts: one, or a gate's two, which may alternate in one."""

    activation: str
    factors: TensorLike | None  # each slot's routing weight, which multiplies its row

    cases = (
        Case("fp8 quantize, swiglu", **_SIZES),
        Case("fp8 quantize, routed and interleaved", routed=True, interleaved=True, **_SIZES),
    )

    @property
    def interleaved(self) -> bool:
        return self.activation in GATED and len(self.parts) == 1

    def widths(self) -> list[int]:
        parts, slots = self.parts, self.slots
        if self.activation not in mlp_activations.BY_NAME or len(parts) > 1 + (self.activation in GATED):
            raise ValueError(f"{self.activation!r} is not an activation of {len(parts)} tensors")
        require_same_shape(gate=parts[0], up=parts[-1])
        if len(parts[0].shape) != 2 or (self.interleaved and parts[0].shape[1] % 2):
            raise ValueError(f"{described(parts[0])} is not a matrix of pre-activations")
        if (slots is None) != (self.factors is None) or (slots is not None and slots.shape[0] != parts[0].shape[0]):
            raise ValueError("slots and factors go together, with a slot for each row")
        return [parts[0].shape[1] // (1 + self.interleaved)]

    def prologue(self, p: Planner, function: Any) -> Prologue:
        slots, factors = [x and contiguous(p, x) for x in (self.slots, self.factors)]
        return Prologue(function, mlp_activations.BY_NAME[self.activation], self.interleaved, slots, factors=factors)

    def plan(self, p: Planner, *outputs: Spec) -> None:
        upright, transposed, sums = self.destinations(outputs)
        inputs, prologue = [as_matrices(x) for x in self.parts], self.prologue(p, prologues.activation)
        planning.launch(p, inputs, self.widths()[0], upright, transposed, prologue, sums)

    def activated(self, *parts: Tensor) -> Tensor:
        halves = (parts[0][:, 0::2], parts[0][:, 1::2]) if self.interleaved else parts
        return (GATED | MLP_ACTIVATIONS)[self.activation](*halves)

    def weighted(self, x: Tensor) -> Tensor:
        return x if self.factors is None else x * self.factors.flatten()[self.slots][:, None]

    def matrices(self) -> Sequence[Tensor]:
        return [self.weighted(self.activated(*map(_widened, self.parts)))]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        return cls(*_sample_activation(draw))


class QuantizeActivationBackward(QuantizeActivation, name="fp8_quantize_activation_backward"):
    """The matrix is the parts' gradients, side by side.

    With `factors`, a last result has the terms of their gradient, for each tile of columns and each row.
    """

    grad: TensorLike

    cases = (
        Case("fp8 quantize, swiglu's gradient", copies=(LINES, LINES), **_SIZES),
        Case("fp8 quantize, routed gradient", copies=(LINES, LINES), routed=True, interleaved=True, **_SIZES),
    )

    def widths(self) -> list[int]:
        shape = self.parts[0].shape[0], *super().widths()
        if tuple(self.grad.shape) != shape or self.grad.dtype not in UP_TO_FLOAT32:
            raise ValueError(f"the gradient is {described(self.grad)}, which the activation was not")
        return [x.shape[1] for x in self.parts]

    def outputs(self) -> list[Output]:
        copies, (rows, width) = super().outputs(), self.parts[0].shape
        return copies if self.factors is None else [*copies, Output((cdiv(width, BLOCK), rows), torch.float32)]

    def plan(self, p: Planner, *outputs: Spec) -> None:
        upright, transposed, sums = self.destinations(outputs)
        prologue = self.prologue(p, prologues.activation_backward)._replace(dots=self.factors and outputs[-1])
        inputs = [as_matrices(x) for x in (self.grad, *self.parts)]
        planning.launch(p, inputs, self.widths()[0], upright, transposed, prologue, sums)

    def matrices(self) -> Sequence[Tensor]:
        with torch.inference_mode(False):  # so that autograd can take the copies
            parts = [_widened(x.detach()).clone() for x in self.parts]
        return reference_gradients(self.activated, parts, [self.weighted(_widened(self.grad))])

    def reference(self) -> list[Tensor]:
        if self.slots is None:
            return super().reference()
        terms = (self.grad * self.activated(*map(_widened, self.parts))).where(self.slots[:, None] >= 0, 0)
        return [*super().reference(), torch.stack([x.sum(1) for x in terms.split(BLOCK // (1 + self.interleaved), 1)])]

    @classmethod
    def sample(cls, draw: Sampler) -> Self:
        forward = QuantizeActivation(*(arguments := _sample_activation(draw)))
        return cls(*arguments, grad=draw.view("grad", (len(forward.parts[0]), *forward.widths())))  # type: ignore[misc]


def _widened(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))


def _sample_activation(draw: Sampler) -> tuple[Any, ...]:
    draw.limit_dtypes(UP_TO_FLOAT32)
    name, tokens = draw.pick("activation", [*GATED, *MLP_ACTIVATIONS], costly=True), draw.size("tokens", least=1)
    slots, width = _sample_slots(draw, tokens, tokens), draw.side("width") or 1
    widths = [width] if name not in GATED else [2 * width] if draw.flag("interleaved") else [width, width]
    parts = [draw.view(f"x{i}", (tokens if slots is None else len(slots), n)) for i, n in enumerate(widths)]
    factors = None if slots is None else draw.view("factors", (tokens, 1), draw.wide("factors"))
    return parts, *_sample_options(draw), slots, name, factors
