"""Hardware as data. Nothing here needs a GPU."""

from tilewright.targets.profiles import GFX942, INTERPRETER, NAMED, SM90, describe, named
from tilewright.targets.target import PointwiseTiles, ReductionTiles, RowTiles, Target

__all__ = [
    "GFX942",
    "INTERPRETER",
    "NAMED",
    "SM90",
    "PointwiseTiles",
    "ReductionTiles",
    "RowTiles",
    "Target",
    "describe",
    "named",
]
