"""A product on random tensors laid out as a Problem says, which runs under any config and checks its result."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from tilewright.core import Planner, Policy, Spec
from tilewright.core.dtypes import FP8
from tilewright.core.spec import ALIGNMENT, spec_of
from tilewright.kernels import gemm
from tilewright.kernels.gemm import Layout, Problem, activations
from tilewright.kernels.gemm.matrices import in_vectors, layout_of
from tilewright.operators.activations import plain_activation
from tilewright.operators.library import Operator
from tilewright.targets import Target
from tilewright.tuning.timing import Timed

aten = torch.ops.aten
_CHECKED_AT_ONCE = 2**24  # elements


class ScratchProduct:
    """A gated product gets SwiGLU, and any other no epilogue."""

    def __init__(self, problem: Problem, target: Target, device: torch.device) -> None:
        self._problem = problem
        generator = torch.Generator(device).manual_seed(0)
        self._x = _operand(problem, problem.m, problem.x, generator)
        self._w = _operand(problem, problem.n, problem.w, generator)
        halves = self._w.chunk(2, 1)
        apart = problem.gated and all([layout_of(spec_of(half)) is problem.w for half in halves])
        self._weights = list(halves) if apart else [self._w]
        shape = (problem.batch, problem.m, problem.n // (1 + problem.gated))
        self._out = _empty(shape, problem.out_dtype, device, lambda out: in_vectors(out) == problem.out_aligned)
        p = Planner(target, Policy(), tensor_count=0)
        _plan(p, spec_of(self._x), tuple(map(spec_of, self._weights)), spec_of(self._out), problem.low_precision)
        if p.problems != [problem]:
            raise ValueError("scratch tensors cannot stand for this kind of product")
        self._expected = self._reference()
        self._operator = _operator()

    def run(self) -> None:
        """With the config that this thread has pinned."""
        self._operator(self._x, self._weights, self._out, self._problem.low_precision)

    def is_right(self) -> bool:
        self._out.fill_(torch.nan)
        self.run()
        tolerance = torch.finfo(self._out.dtype).eps + _summing_error(self._problem)
        pieces = (x.reshape(-1).split(_CHECKED_AT_ONCE) for x in (self._out, self._expected))
        return all([torch.allclose(ours.to(exact.dtype), exact, tolerance, tolerance) for ours, exact in zip(*pieces)])

    @contextmanager
    def stock(self) -> Iterator[Timed | None]:
        """PyTorch's product of the same operands, if it has one. It is called as ours is, so host times compare."""
        problem, x, w = self._problem, self._x, self._w.mT
        if problem.batch == 1:
            x, w = x[0], w[0]
        multiply: Timed | None = None
        if problem.dtype in FP8:
            one = torch.ones((), device=x.device)
            multiply = partial(
                aten._scaled_mm.default, x, w, one, one, None, None, problem.out_dtype, problem.low_precision
            )
        elif problem.dtype is problem.out_dtype:
            multiply = partial(aten.mm.default if problem.batch == 1 else aten.bmm.default, x, w)
        with _float32_products("tf32" if problem.low_precision else "ieee"):
            if multiply is None or not _runs(multiply):
                yield None
            else:
                yield (lambda: plain_activation(multiply(), "swiglu", False)) if problem.gated else multiply  # type: ignore[arg-type]

    def _reference(self) -> torch.Tensor:
        exact = torch.float64 if self._problem.dtype.itemsize >= 4 else torch.float32
        with _float32_products("ieee"):
            product = self._x.to(exact) @ self._w.to(exact).mT
        return plain_activation(product, "swiglu" if self._problem.gated else None, interleaved=len(self._weights) == 1)


def _operand(problem: Problem, lines: int, layout: Layout, generator: torch.Generator) -> torch.Tensor:
    """[batch, lines, K], scaled so that the results are near 1."""
    batch, k, vector = problem.batch, problem.k, ALIGNMENT // problem.dtype.itemsize
    # A Problem does not say which way an unaligned operand runs, but an odd side is the likely cause.
    along_lines = layout is Layout.LINE_MAJOR or (layout is Layout.UNALIGNED and k % vector == 0 and lines % vector > 0)
    matrix = _empty((batch, lines, k), problem.dtype, generator.device, lambda x: layout_of(x) is layout, along_lines)
    return matrix.copy_(torch.randn(matrix.shape, generator=generator, device=generator.device).mul_(k**-0.25))


def _empty(
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    suits: Callable[[Spec], bool],
    transposed: bool = False,
) -> torch.Tensor:
    """Dense, and one element off alignment if that is what suits."""
    batch, rows, columns = shape
    memory = torch.empty(batch * rows * columns + 1, dtype=dtype, device=device)
    for elements in (memory[:-1], memory[1:]):
        tensor = elements.view(batch, columns, rows).mT if transposed else elements.view(shape)
        if suits(spec_of(tensor)):
            return tensor
    raise ValueError("no tensor of its sizes has its layout")


def _summing_error(problem: Problem) -> float:
    """A generous bound for results near 1. Matrix units truncate, so part of it grows with K."""
    if problem.dtype is torch.float64:
        error = 1e-10
    elif problem.dtype in FP8:
        error = 1e-2 + problem.k * 1e-5 * problem.low_precision
    else:
        error = (1e-2 if problem.low_precision else 1e-4) + problem.k * 1e-8
    return 4 * error if problem.gated else error


def _runs(call: Timed) -> bool:
    try:
        call()
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, ValueError):
        return False
    return True


@contextmanager
def _float32_products(precision: str) -> Iterator[None]:
    settings = torch.backends.cuda.matmul
    before, settings.fp32_precision = settings.fp32_precision, precision
    try:
        yield
    finally:
        settings.fp32_precision = before


@cache
def _operator() -> Any:
    schema = "(Tensor x, Tensor[] weights, Tensor(a!) out, bool low_precision) -> ()"
    return Operator("scratch_product", schema, _plan, lambda *args: None, multiplies_matrices=True).overload


def _plan(p: Planner, x: Spec, weights: tuple[Spec, ...], out: Spec, low_precision: bool) -> None:
    # Fast mode must not decline what is being timed, and the precision is the problem's and not this process's.
    p.policy = Policy("all", pins=p.policy.pins)
    gated = len(weights) * weights[0].shape[1] > out.shape[2]
    epilogue = gemm.Epilogue(gemm.affine, ([],) * 4, activations.swiglu) if gated else gemm.PLAIN
    gemm.launch(p, [out], x, weights, epilogue, fast_accumulation=low_precision)
