"""Makes `tl.target_info` answer for the chip that a kernel is built for. Triton would ask the local GPU."""

from __future__ import annotations

import threading
from typing import Any
from unittest import mock

from triton.backends.compiler import GPUTarget
from triton.language import target_info


class _Driver:
    def __init__(self, target: GPUTarget | None) -> None:
        self._target = target
        self._thread = threading.get_ident()
        self._real = target_info.driver

    @property
    def active(self) -> Any:
        return self if threading.get_ident() == self._thread else self._real.active

    def get_current_target(self) -> GPUTarget | None:
        return self._target


def answering_for(target: GPUTarget | None) -> Any:
    """A context manager, whose caller holds LANGUAGE_LOCK. None stands for the interpreter."""
    return mock.patch.object(target_info, "driver", _Driver(target))
