"""The kernels of stream compaction. The calls' sizes do not depend on the data, or can be told in advance."""

from __future__ import annotations

import torch

from aten_cases import Maker, case


@case
def masked_scatter_and_its_backward(make: Maker) -> None:
    x, mask = make(37, 301), make(37, 1, dtype=torch.bool)
    x.masked_scatter_(mask, make(37 * 301))
    torch.ops.aten.masked_scatter_backward(x, mask, [37 * 301])


@case
def nonzero(make: Maker) -> None:
    torch.nonzero_static(make(3, 37, 101), size=5000)


@case
def repeat_interleave(make: Maker) -> None:
    repeats = make.ids(4, 2051)
    torch.repeat_interleave(repeats, output_size=3001 if repeats.is_meta else sum(repeats.tolist()))
