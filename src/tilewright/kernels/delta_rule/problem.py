"""One call of the delta rule, and the layout of what its kernels hand to each other."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch

from tilewright.core import cdiv
from tilewright.core.spec import Shape

LARGEST_HEAD = 256
FACTOR_ROWS = 8


class Saved(NamedTuple):
    """What the forward computes for each chunk of each head. Only training keeps the last two."""

    factors: Any  # float32 [FACTOR_ROWS, tokens]; access.py names the rows
    matrices: Any  # [2 * tokens, tokens]: the inverse, and then the scores
    errors: Any = None  # [value size, tokens]
    states: Any = None  # [value size, key size], at the chunk's start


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
        """Of the tiles that hold a key and a value."""
        key, value = [max(1 << (int(x.shape[3]) - 1).bit_length(), 16) for x in (self.k, self.v)]
        return key, value

    @property
    def operand_dtype(self) -> torch.dtype:
        """A state can pass float16's range while the results do not, so only bfloat16 keeps to 16 bits."""
        return torch.bfloat16 if self.v.dtype is torch.bfloat16 else torch.float32

    @property
    def chunk(self) -> int:
        """Tokens in a chunk. It sets the shapes of results, so it cannot depend on the target."""
        key_bytes = self.widths[0] * self.operand_dtype.itemsize
        return min(64 if self.operand_dtype is torch.bfloat16 else 32, 16384 // key_bytes)

    @property
    def slots(self) -> int:
        """Room for the chunks of all sequences. Document n starts at slot `cu_seqlens[n] // chunk + n`."""
        batch, length = self.v.shape[:2]
        return batch * cdiv(length, self.chunk) if self.cu_seqlens is None else length // self.chunk + self.sequences

    def saved_layouts(self) -> Saved:
        """The shape and dtype of each."""
        (key, value), chunk, dtype = self.widths, self.chunk, self.operand_dtype
        blocks = self.slots * self.v.shape[2]
        return Saved(
            factors=((blocks, FACTOR_ROWS, chunk), torch.float32),
            matrices=((blocks, 2 * chunk, chunk), dtype),
            errors=((blocks, value, chunk), dtype),
            states=((blocks, value, key), dtype),
        )
