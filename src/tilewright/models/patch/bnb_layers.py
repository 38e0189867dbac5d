"""Reads bitsandbytes' NF4 layers as packed weights. It imports nothing of bitsandbytes."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from tilewright.compat import disable_torch_function, has_dispatch_modes, outside_modes, tensor_id
from tilewright.core.dtypes import UP_TO_FLOAT32
from tilewright.kernels.gemm.formats import NF4_VALUES, OUTER_GROUP
from tilewright.models.patch.probing.dependencies import is_from
from tilewright.models.patch.probing.probe import Mismatch, agree
from tilewright.models.patch.probing.recognizer import in_isolation
from tilewright.models.patch.serving import PLAIN_TYPES, writes_to
from tilewright.operators.checks import ambient_autocast_dtype
from tilewright.operators.packed_weight import LEAST_GROUP, PackedWeight

HOME = "bitsandbytes.nn.modules"

# By the tensor of a weight's outer factors, so that an entry goes when bitsandbytes moves or frees that.
_outer_scales: Any = WeakIdKeyDictionary()


def is_bnb_layer(module: Any) -> bool:
    cls: type = type(module)
    return is_bnb_class(cls)


@lru_cache(maxsize=256)
def is_bnb_class(cls: type) -> bool:
    return any([(base.__module__, base.__name__) == (HOME, "Linear4bit") for base in cls.__mro__])


def obstacle(module: Any) -> str | None:
    """Why a Linear4bit would run bitsandbytes' code, as it is now."""
    return found if isinstance(found := nf4_layer(module), str) else None


def nf4_layer(module: Any) -> tuple[PackedWeight, Tensor | None] | str:
    """Its weight and bias. The views are made anew each time, since a kept one would outlive a move to the CPU."""
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if (state := getattr(weight, "quant_state", None)) is None or type(weight).__module__ != HOME:
        return "its weight is not quantised, or has lost its quantisation state"
    if reason := _obstacle_in_state(state, module.out_features, module.in_features):
        return reason
    if bias is not None and type(bias) not in PLAIN_TYPES:
        return "its bias is not a plain tensor"
    rows, columns = state.shape
    # Its parameter class is slow to read, and a recorded decode step takes only plain tensors.
    with disable_torch_function(), outside_modes() if has_dispatch_modes() else nullcontext():
        if weight.nbytes * 2 != rows * columns or weight.device != state.absmax.device or weight.requires_grad:
            return "its weight is sharded, is apart from its scales, or requires grad"
        values, device = weight.data.view(-1).view(torch.uint8).view(rows, -1), weight.device
    if reason := _obstacle_in_class(type(module).forward, device):
        return reason
    return PackedWeight(values, state.absmax.view(rows, -1), _outer_scales_of(state) if state.nested else None), bias


def _obstacle_in_state(state: Any, rows: int, columns: int) -> str | None:
    if state.quant_type != "nf4":
        return f"its weight is {str(state.quant_type).upper()}, and only NF4 is served"
    if vars(state).get("packing_format_for_cpu"):
        return "bitsandbytes has repacked its weight for the CPU"
    if state.shape != (rows, columns) or not rows * columns:
        return "its weight is transposed or empty"
    if columns % state.blocksize or state.blocksize % LEAST_GROUP:
        return "its blocks cross the ends of its rows"
    if state.absmax.dtype is not (torch.uint8 if state.nested else torch.float32):
        return f"its scales are {state.absmax.dtype}"
    if state.nested and (state.state2.blocksize != OUTER_GROUP or state.state2.nested):
        return f"its scales are not quantised in blocks of {OUTER_GROUP}"
    return None


def _outer_scales_of(state: Any) -> Tensor:
    """The one tensor that is not bitsandbytes' own. It is built again when a part is replaced or written."""
    *small, factors = parts = state.state2.code, state.offset, state.state2.absmax
    key = [(tensor_id(x), writes_to(x)) for x in parts]
    if (found := _outer_scales.get(factors)) and found[0] == key:
        return found[1]
    with outside_modes(), torch.inference_mode(False):
        outer = torch.cat([x.to(factors.device, torch.float32).view(-1) for x in parts])
    if not (outer.is_cuda and torch.cuda.is_current_stream_capturing()):  # it has no values until the graph runs
        _outer_scales[factors] = key, outer, small  # holding `small` keeps their ids unique
    return outer


