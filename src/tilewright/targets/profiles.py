"""The chips that we know by name, and a description of any other."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from tilewright.targets.target import MatrixUnits, PointwiseTiles, ReductionTiles, RowTiles, Target

_FP8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})
_FP8_FNUZ = frozenset({torch.float8_e4m3fnuz, torch.float8_e5m2fnuz})


def _nvidia(arch: int, cores: int, shared_bytes: int) -> Target:
    hopper = arch == 90
    units = MatrixUnits(
        instruction_rows=64 if 90 <= arch < 120 else 16,
        has_tf32=arch >= 80,
        fp8_dtypes=_FP8 if arch >= 89 else frozenset(),
        tiles_agree=hopper,
        measured=hopper,
        compiler_options={"maxnreg": range(24, 256)},
    )
    grid = (2**31 - 1, 65_535, 65_535)
    features: dict[str, Any] = {"dependent_launch": arch >= 90, "has_tma": arch >= 90, "gemm": units}
    return Target(f"sm{arch}", "cuda", arch, "cuda", cores, 32, shared_bytes, grid, **features)


def _amd(arch: str, cores: int, shared_bytes: int = 65_536) -> Target:
    cdna = arch.startswith("gfx9")
    options: dict[str, Any] = {"waves_per_eu": range(9)}
    if cdna:
        options |= {"matrix_instr_nonkdim": (16, 0, 32), "kpack": (1,) if arch == "gfx950" else (1, 2)}
    units = MatrixUnits(
        has_tf32=arch == "gfx942",
        fp8_dtypes={"gfx942": _FP8_FNUZ, "gfx950": _FP8, "gfx1200": _FP8, "gfx1201": _FP8}.get(arch, frozenset()),
        chiplets=8 if arch in ("gfx942", "gfx950") else 1,
        largest_tile=256 * 256 if arch == "gfx950" else 128 * 256 if cdna else 128 * 128,
        compiler_options=options,
    )
    # HIP counts a grid in threads, in 32 bits, and a program may have 1024 of them.
    grid = (2**22 - 1, 65_535, 65_535)
    return Target(arch, "hip", arch, "cuda", cores, 64 if cdna else 32, shared_bytes, grid, gemm=units)


SM90 = _nvidia(90, 132, 232_448)
GFX942 = _amd("gfx942", 304)

# Each architecture has the core count of the first card that is named for it.
_CARDS = {
    ("a100",): _nvidia(80, 108, 166_912),
    ("a40",): _nvidia(86, 84, 101_376),
    ("l40s",): _nvidia(89, 142, 101_376),
    ("h100", "h200"): SM90,
    ("b200",): _nvidia(100, 148, 232_448),
    ("rtx5090",): _nvidia(120, 170, 101_376),
    ("mi210",): _amd("gfx90a", 104),
    ("mi300x", "mi325x"): GFX942,
    ("mi355x", "mi350x"): _amd("gfx950", 256, 163_840),
    ("rx7900xtx",): _amd("gfx1100", 96),
    ("rx9070xt",): _amd("gfx1201", 64),
}
NAMED = {name: target for cards, target in _CARDS.items() for name in (target.name, *cards)}

# The interpreter pays for each program, not for each element, so its tiles are large.
INTERPRETER = Target(
    name="interpreter",
    backend="interpreter",
    arch="cpu",
    device_type="cpu",
    cores=1,
    warp_size=32,
    shared_bytes=SM90.shared_bytes,
    max_grid=SM90.max_grid,
    has_tma=True,
    pointwise=PointwiseTiles(resident_programs=1, vectors_per_thread=32, scalars_per_thread=32),
    reduction=ReductionTiles(vectors_per_thread=16, scalars_per_thread=32),
    rows=RowTiles(small_per_thread=128),
    gemm=MatrixUnits(instruction_rows=64, fp8_dtypes=_FP8 | _FP8_FNUZ),
)


def named(name: str) -> Target:
    """By architecture or card, in any letter case."""
    key = "".join(filter(str.isalnum, name.lower()))
    if key not in NAMED:
        raise ValueError(f"there is no target {name!r}; choose from {', '.join(NAMED)}")
    return NAMED[key]


def describe(
    backend: str, arch: int | str, device_type: str, *, cores: int, warp_size: int, shared_bytes: int
) -> Target:
    """A chip by what its driver reports. An unknown vendor gets modest limits and no vendor's features."""
    if backend == "cuda":
        return _nvidia(int(arch), cores, shared_bytes)
    if backend == "hip":
        return replace(_amd(str(arch), cores, shared_bytes), warp_size=warp_size)
    grid, units = (65_535, 65_535, 65_535), MatrixUnits(has_tf32=False)
    return Target(str(arch), backend, arch, device_type, cores, warp_size, shared_bytes, grid, gemm=units)
