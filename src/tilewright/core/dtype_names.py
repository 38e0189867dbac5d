"""Dtypes by the names that people give them."""

from __future__ import annotations

import torch

_ALIASES = {
    torch.float16: "fp16 f16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32 f32 single tf32",
    torch.float64: "fp64 f64",
    torch.float8_e4m3fn: "fp8 f8 float8 e4m3 e4m3fn fp8e4m3",
    torch.float8_e5m2: "bf8 e5m2 fp8e5m2",
    torch.float8_e4m3fnuz: "e4m3fnuz",
    torch.float8_e5m2fnuz: "e5m2fnuz",
    torch.uint8: "u8",
    torch.int8: "i8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}
_DTYPES = {
    **{name.replace("_", ""): value for name, value in vars(torch).items() if isinstance(value, torch.dtype)},
    **{alias: dtype for dtype, aliases in _ALIASES.items() for alias in aliases.split()},
}


def find_dtype(name: str) -> torch.dtype | None:
    return _DTYPES.get(_plain(name))


def dtype_named(name: str) -> torch.dtype:
    if (dtype := find_dtype(name)) is None:
        raise ValueError(f"there is no dtype {name[:40]!r}; try bf16, fp16, fp32, tf32, fp64, fp8 or PyTorch's name")
    return dtype


def means_tf32(name: str) -> bool:
    """The name stands for float32 tensors whose products may be rounded."""
    return _plain(name) == "tf32"


def _plain(name: str) -> str:
    return name.strip().lower().removeprefix("torch.").replace("_", "")
