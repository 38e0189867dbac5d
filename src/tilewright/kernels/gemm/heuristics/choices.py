"""Enumerates the configs that a product might take, and the reasons that rule some out."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any

from tilewright.core import InapplicableConstraint, cdiv
from tilewright.core.dtypes import HALVES
from tilewright.core.policy import Pins
from tilewright.core.spec import ALIGNMENT
from tilewright.kernels.gemm.config import GemmConfig, Objections
from tilewright.kernels.gemm.heuristics import amd_rules, hopper_choices, hopper_costs, nvidia_costs
from tilewright.kernels.gemm.heuristics.resources import accumulator_registers, shared_bytes, step_count, tile_count
from tilewright.kernels.gemm.problem import Grouping, Layout, Problem
from tilewright.kernels.gemm.scaled import SCALE_BLOCK
from tilewright.targets import Target

_SPLITS = (2, 3, 4, 6, 8, 12, 16, 32, 64, 128)
_MOST_ACCUMULATORS = {False: 128, True: 192}  # of a thread's 256 registers, by persistence: TMA needs no addresses
_LARGEST_TMA_BLOCK = 256
_INVARIANT_TILE = (64, 64)  # rows and columns, where batch invariance allows only one tile


def model_for(target: Target) -> Any:
    return amd_rules if target.backend == "hip" else nvidia_costs


def cost_of(problem: Problem, config: GemmConfig, target: Target) -> dict[str, float]:
    return (hopper_costs if config.warp_specialized else model_for(target)).cost(problem, config, target)


def choices(problem: Problem, target: Target, pins: Pins, batch_invariant: bool) -> Iterator[Objections]:
    """Yields the configs tile by tile. Each satisfies the pins; if none can, InapplicableConstraint says why."""
    model = model_for(target)
    pinned = with_consequences(dict(pins))
    if pinned.get("warp_specialized") and (reason := _against_gluon(pinned, problem, target, batch_invariant)):
        raise InapplicableConstraint(f"{why_gluon(dict(pins))} {reason}")
    if reason := against_pins(pinned, problem, target, batch_invariant):
        implied = reason.startswith("is_persistent") and "is_persistent" not in dict(pins)
        cause = f"{'idle_sms' if pinned.get('idle_sms') else 'realign'} needs is_persistent=True, and "
        raise InapplicableConstraint(cause * implied + reason)
    # A row's sum must not depend on M, and only measurement shows that different tiles add in the same order.
    agree = target.gemm.tiles_agree and problem.dtype in HALVES and not problem.is_packed
    one_tile = batch_invariant and not agree
    tiles = model.tiles(
        problem._replace(m=64, n=4096, batch=1, grouping=Grouping.NONE) if one_tile else problem, target
    )
    tiles = [tile for tile in tiles if tile.block_m * tile.block_n <= target.gemm.largest_tile]
    if one_tile:
        tiles = [next(tile for tile in tiles if (tile.block_m, tile.block_n) == _INVARIANT_TILE)]
    elif batch_invariant:
        tiles = [tile for tile in tiles if tile.block_m > 1]

    # With ragged rows the choice would follow `expected`, a hint that must not change the result.
    may_split = "split_k" not in pinned and not batch_invariant and problem.grouping is not Grouping.ROWS
    kind = problem._replace(m=1, n=1, k=min(problem.k, 1), batch=1, expected=0)
    for tile in () if pinned.get("warp_specialized") else tiles:
        yield _variations(tile, None, kind, target, pins)
        if may_split and model.may_split(problem, tile):
            for splits in _splits(problem, replace(tile, **pinned) if pinned else tile, target):
                yield _variations(tile, splits, kind, target, pins)
    if not one_tile:
        yield from hopper_choices.choices(problem, target, tuple(pinned.items()), may_split)


def _pins_for_gluon(pinned: dict[str, Any]) -> list[str]:
    sides = [name for name in ("block_m", "block_n") if pinned.get(name, 1).bit_count() > 1]
    return [*sides, "stream_k"] if pinned.get("stream_k") else sides


def why_gluon(pinned: dict[str, Any]) -> str:
    """The subject of an error about that kernel, in terms of the pins that the user gave."""
    implying = [] if "warp_specialized" in pinned else _pins_for_gluon(pinned)
    return (
        f"{implying[0]}={pinned[implying[0]]} needs warp_specialized=True, which"
        if implying
        else "warp_specialized=True"
    )


def with_consequences(pinned: dict[str, Any]) -> dict[str, Any]:
    if _pins_for_gluon(pinned):
        pinned.setdefault("warp_specialized", True)
    if pinned.get("idle_sms") or pinned.get("realign"):
        pinned.setdefault("is_persistent", True)
    if pinned.get("fused_scatter"):
        pinned.setdefault("split_k", 1)
    if pinned.get("w_cache_modifier"):
        pinned.setdefault("is_persistent", False)
    return pinned


def against_pins(pinned: dict[str, Any], problem: Problem, target: Target, batch_invariant: bool) -> str | None:
    """Return why these pins can never hold, or None."""
    persistent, splits, idle = pinned.get("is_persistent"), pinned.get("split_k", 1), pinned.get("idle_sms", 0)
    if pinned.get("warp_specialized") and (reason := _against_gluon(pinned, problem, target, batch_invariant)):
        return f"warp_specialized=True {reason}"
    if pinned.get("stream_k") and not pinned.get("warp_specialized"):
        return "stream_k=True needs warp_specialized=True"
    if pinned.get("fused_scatter"):
        if splits > 1:
            return f"fused_scatter=True cannot go with split_k={splits}, whose sums are finished by a second kernel"
        if not problem.scattered:
            return "fused_scatter=True needs a product that scatters its rows, and this one does not"
    if splits > 1 and batch_invariant:
        return f"split_k={splits} changes the order of a row's sum, which batch_invariant=True forbids"
    if pinned.get("block_m") == 1 and batch_invariant:
        return "block_m=1 adds in another order than the matrix instructions, which batch_invariant=True forbids"
    if persistent is False and (idle or pinned.get("realign")):
        return f"{'idle_sms' if idle else 'realign'} needs is_persistent=True"
    if persistent:
        if not target.has_tma:
            return f"is_persistent=True needs TMA, which {target.name} lacks"
        if (problem.is_packed or problem.block_scaled) and not pinned.get("warp_specialized"):
            return "is_persistent=True loads weights by TMA, and the portable kernel loads packed ones by pointer"
        if not problem.k:
            return "is_persistent=True needs operands with elements, and K is 0"
        if not problem.aligned and not pinned.get("realign"):
            return (
                f"is_persistent=True needs rows that start and end on {ALIGNMENT}-byte boundaries, and "
                f"{'x' if problem.x is Layout.UNALIGNED else 'w'}'s do not; pad it, pin realign=True or drop the pin"
            )
        if pinned.get("w_cache_modifier"):
            return "w_cache_modifier applies to pointer loads, and is_persistent=True loads by TMA"
    if idle >= target.cores:
        return f"idle_sms={idle} leaves none of {target.name}'s {target.cores}"
    known = target.gemm.compiler_options
    for name, value in pinned.get("compiler_options", ()):
        if value not in known.get(name, ()):
            takes = f"takes {name} in {list(known[name])}" if name in known else f"has the options {list(known)}"
            return f"compiler_options has {name}={value}, and {target.name} {takes}"
    return None


def _against_gluon(pinned: dict[str, Any], problem: Problem, target: Target, batch_invariant: bool) -> str | None:
    if pinned.get("is_persistent") is False:
        return "needs is_persistent=True"
    if batch_invariant and (pinned.get("stream_k") or problem.dtype not in HALVES):
        return "keeps batch invariance only for 16-bit operands, and without stream_k"
    return hopper_choices.against_product(problem, target)


def _splits(problem: Problem, tile: GemmConfig, target: Target) -> list[int]:
    """The values of split_k that are worth ranking. There are none once the tiles alone fill the SMs twice."""
    tiles, steps = tile_count(problem, tile), step_count(problem, tile)
    if not 0 < tiles < 2 * target.cores:
        return []
    wanted = {*_SPLITS, target.cores // tiles, 2 * target.cores // tiles}
    most = min(steps // 2, 4 * target.cores // tiles)
    return sorted({cdiv(steps, cdiv(steps, n)) for n in wanted if 1 < n <= most})


@lru_cache(maxsize=8192)
def _variations(tile: GemmConfig, splits: int | None, kind: Problem, target: Target, pins: Pins) -> Objections:
    """A tile's configs, each with any reason against it. Sizes play no part, so `kind` is a problem without them."""
    pinned = with_consequences(dict(pins))
    tile = _adapted(replace(tile, **pinned), pinned, kind, target)
    if splits:
        configs = [_fitted(replace(tile, split_k=splits), pinned, kind, target)]
    else:
        whole = _fitted(tile, pinned, kind, target)
        # A scatter that has nothing to sum needs no second kernel.
        configs = [replace(whole, fused_scatter=pinned.get("fused_scatter", kind.scattered == tile.split_k == 1))]
        if whole.is_persistent and kind.gathered and kind.grouping is Grouping.ROWS and "realign" not in pinned:
            configs.append(replace(whole, realign=True))
    return {config: against_config(config, kind, target) for config in configs}


