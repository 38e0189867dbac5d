"""Random operators."""

from __future__ import annotations

import torch

from aten_cases import Maker, case


@case
def random_numbers(new: Maker) -> object:
    return (
        new(37, 131).normal_(),
        new(37, 131, dtype=torch.float32)[:, ::2].exponential_(),
        new.ids(2, 1031).random_(2**40),
        new(5, 67).bernoulli_(new(67)),
        [torch.native_dropout(new(37, width), 0.1, True) for width in (131, 136)],
        torch.multinomial(new(3, 1031, dtype=torch.float32), 1),
    )
