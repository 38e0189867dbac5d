"""The ATen operators that we serve. Importing this package fills the registry."""

from tilewright.operators import (  # noqa: F401
    activations,
    advanced_indexing,
    arithmetic,
    bitwise,
    comparison,
    concatenation,
    copies,
    division,
    embedding,
    fills,
    indexing,
    piecewise_activations,
    power,
    rearrangement,
    rounding,
    selection,
    transcendental,
)
