"""The other vendors, with the limits that FlagGems and FlagTree give them. None has been run on hardware."""

from __future__ import annotations

from typing import Any

import torch

from tilewright.targets.target import MatrixUnits, PointwiseTiles, Target

_USUAL_WARPS = ((1, 4), (2048, 8), (4096, 16))
_SUNRISE_WARPS = ((1, 4), (1024, 8), (2048, 16), (4096, 32))
_NO_FP64 = frozenset({torch.float64})
_NO_64_BITS = _NO_FP64 | {torch.int64, torch.uint64}
# Stand-ins for planning without the device, which reports its own.
_SMS, _WARP_SIZE, _SHARED_BYTES = 32, 32, 65_536


def _vendor(
    name: str,
    backend: str,
    device_type: str,
    max_tile: int = 512,
    max_grid: tuple[int, int, int] = (65_536, 65_536, 65_536),
    tile_warps: tuple[tuple[int, int], ...] = _USUAL_WARPS,
    transposes: bool = True,
    **limits: Any,
) -> Target:
    limits["pointwise"] = PointwiseTiles(tile_warps=tile_warps, transposes=transposes).within(max_tile)
    limits["gemm"] = MatrixUnits(has_tf32=False)
    return Target(name, backend, name, device_type, _SMS, _WARP_SIZE, _SHARED_BYTES, max_grid, name, **limits)


UNKNOWN = _vendor("unknown", "unknown", "privateuseone")
VENDORS = {
    target.name: target
    for target in [
        _vendor("metax", "maca", "cuda", 2048, max_warps=16),
        _vendor("hygon", "hip", "cuda", 2048, max_warps=16),
        _vendor(
            "cambricon",
            "mlu",
            "mlu",
            8192,
            (_SMS, 1, 1),
            ((1, 1),),
            grid_follows_cores=True,
            missing_dtypes=_NO_FP64,
        ),
        _vendor("moorethreads", "musa", "musa", 512, (2**31 - 1, 2**31 - 1, 2**31 - 1), missing_dtypes=_NO_FP64),
        _vendor("kunlunxin", "xpu", "cuda", transposes=False, missing_dtypes=_NO_FP64),
        _vendor("ascend", "npu", "npu", 512, (48, 1, 1), missing_dtypes=_NO_FP64),
        _vendor("tsingmicro", "txda", "txda", 4096, (16, 16, 16), ((1, 1),), max_warps=1, missing_dtypes=_NO_64_BITS),
        _vendor("enflame", "gcu", "gcu", 4096, (12, 1, 1), ((1, 4),), max_warps=4, missing_dtypes=_NO_64_BITS),
        _vendor("sunrise", "tang", "ptpu", tile_warps=_SUNRISE_WARPS, missing_dtypes=_NO_64_BITS | {torch.bfloat16}),
        UNKNOWN,
    ]
}
