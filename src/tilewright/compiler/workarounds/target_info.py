"""Makes `tl.target_info` answer for the chip that a kernel is built for. Triton asks the GPU that is here."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from triton.backends.compiler import GPUTarget
from triton.language import target_info


class _Driver:
    def __init__(self, target: GPUTarget | None) -> None:
        self._target = target
        self._thread = threading.get_ident()
        self.real = target_info.driver

    @property
    def active(self) -> Any:
        return self if threading.get_ident() == self._thread else self.real.active

    def get_current_target(self) -> GPUTarget | None:
        return self._target


@contextmanager
def answering_for(target: GPUTarget | None) -> Iterator[None]:
    """None is the interpreter. The caller holds LANGUAGE_LOCK."""
    target_info.driver = driver = _Driver(target)
    try:
        yield
    finally:
        target_info.driver = driver.real
