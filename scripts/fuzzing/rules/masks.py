"""Arguments of the operators that take masks and counts."""

from __future__ import annotations

import torch
from torch import Size

from fuzzing.draw import Draw
from fuzzing.rules import Arguments, rule


@rule("nonzero_static")
def _nonzero_static(d: Draw) -> Arguments:
    return {"size": d.size("rows", d.elements), "fill_value": d.pick("fill value", (-1, 7))}


@rule("masked_scatter", "masked_scatter_backward")
def _masked_scatter(d: Draw) -> Arguments:
    """The source is large enough for any mask, since a short one would trip a device-side assertion."""
    shape = d.shape()
    mask = d.view("mask", d.pick("mask's shape", (shape, shape[-1:], (*shape[:-1], 1)[: len(shape)])), torch.bool)
    source = Size(d.pick("source's shape", (shape, [shape.numel() + 3])))
    return {"self": shape, "grad_output": shape, "mask": mask, "source": source, "sizes": list(source)}


@rule("repeat_interleave")
def _repeat_interleave(d: Draw) -> Arguments:
    repeats = d.indices("repeats", [d.size("runs", d.elements / 4)], 0, d.pick("longest", (4, 1, 20)))
    return {"repeats": repeats, "output_size": d.pick("output size", (None, int(repeats.sum())))}
