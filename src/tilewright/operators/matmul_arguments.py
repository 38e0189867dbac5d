"""The arguments of `tilewright.matmul`'s operator, and the rules that they must keep."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any, NamedTuple

import torch

from tilewright.core.dtypes import FLOATS, FP8, short_name
from tilewright.kernels.gemm import activations
from tilewright.kernels.gemm.problem import default_out_dtype
from tilewright.operators.product_calls import described

SCHEMA = (
    "Tensor x, Tensor w, Tensor? bias, Tensor? x_scale, Tensor? w_scale, Scalar? scale, str? activation, "
    "bool interleaved, ScalarType? out_dtype, str? pins"
)


class Arguments(NamedTuple):
    """In SCHEMA's order. A tensor is a Spec for the planner, and a fake tensor for torch.compile."""

    x: Any
    w: Any
    bias: Any
    x_scale: Any
    w_scale: Any
    scale: Any
    activation: str | None
    interleaved: bool
    out_dtype: torch.dtype | None
    pins: str | None  # a dict's repr

    @property
    def gated(self) -> bool:
        return self.activation is not None and activations.named(self.activation).gated

    def result_dtype(self) -> torch.dtype:
        """Raises if the dtypes do not go together."""
        x, w = self.x.dtype, self.w.dtype
        if not ((x is w and x in FLOATS) or (x in FP8 and w in FP8)):
            raise ValueError(
                f"x is {short_name(x)} and w is {short_name(w)}; they must share a float dtype, or both be fp8"
            )
        result = self.out_dtype or default_out_dtype(x)
        if result not in FLOATS:
            raise ValueError(f"out_dtype must be a float of 16 to 64 bits, not {short_name(result)}")
        if self.bias is not None and self.bias.dtype not in (allowed := {x, result, torch.float32} - FP8):
            choices = " or ".join(sorted(map(short_name, allowed)))
            raise ValueError(f"bias is {short_name(self.bias.dtype)}; with {short_name(x)} x it must be {choices}")
        for name, scale in (("x_scale", self.x_scale), ("w_scale", self.w_scale)):
            if scale is not None and x not in FP8:
                raise ValueError(f"{name} is for fp8 operands, and x is {short_name(x)}")
            if scale is not None and scale.dtype is not torch.float32:
                raise ValueError(f"{name} must be float32, not {short_name(scale.dtype)}")
        return result

    def shapes(self) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The product's, and the result's. Raises if the shapes do not go together."""
        x, w = tuple(self.x.shape), tuple(self.w.shape)
        if len(x) < 1 or len(w) < 2 or x[-1] != w[-2]:
            raise ValueError(f"x {list(x)} and w {list(w)} cannot be multiplied; they must be [..., K] and [..., K, N]")
        pairs = zip_longest(x[:-2][::-1], w[:-2][::-1], fillvalue=1)
        batch = tuple([theirs if ours == 1 else ours for ours, theirs in pairs])[::-1]
        if not _broadcasts(w[:-2], batch):
            raise ValueError(f"the batch dimensions of x {list(x)} and w {list(w)} do not broadcast")
        leading, n = batch + x[-2:-1], w[-1]
        per_column = (*batch, *[1] * len(x[-2:-1]), n)
        for name, whole in (("bias", (*leading, n)), ("x_scale", (*leading, 1)), ("w_scale", per_column)):
            if (tensor := getattr(self, name)) is not None and not _broadcasts(tuple(tensor.shape), whole):
                raise ValueError(
                    f"{name} {list(tensor.shape)} does not broadcast to {list(whole)}, for x {list(x)} and w {list(w)}"
                )
        if self.interleaved and not self.gated:
            raise ValueError("interleaved=True needs a gated activation")
        if self.gated and n % 2:
            raise ValueError(f"a gated activation needs an even number of columns, and w is {list(w)}")
        return (*leading, n), (*leading, n // 2 if self.gated else n)

    def check_out(self, out: Any) -> None:
        shape, dtype = self.shapes()[1], self.result_dtype()
        if tuple(out.shape) != shape or out.dtype is not dtype:
            raise ValueError(f"out is {described(out)}, and the result is {short_name(dtype)} {list(shape)}")


def _broadcasts(shape: tuple[Any, ...], whole: tuple[Any, ...]) -> bool:
    return len(shape) <= len(whole) and all([a == b or a == 1 for a, b in zip(shape[::-1], whole[::-1])])
