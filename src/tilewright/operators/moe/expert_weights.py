"""A matrix and a bias for each expert, as operators take them."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.core import Planner, Spec
from tilewright.core.dtypes import UP_TO_FLOAT32, short_name
from tilewright.kernels import gemm
from tilewright.kernels.gemm import Grouping, Groups, Packed
from tilewright.kernels.gemm.matrices import transposed
from tilewright.kernels.gemm.scatter import NO_SCATTER
from tilewright.operators.checks import described
from tilewright.operators.define import Output, Sampler
from tilewright.operators.moe.packed import Weights
from tilewright.operators.moe.sort import check_expert_count
from tilewright.operators.packed_samples import FORMAT_UNITS, sample_packed
from tilewright.operators.packed_weight import PackedWeight, as_given, blocking_of, gemm_operand


class ExpertWeights(NamedTuple):
    name: str  # of the argument
    w: Any  # [E, out, in], or packed values
    scales: Any  # None unless they are packed
    bias: Any
    transposed: bool  # w is [E, in, out]

    def checked_shape(self, dtype: torch.dtype) -> tuple[Any, ...]:
        """[E, out, in]. Raises unless the weights can multiply an x of `dtype`."""
        name, w, scales, shape = self.name, self.w, self.scales, tuple(self.w.shape)
        if scales is None:
            if len(shape) != 3 or w.dtype is not dtype:
                wanted = f"packed, or {short_name(dtype)} as x is with 3 dimensions"
                raise ValueError(f"{name} must be {wanted}, not {described(w)}")
            return (shape[0], shape[2], shape[1]) if self.transposed else shape
        if self.transposed:
            raise ValueError(f"{name} is packed, which is always [E, out, in]; drop transposed=True")
        if dtype is torch.float64:  # Triton 3.6 cannot compile a float64 dot of values that were loaded as bytes
            raise ValueError(f"{name} is packed, which needs x in bfloat16, float16 or float32, not float64")
        if len(shape := blocking_of(w, scales, name=name).shape) != 3:
            raise ValueError(f"{name} must be a packed matrix for each expert, not {described(w)}")
        return shape

    def check_bias(self, name: str, shape: tuple[Any, ...], dtype: torch.dtype) -> None:
        if (bias := self.bias) is not None and (tuple(bias.shape) != shape or bias.dtype not in (dtype, torch.float32)):
            raise ValueError(f"{name} is {described(bias)}; it must be {list(shape)}, in x's dtype or float32")

    def for_matmul(self) -> Any:
        """As `tilewright.matmul` takes its w."""
        return (self.w, self.scales) if self.scales is not None else self.w if self.transposed else self.w.mT

    def operand(self, p: Planner) -> Spec | Packed:
        """For the GEMM, as [E, out, in]."""
        w, scales = self.w, self.scales
        if scales is None:
            return transposed(w) if self.transposed else w
        return gemm_operand(p, w, scales)

    def backward_operand(self, p: Planner) -> Spec | Packed:
        """As [E, in, out]."""
        return w._replace(k_major=False) if isinstance(w := self.operand(p), Packed) else transposed(w)

    def terms(self) -> list[list[Spec]]:
        """For the epilogue: no factors, and each expert's bias."""
        if self.bias is None:
            return [[], []]
        (experts, width), (across, along) = self.bias.shape, self.bias.strides
        return [[], [self.bias._replace(shape=(experts, 1, width), strides=(across, 0, along))]]

    def gradient(self) -> Output:
        """[E, out, in], laid out as the weights are so that autograd need not copy it."""
        shape = _, rows, columns = self.checked_shape(self.w.dtype)
        strides = self.w.strides if isinstance(self.w, Spec) else self.w.stride()
        by_rows = strides[1 if self.transposed else 2] == 1
        return Output(shape, self.w.dtype, (rows * columns, *((columns, 1) if by_rows else (1, rows))))

    def plain(self, dtype: torch.dtype) -> list[tuple[Tensor, Tensor | None]]:
        """Each expert's weight and bias for `F.linear`."""
        w, scales = self.w.mT if self.transposed else self.w, self.scales
        if scales is not None:
            w = [as_given(*matrix).dequantize(dtype) for matrix in zip(w, scales)]
        return list(zip(w, [None] * len(w) if self.bias is None else self.bias.to(dtype)))

    @classmethod
    def sample(cls, draw: Sampler, name: str, shape: tuple[int, ...], packing: Any, transposed: bool) -> ExpertWeights:
        if packing:
            w, scales, *_ = sample_packed(draw, name, packing, shape)
        else:
            w, scales = draw.weights(name, *shape), None
        return cls(name, w.mT if transposed else w, scales, draw.maybe(f"{name}_bias", *shape[:2]), transposed)


def sample_format(draw: Sampler) -> tuple[str | None, int]:
    """The name of a packed format or None, and the `unit` of its matrices' sides."""
    name = draw.pick("format", ("plain", *FORMAT_UNITS), costly=True, usually=0.4)
    if name == "plain":
        return None, 0
    draw.limit_dtypes(UP_TO_FLOAT32)
    return name, FORMAT_UNITS[name]


def values_and_scales(name: str, w: Weights) -> tuple[Tensor, Tensor | None]:
    if not isinstance(w, tuple):
        return w, None
    if type(w) is PackedWeight:
        if w.outer_scales is not None or w.order is not None:
            raise ValueError(f"{name} has outer scales or an order of columns, which experts cannot have")
        return w.values, w.scales
    if len(w) != 2 or not isinstance(w[0], Tensor) or not isinstance(w[1], Tensor):
        raise TypeError(f"{name} must be a tensor, or an MXFP4 or BlockFP8 of two, not {[type(x).__name__ for x in w]}")
    return w


def check_options(experts: int, gated: bool, interleaved: bool, expected: int) -> None:
    check_expert_count(experts)
    if interleaved and not gated:
        raise ValueError("interleaved=True needs a gated activation")
    if expected < 0:
        raise ValueError(f"expected_tokens must not be negative, and is {expected}")


def weight_gradient(p: Planner, out: Spec, grad: Spec, x: Spec, ends: Spec) -> None:
    """Plans each group's `grad.T @ x`, as the transposed product where `out` is stored by columns."""
    out, left, right = (out, grad, x) if out.strides[2] == 1 else (transposed(out), x, grad)
    groups = Groups(Grouping.DEPTH, ends)
    gemm.launch(p, [out], transposed(left), [transposed(right)], gemm.PLAIN, groups=groups, pins=NO_SCATTER)
