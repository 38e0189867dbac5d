"""Sets the ambient choices that the native core puts in each key, and reads them back as a Policy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, get_args

from tilewright.core import Policy
from tilewright.core.policy import Mode, Pins
from tilewright.runtime import native

MODES: tuple[Mode, ...] = get_args(Mode)
_BATCH_INVARIANT = len(MODES)  # the switch's position after the modes


def set_switch(mode: Mode, batch_invariant: bool) -> None:
    native.load().set_switch(_BATCH_INVARIANT if batch_invariant else MODES.index(mode), batch_invariant)


def current_pins() -> Pins:
    """Asking does not build the native core: without it there can be no pins."""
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


@cache
def policy_of(ambient: tuple[Any, ...]) -> Policy:
    _, switch, default_dtype, deterministic, tf32, pins = ambient
    # Declining by size would make a row's result depend on its batch.
    mode: Mode = "all" if switch == _BATCH_INVARIANT else MODES[switch]
    return Policy(mode, default_dtype, deterministic, switch == _BATCH_INVARIANT, tf32, pins or ())
