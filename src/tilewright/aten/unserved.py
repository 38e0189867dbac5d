"""Operators that sum floats but have no kernel here. Batch-invariant mode intercepts them, only to warn."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, NoReturn

import torch

from tilewright.core import Decline, Op
from tilewright.core.op import is_composite

_NAMES = (
    *("dot.default", "vdot.default", "addbmm.default", "_addmm_activation.default", "_scaled_mm_v2.default"),
    *("mm.dtype", "bmm.dtype", "addmm.dtype", "baddbmm.dtype", "convolution.default"),
)


def _decline(*_: Any) -> NoReturn:
    raise Decline("Tilewright has no kernel for it")


_OVERLOADS = [attrgetter(name)(torch.ops.aten) for name in _NAMES]
WATCHED = [Op(overload, _decline, accumulates=True) for overload in _OVERLOADS if not is_composite(overload)]
