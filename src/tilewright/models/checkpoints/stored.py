"""A weight as a checkpoint stores it: several tensors, whose names share a stem."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tilewright.core.dtypes import FLOATS, short_name
from tilewright.operators.checks import described

# The parts that follow a weight's name, and those that replace its last word. The part "" is the name itself.
_SUFFIXES = (
    *("_scale_inv", "_scale", "_packed", "_shape", "_zero_point", "_g_idx", "_blocks", "_scales"),
    *(".absmax", ".quant_map", ".nested_absmax", ".nested_quant_map", ".quant_state.bitsandbytes__nf4"),
)
_SIBLINGS = ("qweight", "qzeros", "scales", "g_idx")


def stem_and_part(key: str) -> tuple[str, str]:
    module, _, last = key.rpartition(".")
    if last in _SIBLINGS:
        return f"{module}.weight", last
    part = next((suffix for suffix in _SUFFIXES if key.endswith(suffix)), "")
    return key.removesuffix(part), part


@dataclass
class Stored:
    name: str  # what the weight would be called, were it not packed
    tensors: dict[str, Tensor] = field(default_factory=dict)  # by part. They map the file, and are read on first use
    shape: tuple[int, ...] = ()  # [N, K] or [E, N, K], as the model needs it
    transposed: bool = False  # whether a tensor with an element for each weight is [K, N]

    @property
    def is_packed(self) -> bool:
        return self.tensors.keys() != {""} or self.tensors[""].dtype not in FLOATS

    def key(self, part: str) -> str:
        return f"{self.name.rpartition('.')[0]}.{part}" if part in _SIBLINGS else self.name + part

    def oriented(self, x: Tensor) -> Tensor:
        """From the checkpoint's orientation to [N, K], or back."""
        return x.mT if self.transposed else x

    def oriented_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*shape[:-2], shape[-1], shape[-2]) if self.transposed else shape

    def require(self, part: str, dtypes: Collection[torch.dtype], *shapes: tuple[int, ...]) -> Tensor:
        """Raises unless the part is there, with one of the dtypes and, if any are given, one of the shapes."""
        if (x := self.tensors.get(part)) is None:
            raise ValueError(f"the checkpoint lacks {self.key(part)}")
        if x.dtype not in dtypes or (shapes and tuple(x.shape) not in shapes):
            kinds = " or ".join(sorted([short_name(dtype) for dtype in dtypes]))
            size = f" of shape {list(shapes[0])}" if shapes else ""
            raise ValueError(f"{self.key(part)} is {described(x)}, and the config calls for {kinds}{size}")
        return x

    def allow_only(self, *parts: str) -> None:
        if others := sorted(self.tensors.keys() - set(parts)):
            raise ValueError(f"the checkpoint has {self.key(others[0])}, which is no part of its config's scheme")

    def release(self) -> None:
        """Lets go of the file. The dtypes and shapes stay, for saving."""
        self.tensors = {part: x.to("meta") for part, x in self.tensors.items()}
