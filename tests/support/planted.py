"""Wrong kernels, for the tests of the tools that must find them."""

from __future__ import annotations

from contextlib import contextmanager

from tilewright.core import REGISTRY, dtypes
from tilewright.core.op import OWN_OPS
from tilewright.kernels.pointwise import Promote, Value
from tilewright.kernels.pointwise.formula import formula
from tilewright.runtime import native


@formula(dtypes.FLOATS, Promote.NONE)
def wrong_above_two(x: Value, y: Value) -> Value:
    """A product, which is a thousandth too large where x is over two."""
    return x * y * (1 + 0.001 * (x > 2))


@contextmanager
def planted(name, planner):
    op = (REGISTRY | OWN_OPS)[name]
    right = op.planner
    object.__setattr__(op, "planner", planner)
    native.load().clear_plans()
    try:
        yield
    finally:
        object.__setattr__(op, "planner", right)
        native.load().clear_plans()