def weight_on_meta(weight: Any, on_meta: Callable[[Tensor], Tensor]) -> Any:
    """A copy of a quantised parameter, and of its state, with no values."""

    def copied(state: Any) -> Any:
        twin = copy.copy(state)
        vars(twin).update({name: on_meta(x) for name, x in vars(state).items() if isinstance(x, Tensor)})
        twin.state2 = state.state2 and copied(state.state2)
        return twin

    with disable_torch_function():
        values = on_meta(weight.data)
    return type(weight)(values, quant_state=copied(weight.quant_state), bnb_quantized=True)


def compute_dtype(module: Any, x: Tensor, input_dtype: torch.dtype) -> torch.dtype | str:
    """That of its product. As bitsandbytes' forward does, this settles the dtypes of the layer and of its bias."""
    if not module.compute_type_is_set:
        module.set_compute_type(x.new_empty(x.shape[-1:], dtype=input_dtype))
        module.compute_type_is_set = True
    if (dtype := module.compute_dtype or input_dtype) not in UP_TO_FLOAT32:
        return f"it computes in {dtype}"
    if (bias := module._parameters["bias"]) is not None and bias.dtype is not dtype:
        bias.data = bias.data.to(dtype)
    if not (ambient := ambient_autocast_dtype("cuda" if x.is_cuda else x.device.type)):
        return dtype
    # Only some of bitsandbytes' kernels heed autocast.
    return ambient if {dtype, input_dtype} <= {ambient, torch.float32} else "it mixes float16 and bfloat16 by autocast"


@lru_cache(maxsize=64)
def _obstacle_in_class(forward: Any, device: torch.device) -> str | None:
    if forward is not sys.modules[HOME].Linear4bit.forward or not is_from({"bitsandbytes"}, forward):
        return "its class's forward is not that of bitsandbytes"
    try:
        if device.type != "meta":
            in_isolation(_probe, device)
    except Exception as error:  # a later release of bitsandbytes may do anything
        return f"bitsandbytes' forward is not plain NF4 ({error})"
    return None


def _probe(device: torch.device) -> None:
    """The layer runs where the weights are, since bitsandbytes has other kernels for each device."""
    library, generator = sys.modules[HOME], torch.Generator().manual_seed(0)
    rows, columns, group, dtype = 128, 256, 64, torch.bfloat16
    floats = partial(torch.rand, generator=generator, dtype=torch.float32)

    values, scales = [(floats(rows, columns // width) * 256).to(torch.uint8) for width in (2, group)]
    outer = library.QuantState(floats(scales.numel() // OUTER_GROUP), None, floats(256), OUTER_GROUP, None, torch.float)
    shape, levels = torch.Size([rows, columns]), torch.tensor(NF4_VALUES, dtype=torch.float32)
    state = library.QuantState(scales.view(-1), shape, levels, group, "nf4", dtype, floats(()), outer)
    x, bias = floats(8, columns) - 0.5, floats(rows).to(dtype)
    weight = PackedWeight(values, scales, _outer_scales_of(state)).dequantize(dtype)
    expected = x.to(dtype).double() @ weight.double().T + bias

    layer = library.Linear4bit(columns, rows, compute_dtype=dtype, quant_type="nf4", device="meta")
    layer.weight = library.Params4bit(values.view(-1, 1), quant_state=state, quant_type="nf4", bnb_quantized=True)
    layer.bias = nn.Parameter(bias, requires_grad=False)
    result = layer.to(device)(x.to(device)).cpu()
    is_rounded = result.dtype is x.dtype and torch.equal(result, result.to(dtype).float())
    if not (is_rounded and agree(result.to(dtype), expected.to(dtype), slack=4)):
        raise Mismatch("its results differ")
