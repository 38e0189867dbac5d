"""Convolution, its transpose and their gradients."""

from __future__ import annotations

import torch

from fuzzing.draw import Draw
from fuzzing.rules import Arguments, rule


@rule("convolution", "convolution_backward")
def _convolution(d: Draw) -> Arguments:
    d.dtypes, d.values = (torch.bfloat16, torch.float32, torch.float16, torch.float64), ("normal", "ties")
    rank, transposed = d.pick("rank", (2, 2, 1, 3), costly=True), d.pick("transposed", (0, 0, 1), costly=True)
    groups, inputs, outputs = d.pick("channels", ((1, 8, 16), (1, 3, 5), (2, 4, 8), (8, 1, 1), (3, 1, 1)), costly=True)

    def each(name: str, *options: int, costly: bool = True) -> list[int]:
        return [d.pick(f"{name} {axis}", options, costly=costly, usually=0.3) for axis in range(rank)]

    taps, stride, dilation = each("taps", 3, 1, 2), each("stride", 1, 2), each("dilation", 1, 1, 2)
    padding, extra = each("padding", 1, 0, 2, costly=False), each("extra", 0, 1, costly=False)
    sides = [4 + d.size(f"side {axis}", (d.elements / 16) ** (1 / rank), least=1) for axis in range(rank)]
    sizes = (inputs * groups, outputs) if transposed else (outputs * groups, inputs)
    x = d.view("input", (d.size("batch", 3, least=1), inputs * groups, *sides))
    given: Arguments = {"input": x, "weight": d.view("weight", (*sizes, *taps))}
    given |= {"bias": d.view("bias", (outputs * groups,)) if d.pick("biased", (True, False), costly=True) else None}
    extra = [more * transposed * (step > 1) for more, step in zip(extra, stride)]
    options: Arguments = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": extra}
    options |= {"transposed": bool(transposed), "groups": groups}
    if d.pair.family == "convolution":
        return given | options
    grad = d.view("grad_output", torch.convolution(**given, **options).shape)
    mask = d.pick("wanted", ([True, True, True], [False, True, False], [True, False, False]), costly=True)
    return given | options | {"grad_output": grad, "bias_sizes": [outputs * groups], "output_mask": mask}
