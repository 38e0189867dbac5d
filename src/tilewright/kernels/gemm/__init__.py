"""The GEMM template: a dense, batched or grouped product, and an epilogue function of it."""

from tilewright.kernels.gemm.config import GemmConfig, as_pins
from tilewright.kernels.gemm.epilogue import PLAIN, Epilogue, affine
from tilewright.kernels.gemm.heuristics.ranking import Ranking, rank
from tilewright.kernels.gemm.matrices import Indexed
from tilewright.kernels.gemm.packed import Packed
from tilewright.kernels.gemm.problem import Grouping, Groups, Layout, Problem, WeightFormat
from tilewright.kernels.gemm.scaled import Scaled
from tilewright.kernels.gemm.scatter import Scatter
from tilewright.kernels.gemm.tiling import launch
