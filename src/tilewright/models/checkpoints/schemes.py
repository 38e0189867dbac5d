"""A checkpoint's `quantization_config`: the codecs that it calls for, and the one that `quantize=` writes."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from math import gcd
from typing import Any

import torch

from tilewright.core.dtypes import short_name
from tilewright.models.checkpoints.codecs.base import Codec, Packer
from tilewright.models.checkpoints.codecs.fp8 import PER_CHANNEL, PER_TENSOR, Fp8
from tilewright.models.checkpoints.codecs.int4 import Awq, CompressedInt4, Gptq
from tilewright.models.checkpoints.codecs.mxfp4 import COMPRESSED_MXFP4, GPT_OSS_MXFP4
from tilewright.models.checkpoints.codecs.nf4 import Nf4
from tilewright.models.checkpoints.stored import Stored
from tilewright.operators.packed_weight import FP8_BLOCK

Settings = dict[str, Any]

FORMATS = ("fp8", "int4", "nf4", "mxfp4")
_INT4_GROUP = 128
_BLOCKS = (FP8_BLOCK, FP8_BLOCK)
_COMPRESSED = "compressed-tensors"
_COMPRESSED_FORMATS = ("float-quantized", "naive-quantized", "pack-quantized", "mxfp4-pack-quantized")
_PLAIN_LISTS = {"bitsandbytes": "llm_int8_skip_modules", _COMPRESSED: "ignore"}


def codecs_of(settings: Settings, dtype: torch.dtype = torch.bfloat16) -> list[Codec]:
    """A scheme may give some layers other settings than the rest. Raises, by name, for one that we cannot read."""
    if (method := _method_of(settings)) not in _READERS:
        raise ValueError(f"tilewright.load cannot read quant_method={method!r}. It reads {', '.join(_READERS)}")
    return _READERS[method](settings, dtype)


def codec_for(stored: Stored, codecs: list[Codec]) -> Codec:
    """The first that can read it."""
    errors = []
    for codec in codecs:
        try:
            codec.check(stored)
            return codec
        except ValueError as error:
            errors.append(str(error))
    raise ValueError("; or ".join(dict.fromkeys(errors)))


def _method_of(settings: Settings) -> Any:
    method = settings.get("quant_method", "bitsandbytes" if "load_in_4bit" in settings else None)
    return getattr(method, "value", method)


def _one_of(settings: Settings, name: str, default: Any, *known: Any) -> Any:
    value = settings.get(name, default)
    value = getattr(value, "value", value)
    if (value := value.lower() if isinstance(value, str) else value) not in known:
        raise ValueError(
            f"tilewright.load cannot read {_method_of(settings)} checkpoints with {name}={value!r}. "
            f"It reads {' or '.join(map(repr, known))}"
        )
    return value


def _sides(settings: Settings, name: str) -> tuple[int, int]:
    sides = settings.get(name)
    if not (isinstance(sides, list | tuple) and len(sides) == 2 and all([type(x) is int and x > 0 for x in sides])):
        raise ValueError(f"the checkpoint's {name} must be two positive integers, not {sides!r}")
    return sides[0], sides[1]


def _group_size(settings: Settings) -> int:
    if type(size := settings.get("group_size", _INT4_GROUP)) is not int:
        raise ValueError(f"the checkpoint's group_size must be an integer, not {size!r}")
    return max(size, 0)


def _fp8(settings: Settings, dtype: torch.dtype) -> list[Codec]:
    _one_of(settings, "fmt", "e4m3", "e4m3")
    _one_of(settings, "expert_dtype", "fp8", "fp8", None)
    if settings.get("weight_block_size") is not None:
        return [Fp8(_sides(settings, "weight_block_size"), "_scale_inv")]
    unblocked: list[Codec] = [Fp8(PER_TENSOR), Fp8(PER_CHANNEL)]
    return unblocked if "weight_block_size" in settings else [*unblocked, Fp8(_BLOCKS, "_scale_inv")]


def _gptq(settings: Settings, dtype: torch.dtype) -> list[Codec]:
    _one_of(settings, "bits", None, 4)
    _one_of(settings, "is_marlin_format", False, False)
    _one_of(settings, "rotation", None, None)
    layout = _one_of(
        settings, "checkpoint_format" if "checkpoint_format" in settings else "format", "gptq", "gptq", "gptq_v2"
    )
    borrows = "gptqmodel" in str(settings.get("meta")).lower()
    version, has_order = 2 if layout == "gptq_v2" else 1, bool(settings.get("desc_act"))
    overrides = [settings | each for each in (settings.get("dynamic") or {}).values() if isinstance(each, dict)]
    sizes = dict.fromkeys(map(_group_size, [settings, *overrides]))
    return [Gptq(size, settings.get("sym", True), version, has_order, borrows) for size in sizes]


def _awq(settings: Settings, dtype: torch.dtype) -> list[Codec]:
    _one_of(settings, "bits", 4, 4)
    _one_of(settings, "version" if "version" in settings else "format", "gemm", "gemm")
    _one_of(settings, "zero_point", True, True)
    if settings.get("backend") == "llm-awq":
        raise ValueError("tilewright.load cannot read awq checkpoints with backend='llm-awq'")
    return [Awq(_group_size(settings), symmetric=False)]


def _bitsandbytes(settings: Settings, dtype: torch.dtype) -> list[Codec]:
    _one_of(settings, "load_in_8bit", False, False)
    _one_of(settings, "bnb_4bit_quant_type", "fp4", "nf4")
    return [Nf4(dtype)]


def _compressed(settings: Settings, dtype: torch.dtype) -> list[Codec]:
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        raise ValueError(f"tilewright.load cannot read {_COMPRESSED} checkpoints with the sparsity_config {sparsity!r}")
    if settings.get("transform_config"):
        raise ValueError(f"tilewright.load cannot read {_COMPRESSED} checkpoints with a transform_config")
    groups = [group for group in (settings.get("config_groups") or {}).values() if isinstance(group, dict)]
    groups = [group for group in groups if group.get("weights")]
    if not groups:
        raise ValueError(f"the checkpoint's {_COMPRESSED} config has no config_groups that quantise weights")
    layouts = [{"quant_method": _COMPRESSED, "format": x.get("format") or settings.get("format")} for x in groups]
    return [_compressed_group(layout | group["weights"]) for layout, group in zip(layouts, groups)]


def _compressed_group(weights: Settings) -> Codec:
    layout = _one_of(weights, "format", None, *_COMPRESSED_FORMATS)
    _one_of(weights, "num_bits", 8, 4 if "pack" in layout else 8)
    _one_of(weights, "type", "int", "int" if layout == "pack-quantized" else "float")
    if layout == "mxfp4-pack-quantized":
        _one_of(weights, "group_size", None, 32)
        return COMPRESSED_MXFP4
    if layout == "pack-quantized":
        size = _group_size(weights) if _one_of(weights, "strategy", "group", "group", "channel") == "group" else 0
        return CompressedInt4(
            size, weights.get("symmetric", True), weights.get("actorder") in ("group", "dynamic", True)
        )
    _one_of(weights, "symmetric", True, True)
    strategy = _one_of(weights, "strategy", "tensor", "tensor", "channel", "group", "block")
    if strategy in ("tensor", "channel"):
        return Fp8(PER_TENSOR if strategy == "tensor" else PER_CHANNEL)
    return Fp8(_sides(weights, "block_structure") if strategy == "block" else (1, _group_size(weights)))


_READERS: dict[str, Callable[[Settings, torch.dtype], list[Codec]]] = {
    "fp8": _fp8,
    "fbgemm_fp8": lambda settings, dtype: [Fp8(PER_CHANNEL)],
    "gptq": _gptq,
    "awq": _awq,
    _COMPRESSED: _compressed,
    "bitsandbytes": _bitsandbytes,
    "mxfp4": lambda settings, dtype: [GPT_OSS_MXFP4],
}


def packing(format: str, dtype: torch.dtype, widths: Collection[int], as_gpt_oss: bool) -> tuple[Settings, Packer]:
    """For `quantize=`, on weights with these numbers of columns."""
    if format == "fp8":
        settings = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": list(_BLOCKS)}
        return settings, Fp8(_BLOCKS, "_scale_inv")
    if format == "nf4":
        kind = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": "uint8"}
        kind["bnb_4bit_compute_dtype"] = short_name(dtype)
        return {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False, **kind}, Nf4(dtype)
    if format == "int4":
        size = gcd(_INT4_GROUP, *widths)  # the config has one size for all layers
        packer = CompressedInt4(size, symmetric=True, scale_dtype=dtype if dtype.itemsize == 2 else torch.float32)
        return _compressed_settings("pack-quantized", type="int", group_size=size), packer
    if as_gpt_oss:
        return {"quant_method": "mxfp4"}, GPT_OSS_MXFP4
    settings = _compressed_settings("mxfp4-pack-quantized", type="float", group_size=32, scale_dtype="torch.uint8")
    return settings, COMPRESSED_MXFP4


def _compressed_settings(layout: str, **weights: Any) -> Settings:
    weights |= {"num_bits": 4, "strategy": "group", "symmetric": True, "dynamic": False}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": None, "format": layout}}
    return {"quant_method": _COMPRESSED, "format": layout, "quantization_status": "compressed", "config_groups": groups}


def leaving_plain(settings: Settings, modules: Collection[str]) -> Settings:
    """The settings, with these modules among those that are not packed."""
    if not modules:
        return settings
    if (method := _method_of(settings)) == "gptq":
        skipped: Settings = {f"-:{re.escape(name)}$": {} for name in modules}
        return settings | {"dynamic": skipped | (settings.get("dynamic") or {})}
    name = _PLAIN_LISTS.get(method, "modules_to_not_convert")
    return settings | {name: list(dict.fromkeys([*(settings.get(name) or ()), *modules]))}
