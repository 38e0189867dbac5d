"""The GEMM template: a product, and an epilogue function of it."""

from tilewright.templates.gemm.config import GemmConfig, as_pins
from tilewright.templates.gemm.epilogue import Epilogue, affine
from tilewright.templates.gemm.problem import Layout, Problem
from tilewright.templates.gemm.ranking import Ranking, rank
from tilewright.templates.gemm.tiling import launch

__all__ = ["Epilogue", "GemmConfig", "Layout", "Problem", "Ranking", "affine", "as_pins", "launch", "rank"]
