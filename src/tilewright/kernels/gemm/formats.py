"""The formats of packed weights."""

from __future__ import annotations

FP4_VALUES = tuple([sign * magnitude for sign in (1.0, -1.0) for magnitude in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
# Quantiles of the normal distribution, from the QLoRA paper.
NF4_VALUES = (
    *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
    *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
    *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
    *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
)
OUTER_HEADER, OUTER_GROUP = 257, 256  # see PackedWeight.outer_scales
