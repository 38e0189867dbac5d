"""Operators that have no kernel here. The switch can intercept them, only to count their calls or to warn."""

from __future__ import annotations

from functools import cache
from typing import Any, NoReturn

import torch

from tilewright.compat import OpOverload, aten_overload_names, dispatch_key_for_device, has_kernel_for_key
from tilewright.core import REGISTRY, Decline, Op
from tilewright.core.op import is_view

_SUMS = ("addbmm", "addbmm.out", "addbmm_")
# These have a kernel for each device, which allocates, reads metadata, or copies one element to the host.
_NO_COMPUTATION = {
    *("empty", "empty_strided", "_empty_affine_quantized", "_empty_per_channel_affine_quantized"),
    *("_efficientzerotensor", "_pin_memory", "_resize_output_", "record_stream", "_local_scalar_dense"),
    *("is_pinned", "is_set_to", "_fused_sdp_choice", "_use_cudnn_ctc_loss", "_use_miopen_ctc_loss"),
}


def unserved_sums(device_type: str) -> list[Op]:
    """Those that batch-invariant mode warns of."""
    return [op for name in _SUMS if name not in REGISTRY and (op := _stand_in(name)).runs_on(device_type)]


@cache
def unserved_kernels(device_type: str) -> list[Op]:
    """Those that compute with a kernel for this type of device. Any other overload only calls these, or ours."""
    key = dispatch_key_for_device(device_type)
    names = aten_overload_names()
    with_kernel = [name for name in names if name not in REGISTRY and has_kernel_for_key(f"aten::{name}", key)]
    return [_stand_in(name) for name in with_kernel if _computes(name)]


def is_unserved(op: Op) -> bool:
    return op.planner is _decline


def _computes(name: str) -> bool:
    return not is_view(_overload(name)) and name.partition(".")[0] not in _NO_COMPUTATION


def _overload(name: str) -> OpOverload:
    packet, _, form = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), form or "default")


def _stand_in(name: str) -> Op:
    return Op(_overload(name), _decline, accumulates=name in _SUMS)


def _decline(*_: Any) -> NoReturn:
    raise Decline("Tilewright has no kernel for it")
