"""The configs of the Gluon kernel that a product might take, and the reasons that rule some out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch

from tilewright.core.policy import Pins
from tilewright.kernels.gemm.config import GemmConfig, Objections
from tilewright.kernels.gemm.heuristics.hopper_costs import Tile, Use, fits_for, is_worth_sharing
from tilewright.kernels.gemm.hopper.geometry import (
    LEFT_LINES,
    geometry_of,
    has_weights_left,
    sides,
    transposed_operands,
)
from tilewright.kernels.gemm.problem import Grouping, Layout, Problem
from tilewright.targets import Target

_FEW_ROWS = 64  # up to here the portable kernel is as quick on plain weights, and it starts sooner
_LEAST_K = 64  # a whole step. Thinner products, such as an adapter's, have not been timed on this kernel
_MOST_GROUPS = 512  # the producer has their ends in its few registers
_LONG_TERMS = 4e11  # M x N x K of a product that takes a millisecond
_WIDEST = 320
_GROUP_BAND = 12  # rows of tiles. Up to twice as many read their group's weights only once
_PORTABLE_FIELDS = "xcd_swizzle", "w_cache_modifier", "split_k", "fused_scatter", "epilogue_subtile", "compiler_options"


def against_product(problem: Problem, target: Target) -> str | None:
    """Why no config of the kernel can serve it, or None."""
    if not target.has_warpgroups:
        return f"needs Hopper's warpgroups and a Gluon that compiles the kernel, and the target is {target.name}"
    if problem.dtype is torch.float64 or (problem.dtype is torch.float32 and not problem.low_precision):
        return "multiplies only 16-bit floats, fp8 and TF32"
    if problem.is_packed and (problem.dtype.itemsize != 2 or problem.w is not Layout.K_MAJOR):
        return "decodes only weights that are packed along K, for 16-bit rows"
    if not (problem.k and problem.aligned and problem.out_aligned):
        return "needs rows that start and end on 16-byte boundaries, and a K above 0"
    if (problem.gated or (problem.groups and not problem.block_scaled)) and problem.dtype.itemsize != 2:
        return "takes a gate only with 16-bit operands, and groups only with those or with block scales"
    if problem.grouping is Grouping.CHOSEN or problem.groups > _MOST_GROUPS:
        return f"needs sorted rows in at most {_MOST_GROUPS} groups"
    return None


def is_candidate(problem: Problem, target: Target) -> bool:
    """Whether the kernel is ranked without being asked for."""
    if not target.has_warpgroups:
        return False
    rows = max(problem.m // problem.groups, problem.expected) if problem.has_ragged_rows else problem.m
    return (
        rows > (1 if problem.is_packed else _FEW_ROWS)
        and problem.k >= _LEAST_K
        and not against_product(problem, target)
    )


def choices(problem: Problem, target: Target, pins: Pins, may_share: bool) -> Iterator[Objections]:
    """Pins change a tile only if they ask for this kernel. Otherwise they choose among those that were timed."""
    is_asked = dict(pins).get("warp_specialized")
    if is_asked is False or not (is_asked or is_candidate(problem, target)):
        return
    kind = problem._replace(m=1, n=1, k=1, batch=1, expected=0)
    fused = Use.FUSED | Use.LONG if problem.m * problem.n * problem.k >= _LONG_TERMS else Use.FUSED
    for tile, fit in fits_for(problem).items():
        if fit.use & fused or is_asked or not (problem.gated or problem.groups):
            shares = may_share and Use.SHARED in fit.use and not (problem.gated or problem.groups)
            for config, reason in _variations(tile, shares, kind, target, pins).items():
                if not config.stream_k or dict(pins).get("stream_k") or is_worth_sharing(problem, config, target):
                    yield {config: reason}


@lru_cache(maxsize=4096)
def _variations(tile: Tile, shares: bool, kind: Problem, target: Target, pins: Pins) -> Objections:
    """Sizes play no part, so `kind` is a problem without them."""
    pinned: dict[str, Any] = dict(pins)
    listed = [
        GemmConfig(
            block_m=tile.rows,
            block_n=tile.columns,
            block_k=tile.depth // kind.dtype.itemsize,
            num_stages=tile.stages,
            group_m=_GROUP_BAND if kind.has_ragged_rows else GemmConfig.group_m,
            is_persistent=True,
            idle_sms=pinned.get("idle_sms", 0),
            realign=realign,
            warp_specialized=True,
            stream_k=stream_k,
        )
        for realign in ((False,) if not kind.gathered else (True,) if kind.is_packed else (False, True))
        for stream_k in (False, True)[: 1 + shares]
    ]
    if pinned.get("warp_specialized"):
        configs = [_fitted(replace(config, **pinned), pinned, kind, target) for config in listed]
    else:
        fitted = [_fitted(config, {}, kind, target) for config in listed]
        configs = [config for config in fitted if replace(config, **pinned) == config]
    return {config: against_config(config, kind, target) for config in configs}


def _warps(problem: Problem, config: GemmConfig) -> int:
    """Counts only the consumers' warps."""
    return sides(problem, config)[0] // 16


