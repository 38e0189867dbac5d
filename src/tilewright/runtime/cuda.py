"""Loads binaries with the CUDA driver, for the native module to launch."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch

from tilewright.compiler.driver import DriverError
from tilewright.compiler.variant import Variant
from tilewright.runtime import native

_DEFAULT_SHARED_BYTES = 48 * 1024
_MAX_DYNAMIC_SHARED_BYTES = 8  # a CUfunction_attribute
_OUT_OF_MEMORY = 2  # a CUresult
_GRAPHS_TAKE_DEPENDENT_LAUNCH = 12_030  # a driver version
# The driver's codes for float64, bfloat16 and flushed float32, which PTX numbers in another order.
_TENSOR_MAP_DTYPES = {9: 8, 10: 9, 8: 10}
_TENSOR_MAP_TF32 = 11


class CudaDriver:
    def __init__(self, driver: ctypes.CDLL, streams: ctypes.CDLL) -> None:
        self._driver, self._streams = driver, streams
        version = c_int()
        self._call("cuDriverGetVersion", byref(version))
        self._version = version.value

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
        handles, maps = (device.value, context.value, function.value), list(_tensor_maps(kernel, variant))
        return native.load().cuda_launcher(self._address_of, self._version, *handles, threads, shared, dependent, maps)

    def _address_of(self, name: str) -> int | None:
        return ctypes.cast(getattr(self._driver if name.startswith("cu") else self._streams, name), c_void_p).value

    def _call(self, name: str, *args: Any) -> None:
        if error := getattr(self._driver, name)(*args):
            text = c_char_p()
            self._driver.cuGetErrorString(error, byref(text))
            kind = torch.OutOfMemoryError if error == _OUT_OF_MEMORY else DriverError
            raise kind(f"{name} failed: {(text.value or b'unknown error').decode()}")


def _tensor_maps(kernel: Any, variant: Variant) -> Iterator[dict[str, Any]]:
    """Triton's layout of each descriptor, with what else native/tensor_map.h needs."""
    layouts, word = iter(getattr(kernel.metadata, "tensordesc_meta", None) or ()), 0
    for argument in variant.arguments:
        if argument.block:
            layout = next(layouts)
            dtype = _TENSOR_MAP_DTYPES.get(layout["elem_type"], layout["elem_type"])
            yield layout | {"word": word, "dtype": _TENSOR_MAP_TF32 if argument.rounds_to_tf32 else dtype}
        word += argument.word_count


@cache
def system_driver() -> CudaDriver:
    torch_cuda = Path(torch.__file__).parent / "lib" / "libtorch_cuda.so"
    return CudaDriver(ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(str(torch_cuda)))


def can_launch(kernel: Any) -> bool:
    """Clusters, cooperative grids and scratch memory are left to Triton's launcher."""
    metadata = kernel.metadata
    extras = ("global_scratch_size", "profile_scratch_size", "launch_cooperative_grid")
    return metadata.num_ctas == 1 and not any(getattr(metadata, name, None) for name in extras)
