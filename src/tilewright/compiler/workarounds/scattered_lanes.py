"""Refuses a kernel that an older Triton would compile to a wrong answer.

Triton 3.6 assumes that the lanes of one reduction differ in a contiguous run of lane-id bits. After a reshape they may
not, and it then counts some lanes twice and others never. Triton 3.9 is right.
"""

from __future__ import annotations

import json
import re

import triton

_IS_AFFECTED = tuple(map(int, triton.__version__.split(".")[:2])) < (3, 9)
_LAYOUT = re.compile(r"^(#linear\d*) = .*lane = (\[.*?\]\]), warp", re.MULTILINE)
_REDUCTION = re.compile(r'"tt\.reduce"\(.*?axis = (\d).*?\}\) : \(tensor<([^\n]*?)>[,)]\s', re.DOTALL)


def refuse_scattered_lanes(name: str, ttgir: str) -> None:
    if _IS_AFFECTED and has_scattered_lanes(ttgir):
        raise RuntimeError(
            f"{name} reduces over lanes that are not neighbours, which Triton {triton.__version__} gets wrong"
        )


def has_scattered_lanes(ttgir: str) -> bool:
    """Only a linear layout can have them."""
    layouts = dict(_LAYOUT.findall(ttgir))
    for axis, operand in _REDUCTION.findall(ttgir) if layouts else ():
        if layout := re.search(r"#linear\d*", operand):
            steps = json.loads(layouts[layout[0]])  # for each bit of a lane id, along each dimension
            dimensions = list(range(len(steps[0])))
            for sliced in reversed(re.findall(r"dim = (\d)", operand)):
                del dimensions[int(sliced)]
            bits = "".join(["1" if step[dimensions[int(axis)]] else "0" for step in steps])
            if "0" in bits.strip("0"):
                return True
    return False
