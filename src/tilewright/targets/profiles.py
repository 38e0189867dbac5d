"""The chips that we know by name, and a description of any other."""

from __future__ import annotations

from dataclasses import replace

from tilewright.targets.target import PointwiseTiles, ReductionTiles, RowTiles, Target

SM90 = Target(
    name="sm90",
    backend="cuda",
    arch=90,
    device_type="cuda",
    cores=132,
    warp_size=32,
    shared_bytes=232_448,
    max_grid=(2**31 - 1, 65_535, 65_535),
    dependent_launch=True,
)

GFX942 = Target(
    name="gfx942",
    backend="hip",
    arch="gfx942",
    device_type="cuda",
    cores=304,
    warp_size=64,
    shared_bytes=65_536,
    # HIP counts a grid in threads, in 32 bits, and a program may have 1024 of them.
    max_grid=(2**22 - 1, 65_535, 65_535),
)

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
    pointwise=PointwiseTiles(resident_programs=1, vectors_per_thread=32, scalars_per_thread=32),
    reduction=ReductionTiles(vectors_per_thread=16, scalars_per_thread=32),
    rows=RowTiles(small_per_thread=128),
)

_FAMILIES = {target.backend: target for target in (SM90, GFX942)}
_UNKNOWN_VENDOR = replace(SM90, max_grid=(65_535, 65_535, 65_535))


def describe(
    backend: str, arch: int | str, device_type: str, *, cores: int, warp_size: int, shared_bytes: int
) -> Target:
    """A chip by what its driver reports, with the rest taken from the known chip of its back end."""
    return replace(
        _FAMILIES.get(backend, _UNKNOWN_VENDOR),
        name=f"sm{arch}" if backend == "cuda" else str(arch),
        backend=backend,
        arch=arch,
        device_type=device_type,
        cores=cores,
        warp_size=warp_size,
        shared_bytes=shared_bytes,
        dependent_launch=backend == "cuda" and int(arch) >= 90,
    )
