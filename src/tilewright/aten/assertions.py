"""`_assert_async`, with which `multinomial` and compiled programs check a tensor."""

from __future__ import annotations

import torch

from tilewright.core import Decline, Planner, Spec, op
from tilewright.core.dtypes import ALL
from tilewright.kernels.assertion import tilewright_assert
from tilewright.kernels.pointwise.formula import require_dtypes

aten = torch.ops.aten

_LONGEST_MESSAGE = 250  # PyTorch refuses one that is a little longer


@op(aten._assert_async.default, aten._assert_async.msg)
def assert_async(p: Planner, x: Spec, message: str = "") -> None:
    require_dtypes([x], ALL)
    if x.numel != 1 or len(message.encode()) > _LONGEST_MESSAGE:
        raise Decline("the tensor is not one element, or the message is too long")
    if p.policy.mode == "fast":
        raise Decline("PyTorch's kernel is as quick, and each message would need a compile")
    p.launch(tilewright_assert, (1,), x, MESSAGE=message or "the tensor is zero", num_warps=1)
