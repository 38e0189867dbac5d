"""The random template: an operator is a source of numbers, and a formula of one such number and its inputs."""

from tilewright.kernels.random.planning import Distribution, dropout, fill, fill_by_quads, matches_pytorch
