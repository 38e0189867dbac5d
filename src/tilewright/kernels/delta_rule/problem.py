"""One call of the delta rule."""

from __future__ import annotations

from typing import Any, NamedTuple

from tilewright.core.spec import Shape
from tilewright.kernels.hints import next_power_of_2

LARGEST_HEAD = 256


class DeltaProblem(NamedTuple):
    """It holds Specs in a planner, and tensors where only shapes are asked for."""

    q: Any
    k: Any
    v: Any
    g: Any
    beta: Any
    initial_state: Any
    cu_seqlens: Any
    scale: float | None
    normalize: bool

    @property
    def sequences(self) -> int:
        return self.v.shape[0] if self.cu_seqlens is None else self.cu_seqlens.shape[0] - 1

    @property
    def state_shape(self) -> Shape:
        return self.sequences, self.v.shape[2], self.k.shape[3], self.v.shape[3]

    @property
    def query_scale(self) -> float:
        return int(self.q.shape[3]) ** -0.5 if self.scale is None else self.scale

    @property
    def widths(self) -> tuple[int, int]:
        """The widths of the tiles that hold a key and a value."""
        key, value = [max(next_power_of_2(int(x.shape[3])), 16) for x in (self.k, self.v)]
        return key, value
