"""Tells Gluon's classes by name, since importing Gluon takes a while and most users never do."""

from __future__ import annotations

from typing import Any

_PACKAGE = "triton.experimental.gluon."
_layouts: dict[str, Any] = {}


def is_kernel(kind: type) -> bool:
    return _is_gluons(kind) and kind.__name__ == "GluonJITFunction"


def is_descriptor(kind: type) -> bool:
    return _is_gluons(kind) and kind.__name__ == "TensorDescriptor"


def is_layout(kind: type) -> bool:
    return _is_gluons(kind) and kind.__name__.endswith("Layout")


def interned(layout: Any) -> Any:
    """One object for all equal layouts: a binary's key holds a constant's identity, and launch code builds new ones."""
    return _layouts.setdefault(repr(layout), layout)


def _is_gluons(kind: type) -> bool:
    return kind.__module__.startswith(_PACKAGE)
