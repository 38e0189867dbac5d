"""Sets the ambient choices that the native module puts in each key, and reads them back as a Policy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch

from tilewright.core import Policy
from tilewright.core.policy import MODES, Mode, Pins
from tilewright.runtime import native

_BATCH_INVARIANT = len(MODES)  # the switch's position after the modes
_NO_FP16_SPLIT_K, _NO_BF16_SPLIT_K = 16, 32  # flags that native/ambient.h adds to the position


def set_switch(mode: Mode, batch_invariant: bool) -> None:
    native.load().set_switch(_BATCH_INVARIANT if batch_invariant else MODES.index(mode), batch_invariant)


def current_pins() -> Pins:
    """Asking does not build the native module: without it there can be no pins."""
    return (native.is_loaded() and native.load().scope()) or ()


@contextmanager
def pinned(pins: Pins) -> Iterator[None]:
    """For this thread, and for the backward passes that it starts."""
    outer = current_pins()
    native.load().set_scope(pins or None)
    try:
        yield
    finally:
        native.load().set_scope(outer or None)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """It is slow to set up each new length. Only the thread that turns it off restores it."""
    flags = torch.backends.cuda
    if turns_off := flags.cudnn_sdp_enabled() and flags.math_sdp_enabled():
        flags.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        if turns_off:
            flags.enable_cudnn_sdp(True)


def current_policy(mode: Mode, batch_invariant: bool) -> Policy:
    """The policy that a call would have now, for planning without one."""
    matmul = torch.backends.cuda.matmul
    return Policy(
        mode="all" if batch_invariant else mode,
        default_dtype=torch.get_default_dtype(),
        deterministic=torch.are_deterministic_algorithms_enabled(),
        batch_invariant=batch_invariant,
        tf32=matmul.fp32_precision == "tf32",
        pins=current_pins(),
        fp16_split_k=matmul.allow_fp16_reduced_precision_reduction_split_k,
        bf16_split_k=matmul.allow_bf16_reduced_precision_reduction_split_k,
    )


@cache
def policy_of(ambient: tuple[Any, ...]) -> Policy:
    _, switch, default_dtype, deterministic, tf32, pins = ambient
    allows_split_k = not switch & _NO_FP16_SPLIT_K, not switch & _NO_BF16_SPLIT_K
    switch &= ~(_NO_FP16_SPLIT_K | _NO_BF16_SPLIT_K)
    # Declining by size would make a row's result depend on its batch.
    mode: Mode = "all" if switch == _BATCH_INVARIANT else MODES[switch]
    return Policy(mode, default_dtype, deterministic, switch == _BATCH_INVARIANT, tf32, pins or (), *allows_split_k)
