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
    block_m: int  # 1 takes a row at a time, straight from memory to registers
    block_n: int  # a gate's two halves both count
    block_k: int
    num_warps: int = 4
    num_stages: int = 3
    group_m: int = 8  # rows of tiles that are walked together
    xcd_swizzle: int = 1  # XCDs that each get consecutive tiles
    w_cache_modifier: str | None = None
    split_k: int = 1
    is_persistent: bool = False  # programs stay on the chip, and load by TMA
    fused_scatter: bool = False
    idle_sms: int = 0  # left free by a persistent kernel
    epilogue_subtile: int = 1
    realign: bool = False  # unaligned or gathered operands are copied first, so that TMA can load them
    compiler_options: tuple[tuple[str, int], ...] = ()  # the target's own, such as waves_per_eu
    warp_specialized: bool = False  # Hopper's kernel in Gluon, whose sides may be multiples of 16
    stream_k: bool = False  # its programs share the steps of the last, partial wave of tiles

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