def _fitted(config: GemmConfig, pinned: dict[str, Any], problem: Problem, target: Target) -> GemmConfig:
    realign = pinned.get("realign", config.realign or any(transposed_operands(problem, config)))
    config = replace(config, num_warps=pinned.get("num_warps", _warps(problem, config)), realign=realign)
    if "num_stages" not in pinned and not _against_tile(config, problem):
        while geometry_of(problem, config).shared_bytes > target.shared_bytes and config.num_stages > 2:
            config = replace(config, num_stages=config.num_stages - 1)
    return config


def against_config(config: GemmConfig, problem: Problem, target: Target) -> str | None:
    if changed := [name for name in _PORTABLE_FIELDS if getattr(config, name) != getattr(GemmConfig, name)]:
        return f"is warp-specialized, and {changed[0]} is for the portable kernel"
    if reason := _against_tile(config, problem):
        return reason
    if config.num_warps != _warps(problem, config) or config.num_stages < 2:
        return f"needs num_warps={_warps(problem, config)} and at least 2 stages"
    if config.stream_k and problem.groups:
        return "has stream_k, which needs tiles that the host can count, and so no groups"
    if any(transposed_operands(problem, config)) and not config.realign:
        return "needs realign=True, since the matrix units transpose only 16-bit operands"
    if problem.is_packed and problem.gathered and not config.realign:
        return "needs realign=True, since only the left operand can be gathered"
    geometry = geometry_of(problem, config)
    if geometry.spare_registers < 0:
        return "has more sums than its registers hold"
    if geometry.shared_bytes > target.shared_bytes:
        return f"needs {geometry.shared_bytes:,} bytes of shared memory, and there are {target.shared_bytes:,}"
    return None


def _against_tile(config: GemmConfig, problem: Problem) -> str | None:
    left, right = sides(problem, config)
    if problem.is_packed:
        fits = left in LEFT_LINES and not right % 16 and 16 <= right <= _WIDEST and config.block_k in (64, 128)
        return (
            None if fits else f"needs a block_n of {LEFT_LINES}, a block_m up to {_WIDEST} and a block_k of 64 or 128"
        )
    if problem.block_scaled and (config.block_m not in LEFT_LINES or config.block_n not in (128, 256)):
        return f"needs a block_m of {LEFT_LINES}, and one or two blocks of scales across"
    step = 32 if problem.gated else 16
    if left not in LEFT_LINES or right % step or not step <= right <= _WIDEST:
        return f"needs one side of {LEFT_LINES}, and the other a multiple of {step} up to {_WIDEST}"
    if has_weights_left(problem, config) and (problem.gated or problem.groups):
        return f"needs a block_m of {LEFT_LINES} for a gate or groups"
    if config.block_k * problem.dtype.itemsize not in ((128,) if problem.is_exact_fp8 else (64, 128, 256)):
        return "needs steps of 64 to 256 bytes along K, and of 128 for fp8 with exact sums"
    return None