def _adapted(tile: GemmConfig, pinned: dict[str, Any], problem: Problem, target: Target) -> GemmConfig:
    """The tile with loads that suit the operands, and enough warps to hold its accumulators."""
    wants_tma = target.has_tma and pinned.get("is_persistent", target.gemm.prefers_tma and tile.block_m > 1)
    takes_tma = wants_tma and problem.k and not (problem.is_packed or problem.block_scaled)
    if tile.is_persistent and not (takes_tma and (problem.aligned or pinned.get("realign", True))):
        tile = replace(tile, is_persistent=False)
    if tile.is_persistent and not problem.aligned:
        tile = replace(tile, realign=True)
    if "num_warps" not in pinned:
        most = target.gemm.roomy_accumulators or _MOST_ACCUMULATORS[tile.is_persistent]
        while accumulator_registers(problem, tile, target) > most and tile.num_warps < 8:
            tile = replace(tile, num_warps=2 * tile.num_warps)
        if tile.num_warps > target.max_warps:
            tile = replace(tile, num_warps=target.max_warps)
    if "epilogue_subtile" not in pinned and not tile.is_persistent:
        tile = replace(tile, epilogue_subtile=1)
    if pinned and "compiler_options" not in pinned and _lacks_registers(tile, problem, target):
        tile = replace(tile, compiler_options=())  # its budget was chosen for the tile without the pins
    return tile


