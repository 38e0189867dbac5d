"""NVIDIA's and AMD's architectures, and the interpreter."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.targets.target import MatrixUnits, PointwiseTiles, ReductionTiles, RowTiles, Target

_FP8 = frozenset({torch.float8_e4m3fn, torch.float8_e5m2})
_FP8_FNUZ = frozenset({torch.float8_e4m3fnuz, torch.float8_e5m2fnuz})
# Of 256 threads, by architecture.
_BLOCKS_PER_SM = {75: 4} | dict.fromkeys((86, 87, 89, 110, 120, 121), 6) | dict.fromkeys((80, 90, 100, 103), 8)


def nvidia(arch: int, num_sms: int, shared_bytes: int) -> Target:
    hopper, asynchronous = arch == 90, 90 <= arch < 120
    units = MatrixUnits(
        instruction_rows=64 if asynchronous else 16,
        has_tf32=arch >= 80,
        fp8_dtypes=_FP8 if arch >= 89 else frozenset(),
        tiles_agree=hopper,
        measured=hopper,
        largest_tile=128 * 256 if asynchronous else 128 * 128,
        roomy_accumulators=None if asynchronous else 64,
        prefers_tma=arch < 120,  # Triton 3.6 makes each TMA load a function call on sm120
        compiler_options={"maxnreg": range(24, 256)},
    )
    grid = (2**31 - 1, 65_535, 65_535)
    features: dict[str, Any] = {"dependent_launch": arch >= 90, "has_tma": arch >= 90, "gemm": units}
    features |= {"has_warpgroups": hopper, "random_blocks": num_sms * _BLOCKS_PER_SM.get(arch, 0)}
    return Target(f"sm{arch}", "cuda", arch, "cuda", num_sms, 32, shared_bytes, grid, "nvidia", **features)


def amd(arch: str, num_sms: int, shared_bytes: int = 65_536) -> Target:
    cdna = arch.startswith("gfx9")
    options: dict[str, Any] = {"waves_per_eu": range(9)}
    if cdna:
        options |= {"matrix_instr_nonkdim": (16, 0, 32), "kpack": (1,) if arch == "gfx950" else (1, 2)}
    units = MatrixUnits(
        has_tf32=arch == "gfx942",
        fp8_dtypes=_FP8_FNUZ if arch == "gfx942" else _FP8 if arch.startswith(("gfx950", "gfx12")) else frozenset(),
        chiplets=8 if arch in ("gfx942", "gfx950") else 1,
        largest_tile=256 * 256 if arch == "gfx950" else 128 * 256 if cdna else 128 * 128,
        compiler_options=options,
    )
    # HIP counts a grid in threads, in 32 bits, and a program may have 1024 of them.
    grid = (2**22 - 1, 65_535, 65_535)
    wave = 64 if cdna else 32
    return Target(arch, "hip", arch, "cuda", num_sms, wave, shared_bytes, grid, "amd", 1024 // wave, gemm=units)


SM90 = nvidia(90, 132, 232_448)
GFX942 = amd("gfx942", 304)

# Each architecture has the SM count of its first card. On RDNA, HIP counts workgroup processors: pairs of CUs.
_CARDS = {
    ("a100",): nvidia(80, 108, 166_912),
    ("a40",): nvidia(86, 84, 101_376),
    ("l40s",): nvidia(89, 142, 101_376),
    ("h100", "h200"): SM90,
    ("b200",): nvidia(100, 148, 232_448),
    ("rtx5090",): nvidia(120, 170, 101_376),
    ("mi210",): amd("gfx90a", 104),
    ("mi300x", "mi325x"): GFX942,
    ("mi355x", "mi350x"): amd("gfx950", 256, 163_840),
    ("rx7900xtx",): amd("gfx1100", 48),
    ("rx9070xt",): amd("gfx1201", 32),
    ("mi455x",): amd("gfx1250", 256, 327_680),
}
# Release 0.1.0 left these names free, so a user's profile may have one, and then keeps it.
_RECENT_CARDS = {
    ("t4",): nvidia(75, 40, 65_536),
    ("b300",): nvidia(103, 148, 232_448),
    ("gb10",): nvidia(121, 48, 101_376),
    ("radeon8060s",): amd("gfx1151", 20),
}
NAMED = {name: target for cards, target in (_CARDS | _RECENT_CARDS).items() for name in (target.name, *cards)}
RECENT_NAMES = {name for name, target in NAMED.items() if target in _RECENT_CARDS.values()}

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
