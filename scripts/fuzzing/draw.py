"""The named choices that make a call. Its twin makes the same choices but one."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random
from typing import Any, NamedTuple, TypeVar

import torch

from tilewright.core import dtypes
from tilewright.core.layout import strides_in_order
from tilewright.core.spec import ALIGNMENT
from tilewright.operators.cases import Sampler

T = TypeVar("T")

DTYPES = (*sorted(dtypes.ALL, key=str), *[torch.bfloat16, torch.float32] * 3, torch.float16)
# The sizes of one class mostly share their binaries.
_SIZES = (
    *((1,), (2,), (3,), (5, 7), (8,), (9, 11, 15), (16,), (17, 23, 31), (32,), (48, 64), (33, 47, 63), (96, 128)),
    *((65, 101, 127), (192, 256), (129, 255), (384, 512), (513, 777, 1023), (768, 1024), (1025, 2047), (3072, 4096)),
    *((4099, 8191), (12288, 16384), (20001, 32767), (98304, 131072), (70001, 131071)),
)
_NUMBERS = {float: (0.5, -1.5, 2.0, 0.1, 1.0, 3.75), int: (2, 3, 1, -2, 7), bool: (True,)}
MOST_ELEMENTS = 2**20
_SPREAD = 3  # the standard deviation of a tensor's values
_COSTLY_TWISTS = 2
_MARGIN = 64  # elements on either side of each tensor, which no call may write


class Pair(NamedTuple):
    """Choices that tend to need another binary follow the theme, which many pairs share. The rest follow the number."""

    family: str
    theme: int
    number: int

    def __str__(self) -> str:
        return f"{self.family}/{self.theme}/{self.number}"


class Draw(Sampler):
    def __init__(self, pair: Pair, device: str, twist: str | None = None) -> None:
        self.pair, self.device, self.twist = pair, device, twist
        self.overload = ""  # of the family, if it is one of PyTorch's
        self.choices: dict[str, Any] = {}
        self.values: Sequence[str] = ("normal", "ties")  # the kinds that the operator is defined on
        self.dtypes: Sequence[torch.dtype] = DTYPES
        limits = (2**6, 2**8, 2**8, 2**11) if device == "cpu" else (2**10, 2**16, MOST_ELEMENTS, MOST_ELEMENTS)
        self.elements = self._random("elements", True).choice(limits)  # about the most in a tensor
        self._costly: dict[str, bool] = {}  # of the choices that could have gone another way
        self._shareable: list[tuple[torch.Tensor, float]] = []  # with the spread of its values

    def pick(self, name: str, options: Sequence[T], *, costly: bool = False, usually: float = 0) -> T:
        random = self._random(name, costly)
        choice = options[0] if random.random() < usually else random.choice(options)
        if others := [option for option in options if repr(option) != repr(choice)]:
            self._costly[name] = costly
            if name == self.twist:
                choice = random.choice(others)
        self.choices[name] = choice
        return choice

    def twin(self) -> Draw:
        free = [name for name, costly in self._costly.items() if not costly]
        costly = sorted(self._costly.keys() - free, key=lambda name: self._random(f"twist {name}", True).random())
        random = self._random("twist", False)
        return Draw(self.pair, self.device, random.choice(random.choice([free, costly[:_COSTLY_TWISTS] or free])))

    def number(self, name: str, *, costly: bool = False) -> Any:
        kinds = (float, int) if self.dtype().is_floating_point else (int, float, bool)
        kind = self.pick(f"{name}.type", kinds, costly=not self.dtype().is_floating_point, usually=0.7)
        return self.pick(name, _NUMBERS[kind], costly=costly)

    def size(self, name: str, most: float | None = None, *, least: int = 0, costly: bool = True) -> int:
        most = most or math.sqrt(self.elements)
        classes = [sizes for sizes in _SIZES if least <= sizes[0] and sizes[-1] <= max(most, 2 * least)]
        sizes = self.pick(f"{name}.class", classes[len(classes) // 2 :] + classes, costly=costly)
        return self.pick(name, sizes) * (least > 0 or self.pick(f"{name}.filled", (1, 0), usually=0.96))

    def shape(self, least_rank: int = 0, least: int = 0) -> torch.Size:
        """Its sides are alike, or one is long."""
        rank = self.pick("rank", [r for r in (2, 2, 2, 1, 1, 3, 3, 4, 0) if r >= least_rank], costly=True)
        long = self.pick("long dimension", [None, *range(rank)], costly=True)
        if long is None:
            limits = [self.elements ** (1 / rank) for _ in range(rank)]
        else:
            limits = [max(self.elements / 4 ** (rank - 1), 4) if dim == long else 5 for dim in range(rank)]
        return torch.Size(self.size(f"size {dim}", most, least=least) for dim, most in enumerate(limits))

    def dim(self, shape: Sequence[int]) -> int:
        dim = self.pick("dim", range(len(shape) or 1), costly=True)
        return dim - (len(shape) or 1) * self.pick("dim is negative", (0, 1))

    def tensor(self, name: str, shape: Sequence[int], dtype: torch.dtype | None = None, like: str = "") -> torch.Tensor:
        """Now and then it has another dtype. The items of a list have their layout `like` one another."""
        dtype = self.pick(f"{like or name}.dtype", (dtype or self.dtype(), *DTYPES), costly=True, usually=0.95)
        return self.view(name, shape, dtype, spread=_SPREAD, like=like)

    def view(
        self,
        name: str,
        shape: Sequence[int],
        dtype: torch.dtype | None = None,
        *,
        spread: float = 1,
        like: str = "",
        shared: bool = True,
    ) -> torch.Tensor:
        """In any layout. If `shared`, its memory may be an earlier one's."""
        dtype = dtype or self.dtype()
        alike = [x for x, its in self._shareable if shared and (x.shape, x.dtype, its) == (tuple(shape), dtype, spread)]
        shift = self.pick(f"{name}.alias", (None, 0, ALIGNMENT // dtype.itemsize), usually=0.85) if alike else None
        if shift is not None:
            return alike[0].as_strided(shape, alike[0].stride(), alike[0].storage_offset() + shift)
        strides, offset, length = self._layout(like or name, shape)
        x = self.random(name, (length,), dtype, spread).as_strided(shape, strides, offset)
        self._shareable.append((x, spread))
        return x

    def output(self, name: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
        x = self.view(name, shape, dtype, shared=False)
        return x.contiguous() if 0 in x.stride() else x

    def indices(self, name: str, shape: Sequence[int], low: int, high: int, *, narrow: bool = True) -> torch.Tensor:
        """In range, and in memory of their own: a bad one would trip a device-side assertion."""
        dtype = self.pick(f"{name}.dtype", (torch.int64, torch.int32)[: 1 + narrow], costly=True)
        strides, offset, length = self._layout(name, shape)
        memory = torch.randint(low, high, (length,), dtype=dtype, device=self.device, generator=self._generator(name))
        return memory.as_strided(shape, strides, offset)

    def random(self, name: str, shape: Sequence[int], dtype: torch.dtype, spread: float = _SPREAD) -> torch.Tensor:
        """Contiguous."""
        kind, wide = self.pick("values", self.values), torch.float64 if dtype is torch.float64 else torch.float32
        x = torch.randn(tuple(shape), dtype=wide, device=self.device, generator=self._generator(name))
        if dtype is torch.bool:
            return x > (-1e9 if kind == "nonzero" else 0)
        if kind == "near one":
            return (1 + x / 64 if dtype.is_floating_point else x.sign()).to(dtype)
        x = x * _SPREAD + x.sign() if kind == "nonzero" else x * _SPREAD
        if not dtype.is_floating_point:
            return x.long().to(dtype)
        if kind == "edges":
            x = (x / (x.abs() < 5)).where(x.abs() > 0.2, x / x.sign().sub(1) * 0)  # infinities, zeros and NaN
        if kind == "masked":  # as logits are, by a huge finite bias
            x = x.masked_fill(x < -1, torch.finfo(dtype).min / 2)
        if kind == "large":  # float16 is near overflow
            x = (x * 4e3).clamp(-6e4, 6e4)
        x = x.round() + 0 if kind == "ties" else x
        return (x if spread == _SPREAD else x * (spread / _SPREAD)).to(dtype)

    def _layout(self, name: str, shape: Sequence[int]) -> tuple[Sequence[int], int, int]:
        """Strides, an offset, and the length of the memory."""
        layouts = ("contiguous", "transposed", "rotated", "padded", "stepped", "expanded")
        layout = self.pick(f"{name}.layout", layouts, costly=True, usually=0.6)
        order = list(range(len(shape)))[::-1]
        order = {"transposed": order[1::-1] + order[2:], "rotated": order[-2:-1] + order[:-2] + order[-1:]}.get(
            layout, order
        )
        room = [max(size, 1) + 8 * (layout == "padded" and dim == len(shape) - 1) for dim, size in enumerate(shape)]
        strides = [step * (1 + (layout == "stepped")) for step in strides_in_order(tuple(room), order)]
        if layout == "expanded" and shape:
            dim = self.pick(f"{name}.expanded", (0, -1), costly=True)
            strides[dim] *= shape[dim] < 2  # PyTorch's cat divides by the stride of an `out=` whose size there is 1
        offset = _MARGIN + self.pick(f"{name}.offset", (0, 1), costly=True, usually=0.8)
        return strides, offset, offset + math.prod(room) * (1 + (layout == "stepped")) + _MARGIN

    def _generator(self, name: str) -> torch.Generator:
        seed = self._random(f"{name}.data", False).getrandbits(48)
        return torch.Generator(self.device).manual_seed(seed)

    def _random(self, name: str, costly: bool) -> Random:
        return Random(f"{self.pair[: 3 - costly]} {name}")
