"""Sets the ambient choices that the native core puts in each key, and reads them back as a Policy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, get_args

import torch

from tilewright.core import Policy
from tilewright.core.policy import Mode, Pins
from tilewright.runtime import native

MODES: tuple[Mode, ...] = get_args(Mode)
_BATCH_INVARIANT = len(MODES)  # the switch's position after the modes
_SCOPE = "tilewright"  # its name in PyTorch's thread-local state; see native/ambient.h

_interned_pins: dict[Pins, Pins] = {}  # a key holds their addresses


def set_switch(mode: Mode, batch_invariant: bool) -> None:
    native.load().set_switch(_BATCH_INVARIANT if batch_invariant else MODES.index(mode), batch_invariant)


def current_pins() -> Pins:
    return (torch._C._is_key_in_tls(_SCOPE) and torch._C._get_obj_in_tls(_SCOPE)) or ()


@contextmanager
def pinned(pins: Pins) -> Iterator[None]:
    """For this thread, and for the backward passes that it starts."""
    outer = current_pins()
    torch._C._stash_obj_in_tls(_SCOPE, _interned_pins.setdefault(pins, pins) or None)
    try:
        yield
    finally:
        torch._C._stash_obj_in_tls(_SCOPE, outer or None)


@cache
def policy_of(ambient: tuple[Any, ...]) -> Policy:
    _, switch, default_dtype, deterministic, tf32, pins = ambient
    # Declining by size would make a row's result depend on its batch.
    mode = "all" if switch == _BATCH_INVARIANT else MODES[switch]
    return Policy(mode, default_dtype, deterministic, switch == _BATCH_INVARIANT, tf32, pins or ())
