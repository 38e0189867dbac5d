"""The ATen operators that we serve. Importing this package fills the registry."""

from tilewright.operators import (  # noqa: F401
    activations,
    arithmetic,
    bitwise,
    comparison,
    copies,
    division,
    extremes,
    fills,
    foreach,
    group_norm,
    losses,
    norms,
    piecewise_activations,
    power,
    rounding,
    selection,
    softmax,
    statistics,
    sums,
    transcendental,
)
