"""A GEMM's config, and pins on its fields."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tilewright.core import InapplicableConstraint
from tilewright.core.policy import Pins


@dataclass(frozen=True, kw_only=True)
class GemmConfig:
    """How a matrix product is tiled and scheduled. Each field can be pinned.

    Attributes:
        block_m: The tile's rows, a power of two from 16. With 1, a row goes straight from memory to registers, and
            `block_n` may be narrower.
        block_n: The tile's columns, a power of two from 16. It counts both halves of a gate.
        block_k: The length of one step along K, a power of two from 16.
        num_warps: The warps of one program.
        num_stages: The steps along K that are in flight. A single row of unpacked weights has one.
        group_m: The rows of tiles that are walked together, to share operands in L2.
        xcd_swizzle: The chiplets that each get a run of consecutive tiles.
        w_cache_modifier: None, `".ca"` or `".cg"`, for loads by pointer.
        split_k: The parts of K, which a second kernel adds in order. Batch invariance needs 1.
        is_persistent: Programs load by TMA and stay on the chip, except in a long grouped product. It needs sm90 or
            later, and rows aligned to 16 bytes.
        fused_scatter: A product that scatters stores its rows in token order. With one slot a token, that saves a sum.
        idle_sms: The SMs that a persistent kernel leaves free.
        epilogue_subtile: The parts in which a tile is stored, to save shared memory.
        realign: Unaligned or gathered operands are copied first, so that TMA can load them. Hopper's kernel also
            copies some TF32 and fp8 operands that run across K.
        compiler_options: The target's own options, such as `{"waves_per_eu": 2}`.
        warp_specialized: Use Hopper's kernel in Gluon. One side of its tile is 64, 128 or 192, with `num_warps` a
            sixteenth of that, and the other is a multiple of 16 up to 320. A side that is no power of two implies it.
        stream_k: Hopper's programs share the steps of the last wave of tiles. It implies `warp_specialized`. Batch
            invariance and a pinned `split_k` rule it out.
    """

    block_m: int
    block_n: int
    block_k: int
    num_warps: int = 4
    num_stages: int = 3
    group_m: int = 8
    xcd_swizzle: int = 1
    w_cache_modifier: str | None = None
    split_k: int = 1
    is_persistent: bool = False
    fused_scatter: bool = False
    idle_sms: int = 0
    epilogue_subtile: int = 1
    realign: bool = False
    compiler_options: tuple[tuple[str, int], ...] = ()
    warp_specialized: bool = False
    stream_k: bool = False

    def __str__(self) -> str:
        words = [
            f"{self.block_m}x{self.block_n}x{self.block_k}",
            f"{self.num_warps} warps",
            f"{self.num_stages} stages",
        ]
        for field in fields(self)[5:]:
            if (value := getattr(self, field.name)) != field.default:
                words.append(field.name if value is True else f"{field.name}={value}")
        return ", ".join(words)


Objections = dict[GemmConfig, str | None]  # None for a config that may run

_FIELDS = tuple(field.name for field in fields(GemmConfig))
_BLOCKS = (16, 32, 64, 128, 256, 512, 1024)
_SIDES = (*range(16, 336, 16), 512, 1024)
_FLAG = (False, True)
_ALLOWED: dict[str, Any] = {
    "block_m": (1, *_SIDES),
    "block_n": (1, 2, 4, 8, *_SIDES),
    "block_k": (*_BLOCKS, 2048, 4096),
    "num_warps": (1, 2, 4, 8, 12, 16, 32),
    "num_stages": range(1, 17),
    "group_m": range(1, 1025),
    "xcd_swizzle": range(1, 65),
    "w_cache_modifier": (None, ".ca", ".cg"),
    "split_k": range(1, 1025),
    "is_persistent": _FLAG,
    "fused_scatter": _FLAG,
    "idle_sms": range(1025),
    "epilogue_subtile": (1, 2, 4, 8),
    "realign": _FLAG,
    "warp_specialized": _FLAG,
    "stream_k": _FLAG,
}


class UnknownField(TypeError, ValueError):
    """A pin's name is both an unexpected keyword and a bad key of a dict of pins."""


def as_pins(config: GemmConfig | None, constraints: Mapping[str, Any]) -> Pins:
    """Checks what does not depend on the product. A whole config pins every field."""
    if config is not None:
        constraints = fields_of(config, constraints)
    return tuple(sorted((name, _checked(name, value)) for name, value in constraints.items()))


def fields_of(config: GemmConfig, beside: Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(config, GemmConfig):
        raise TypeError(f"config must be a GemmConfig, not {config!r}")
    if beside:
        raise TypeError(f"config pins every field, so it cannot go with {', '.join(beside)}")
    return {name: getattr(config, name) for name in _FIELDS}  # torch.compile cannot always trace vars()


def merged(outer: Pins, inner: Pins) -> Pins:
    return tuple(sorted(dict(outer + inner).items()))


def _checked(name: str, value: Any) -> Any:
    if name == "compiler_options":
        try:
            options = dict(value)
        except (TypeError, ValueError):
            options = {None: None}
        if any(type(key) is not str or type(number) is not int for key, number in options.items()):
            raise InapplicableConstraint(f"compiler_options={value!r} must map names to integers")
        return tuple(sorted(options.items()))
    if name not in _ALLOWED:
        near = difflib.get_close_matches(name, _FIELDS, n=1)
        hint = f"Did you mean {near[0]!r}?" if near else f"The fields are {', '.join(_FIELDS)}."
        raise UnknownField(f"GemmConfig has no field {name!r}. {hint}")
    allowed = _ALLOWED[name]
    if type(value) not in (type(allowed[0]), type(allowed[-1])) or value not in allowed:
        choices = f"an integer from {allowed[0]} to {allowed[-1]}" if type(allowed) is range else f"one of {allowed}"
        raise InapplicableConstraint(f"{name}={value!r} is not {choices}")
    return value
