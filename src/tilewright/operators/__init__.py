"""The ATen operators that we serve. Importing this package fills the registry."""

from tilewright.operators import (  # noqa: F401
    activations,
    arithmetic,
    bitwise,
    comparison,
    copies,
    division,
    fills,
    piecewise_activations,
    power,
    rounding,
    scans,
    selection,
    sorting,
    topk,
    transcendental,
)
