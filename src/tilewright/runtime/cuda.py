"""Loads binaries with the CUDA driver, for the native core to launch."""

from __future__ import annotations

import ctypes
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tilewright.compiler.variant import Variant
from tilewright.runtime import native

_DEFAULT_SHARED_BYTES = 48 * 1024
_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_GRAPHS_TAKE_DEPENDENT_LAUNCH = 12_030  # a driver version
# The driver's codes for float64, bfloat16 and flushed float32, which PTX numbers in another order.
_TENSOR_MAP_DTYPES = {9: 8, 10: 9, 8: 10}


class CudaDriver:
    def __init__(self, driver: ctypes.CDLL, streams: ctypes.CDLL) -> None:
        self._driver = driver
        version = c_int()
        self._call("cuDriverGetVersion", byref(version))
        self._version = version.value
        functions = (
            driver.cuLaunchKernelEx,
            driver.cuCtxGetCurrent,
            driver.cuCtxSetCurrent,
            driver.cuGetErrorString,
            streams.aoti_torch_get_current_cuda_stream,
            driver.cuTensorMapEncodeTiled,
        )
        self._entry_points = tuple(ctypes.cast(function, c_void_p).value for function in functions)

    def launcher(self, kernel: Any, variant: Variant, device_index: int, warp_size: int) -> Any:
        """The module stays loaded for the life of the process, since a captured graph may refer to it."""
        device, context, module, function = c_int(), c_void_p(), c_void_p(), c_void_p()
        shared = kernel.metadata.shared
        self._call("cuDeviceGet", byref(device), device_index)
        self._call("cuDevicePrimaryCtxRetain", byref(context), device)
        self._call("cuCtxPushCurrent_v2", context)
        try:
            self._call("cuModuleLoadData", byref(module), kernel.asm["cubin"])
            self._call("cuModuleGetFunction", byref(function), module, kernel.name.encode())
            if shared > _DEFAULT_SHARED_BYTES:
                self._call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED_BYTES, shared)
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))
        threads = kernel.metadata.num_warps * warp_size
        dependent = kernel.metadata.launch_pdl and self._version >= _GRAPHS_TAKE_DEPENDENT_LAUNCH
        return native.load().cuda_launcher(
            self._entry_points, context.value, function.value, threads, shared, dependent, _tensor_maps(kernel, variant)
        )

    def _call(self, name: str, *args: Any) -> None:
        if error := getattr(self._driver, name)(*args):
            text = c_char_p(b"unknown error")
            self._driver.cuGetErrorString(error, byref(text))
            raise RuntimeError(f"{name} failed: {(text.value or b'unknown error').decode()}")


def _tensor_maps(kernel: Any, variant: Variant) -> list[tuple[Any, ...]]:
    """Each descriptor's format, as native/tensor_map.h has it."""
    formats, word = [], 0
    wanted = iter(getattr(kernel.metadata, "tensordesc_meta", None) or ())
    for argument in variant.arguments:
        if argument.block:
            layout = next(wanted)
            dtype = _TENSOR_MAP_DTYPES.get(layout["elem_type"], layout["elem_type"])
            formats.append((word, dtype, layout["elem_size"], layout["swizzle"], layout["block_size"]))
        word += argument.word_count
    return formats


@cache
def system_driver() -> CudaDriver:
    torch_cuda = Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"
    return CudaDriver(ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(str(torch_cuda)))


def can_launch(kernel: Any) -> bool:
    """Clusters, cooperative grids and scratch memory are left to Triton's launcher."""
    metadata = kernel.metadata
    extras = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid")
    return metadata.num_ctas == 1 and not any(getattr(metadata, name, None) for name in extras)
