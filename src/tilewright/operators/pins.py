"""Pinned GEMM fields travel through an operator's schema as the text of a dict."""

from __future__ import annotations

import ast
import operator
from typing import Any

import torch


def pins_from_text(pins: str | None) -> dict[str, Any]:
    try:
        return ast.literal_eval(pins) if pins else {}
    except (ValueError, SyntaxError):
        raise TypeError(f"a pin takes a plain Python value, and these are {pins}") from None


def pins_as_text(pins: dict[str, Any]) -> str:
    return repr(_specialised(pins) if torch.compiler.is_compiling() else pins)


def _specialised(value: Any) -> Any:
    """With dynamic shapes torch.compile makes symbols of integers, and a pin must be a constant of the graph."""
    if isinstance(value, dict):
        return {name: _specialised(item) for name, item in value.items()}
    if isinstance(value, (tuple, list)):
        return tuple([_specialised(item) for item in value])
    return operator.index(value) if type(value) is int else value
