"""The GEMM template: a dense, batched or grouped product, and an epilogue function of it."""

from tilewright.templates.gemm.config import GemmConfig, as_pins
from tilewright.templates.gemm.epilogue import PLAIN, Epilogue, affine
from tilewright.templates.gemm.matrices import Indexed
from tilewright.templates.gemm.packed import Packed
from tilewright.templates.gemm.problem import Grouping, Layout, Packing, Problem
from tilewright.templates.gemm.ranking import Ranking, rank
from tilewright.templates.gemm.scatter import Scatter
from tilewright.templates.gemm.schedule import Groups
from tilewright.templates.gemm.tiling import launch

__all__ = [
    "PLAIN",
    "Epilogue",
    "GemmConfig",
    "Grouping",
    "Groups",
    "Indexed",
    "Layout",
    "Packed",
    "Packing",
    "Problem",
    "Ranking",
    "Scatter",
    "affine",
    "as_pins",
    "launch",
    "rank",
]
