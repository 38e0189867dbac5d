"""What an operator's `sample` draws its arguments from. The fuzzer chooses at random, and a Case by name."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")


class Case:
    """Fixed choices for `sample`. A choice that is not named takes its first option, and a size that is not is 2.

    A size or a shape may be a pair: a model's, for the target matrix, and a small awkward one, for the sanitizers.

    pins: GEMM fields that force a kernel. The target matrix leaves out such a case.
    tuned: on every target its products must use the matrix instruction, and no kernel may spill.
    """

    def __init__(
        self, name: str, *, trains: bool = True, pins: Mapping[str, Any] = {}, tuned: bool = False, **choices: Any
    ) -> None:
        self.name, self.trains, self.pins, self.tuned, self.choices = name, trains, pins, tuned, choices


class Sampler(ABC):
    """Every choice has a name. A `costly` one tends to need another binary, so the fuzzer varies it less often."""

    device: str
    trains: bool = False  # gradients will be taken
    dtypes: Sequence[torch.dtype] = (torch.bfloat16,)  # for `dtype`
    fp8: torch.dtype | None = torch.float8_e4m3fn  # one that the target can multiply

    @abstractmethod
    def pick(self, name: str, options: Sequence[T], *, costly: bool = False, usually: float = 0) -> T:
        """`usually` is the chance of taking the first option without looking at the others."""

    @abstractmethod
    def size(self, name: str, most: float | None = None, *, least: int = 0, costly: bool = True) -> int:
        """By default, a side of a matrix."""

    @abstractmethod
    def shape(self, least_rank: int = 0) -> torch.Size: ...

    @abstractmethod
    def view(self, name: str, shape: Sequence[int], dtype: torch.dtype | None = None, *, spread: float = 1) -> Tensor:
        """Normal values of standard deviation `spread`, in any layout."""

    def output(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """A `view` that may be written: no element is shared."""
        return self.view(name, shape, dtype)

    @abstractmethod
    def indices(self, name: str, shape: Sequence[int], low: int, high: int, *, narrow: bool = True) -> Tensor:
        """From `low` up to `high`. If `narrow`, they may be int32."""

    def limit_dtypes(self, allowed: Collection[torch.dtype]) -> None:
        """For an operator that takes only these. Every one takes bfloat16."""
        self.dtypes = [dtype for dtype in self.dtypes if dtype in allowed] or [torch.bfloat16]

    def dtype(self) -> torch.dtype:
        return self.pick("dtype", self.dtypes, costly=True)

    def flag(self, name: str, usually: float = 0) -> bool:
        return self.pick(name, (False, True), costly=True, usually=usually)

    def maybe(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor | None:
        return self.view(name, shape, dtype) if self.flag(f"has_{name}") else None

    def wide(self, name: str) -> torch.dtype:
        """The dtype of a tensor that may stay in float32 in a 16-bit model."""
        wide = torch.promote_types(self.dtype(), torch.float32)
        return self.pick(f"{name}_dtype", (self.dtype(), wide), costly=True, usually=0.5)

    def magnitude(self, name: str) -> float:
        """A spread that is now and then extreme. At the largest, float16 is near overflow."""
        return self.pick(f"{name}_magnitude", (1, 1e-4, 30, 1e4), usually=0.6)

    def hiding(self, name: str, bias: Tensor) -> Tensor:
        """A bias on scores that may now hide some keys and whole rows, by -inf or by a huge finite number."""
        lowest = torch.finfo(bias.dtype).min
        hidden = self.pick(f"{name}_hides_by", (None, -torch.inf, lowest, max(lowest, -1e9), -1e4))
        return bias if hidden is None else bias.masked_fill((bias < -0.5) | (bias[..., :1] > 0.5), hidden)

    def side(self, name: str, unit: int = 0) -> int:
        """Of a matrix. It is mostly a multiple of 16, as the TMA needs."""
        size = self.size(name)
        return size + -size % (unit or self.pick("unit", (1, 16, 16, 16), costly=True))

    def weights(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        """[..., out, in], scaled so that a product's values are about as large as its input's."""
        return self.view(name, shape, dtype, spread=max(shape[-1], 1) ** -0.5)

    def heads(self, name: str, batch: int, heads: int, length: int, depth: int, spread: float = 1) -> Tensor:
        if self.flag("by_token"):
            return self.view(name, (batch, length, heads, depth), spread=spread).transpose(1, 2)
        return self.view(name, (batch, heads, length, depth), spread=spread)
