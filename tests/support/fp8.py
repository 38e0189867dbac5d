"""A call of each of FP8 training's operators, for the tests that cover every operator."""

import torch

from support import current_device, randn
from support.experts import random_ids
from tilewright.operators.fp8 import functions
from tilewright.operators.fp8.product import PadSlots


def fp8_step():
    x, w = [randn(16, 16, dtype=torch.bfloat16).requires_grad_() for _ in "xw"]
    fnuz = torch.float8_e4m3fn not in current_device().target.gemm.fp8_dtypes
    functions.mlp(x, [(w, None)] * 2, (w, None), "swiglu", fnuz).backward(torch.randn_like(x))
    PadSlots.call(random_ids(6, 2, 3), 3)