def _lacks_registers(config: GemmConfig, problem: Problem, target: Target) -> bool:
    needed = min(2 * accumulator_registers(problem, config, target) + 32, 255)
    return dict(config.compiler_options).get("maxnreg", 255) < needed


def _fitted(config: GemmConfig, pinned: dict[str, Any], problem: Problem, target: Target) -> GemmConfig:
    """The config with its unpinned fields adjusted until it fits shared memory, if it can."""
    while shared_bytes(problem, config, target) > target.shared_bytes:
        if (
            config.is_persistent
            and "epilogue_subtile" not in pinned
            and config.epilogue_subtile < min(4, config.block_n // 32)
        ):
            config = replace(config, epilogue_subtile=2 * config.epilogue_subtile)
        elif "num_stages" not in pinned and config.num_stages > 2:
            config = replace(config, num_stages=config.num_stages - 1)
        elif "block_k" not in pinned and config.block_k > 32:
            config = replace(config, block_k=config.block_k // 2)
        else:
            break
    return config


def against_config(config: GemmConfig, problem: Problem, target: Target) -> str | None:
    if config.warp_specialized:
        return hopper_choices.against_config(config, problem, target)
    if any([size.bit_count() != 1 for size in (config.block_m, config.block_n, config.num_warps)]):
        return "has a side or warps that are no power of two, which needs warp_specialized=True"
    if (needed := shared_bytes(problem, config, target)) > target.shared_bytes:
        return f"needs {needed:,} bytes of shared memory, and there are {target.shared_bytes:,}"
    if (registers := accumulator_registers(problem, config, target)) > (
        most := _MOST_ACCUMULATORS[config.is_persistent]
    ):
        return f"needs {registers} registers a thread for its sums, and more than {most} spill"
    if _lacks_registers(config, problem, target):
        return f"has too low a maxnreg for {registers} registers of sums"
    if config.num_warps * target.warp_size > 1024:
        return "has more than 1024 threads"
    if config.num_warps > target.max_warps:
        return f"has more warps than {target.name}'s {target.max_warps}"
    if config.is_persistent and max(config.block_m, config.block_n, config.block_k) > _LARGEST_TMA_BLOCK:
        return f"has a side over {_LARGEST_TMA_BLOCK}, the most that TMA moves"
    if problem.dtype.itemsize == 1 and config.block_k < 32:
        return "is shallower than an fp8 matrix instruction's 32"
    along = config.block_k if problem.w is Layout.K_MAJOR else min(config.block_k, config.block_n)
    if problem.is_packed and problem.packing.bits == 4 and along < 32:
        return "is smaller than the 32 values that may share a scale"
    if problem.block_scaled and config.block_k > SCALE_BLOCK.value:
        return f"is deeper than the {SCALE_BLOCK.value} values that share a scale"
    columns = config.block_n // (1 + problem.gated)
    if config.block_m > 1 and columns < 16:
        return "is narrower than a matrix instruction's 16 columns"
    if config.block_m == 1 and config.is_persistent:
        return "has a single row, which is read by pointer"
    if columns < config.epilogue_subtile:
        return "has fewer columns than subtiles"
    return None
