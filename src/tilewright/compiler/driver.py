"""Triton's driver: which chip a device is, and Triton's own launcher."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from triton.backends import backends
from triton.compiler import CompiledKernel
from triton.runtime import driver

from tilewright import targets
from tilewright.compiler.variant import Variant
from tilewright.targets.detection import warn_of_mixed_triton

PythonLaunch = Callable[[tuple[int, int, int], bytes], None]


class DriverError(RuntimeError):
    """The GPU's driver refused a request."""


def detect(device: torch.device) -> targets.Target:
    """`device` must be the current one."""
    warn_of_mixed_triton()
    return targets.for_chip(_chip(device))


def _chip(device: torch.device) -> targets.Chip:
    # Other vendors call their devices "cuda" too, but they bring a back end of their own.
    if device.type == "cuda" and not torch.version.hip and backends.keys() <= {"nvidia", "amd"}:
        # Asking Triton would have it compile its driver module, which the native launch never needs.
        card: Any = torch.cuda.get_device_properties(device)
        return targets.Chip(
            "cuda",
            card.major * 10 + card.minor,
            device.type,
            cores=card.multi_processor_count,
            warp_size=card.warp_size,
            shared_bytes=card.shared_memory_per_block_optin,
        )
    chip = driver.active.get_current_target()
    properties = driver.active.utils.get_device_properties(device.index)
    return targets.Chip(
        chip.backend,
        chip.arch,
        device.type,
        cores=properties.get("multiprocessor_count") or _num_sms_by_torch(device),
        warp_size=chip.warp_size,
        shared_bytes=properties.get("max_shared_mem") or None,
        vendor="hygon" if hasattr(torch, "__hcu_version__") else None,
    )


def _num_sms_by_torch(device: torch.device) -> int | None:
    properties_of = getattr(torch.get_device_module(device.type), "get_device_properties", lambda index: None)
    return getattr(properties_of(device.index), "multi_processor_count", None) or None


def triton_launcher(variant: Variant, kernel: CompiledKernel) -> PythonLaunch:
    """Loads the kernel on the current device. The result launches it on that device's current stream."""
    try:
        kernel._init_handles()
    except RuntimeError as error:  # Triton gives the driver's message, and no code
        raise (torch.OutOfMemoryError if "out of memory" in str(error) else DriverError)(str(error)) from error

    def launch(grid: tuple[int, int, int], words: bytes) -> None:
        values = variant.unpack(words)
        kernel[grid](*variant.map(lambda _: next(values), lambda constant: constant.value))

    return launch
