"""Arguments for any overload, from its schema."""

from __future__ import annotations

from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from fuzzing.draw import DTYPES, Draw
from fuzzing.rules import RULES, Arguments
from tilewright.core import Op

_OPTIONS: dict[str, tuple[Any, ...]] = {
    "rounding_mode": (None, "floor", "trunc"),
    "approximate": ("none", "tanh"),
    "decimals": (1, -1),
    "reduction": (0, 1, 2),
    "ord": (2, 1, float("inf"), 0, 3),
    "correction": (None, 0, 1),
    "eps": (None, 0.125),
    "lambd": (0.5, 2),
    "min_val": (-1, 0),
    "max_val": (1, 6),
    "half_to_float": (False, False, False, True),
    "memory_format": (None, None, torch.contiguous_format, torch.channels_last),
    **dict.fromkeys(("non_blocking", "sparse_grad"), (False,)),
    **dict.fromkeys(("layout", "pin_memory", "generator"), (None,)),
}
_DIVISIONS = ("div", "floor_divide", "fmod", "remainder")  # by an integer zero, the result is undefined
_CASTS = ("_to_copy", "copy", "fill", "masked_fill")  # as is NaN's integer


def arguments_for(d: Draw, op: Op) -> Arguments:
    """PyTorch's own error is raised if they are bad in a way that leaves the results' shapes unknown."""
    d.overload, d.values = op.name, _values(d, op)
    given = RULES[op.family](d) if op.family in RULES else {}
    parameters = op.overload._schema.arguments
    arguments: Arguments = {}
    for parameter in parameters:
        if not parameter.is_out:
            name = parameter.name
            value = given[name] if name in given else _any(d, op, name, str(parameter.real_type), first=not arguments)
            arguments[name] = d.tensor(name, value) if isinstance(value, torch.Size) else value
    if outs := [parameter.name for parameter in parameters if parameter.is_out]:
        for name, x in zip(outs, tree_leaves(op.overload.overloadpacket(**arguments))):
            is_resized = not op.name.endswith(".dtype_out")  # PyTorch 2.11 does not resize their `out`
            if is_resized and d.pick(f"{name}.empty", (False, True), usually=0.6):
                arguments[name] = torch.empty(0, dtype=x.dtype, device=d.device)
            elif _ignores_strides_of_out(d, op):
                arguments[name] = torch.empty_like(x)
            else:
                arguments[name] = d.tensor(name, x.shape, x.dtype)
    return arguments


def _ignores_strides_of_out(d: Draw, op: Op) -> bool:
    """Whether PyTorch's kernel does."""
    return "softmax" in op.family or op.family == "_scaled_mm" or (d.device == "cpu" and op.family in ("triu", "tril"))


def _values(d: Draw, op: Op) -> tuple[str, ...]:
    if op.family in ("prod", "cumprod"):  # whether a product overflows on the way depends on its order
        return ("near one",)
    if op.family in _DIVISIONS:
        return ("nonzero",)
    if "softmax" in op.family or "loss" in op.family:
        return ("normal", "ties", "masked", "large") if "mse" not in op.family else ("normal", "ties", "large")
    if "norm" in op.family or "adam" in op.family:  # PyTorch's releases differ on an infinite gradient's moments
        return ("normal", "ties", "large")
    # PyTorch's CPU kernels treat NaN and infinities otherwise than its GPU kernels, which we follow.
    cpu_differs = d.device == "cpu" and ("backward" in op.family or op.family.endswith("pow"))
    return ("normal", "ties") if op.accumulates or op.family in _CASTS or cpu_differs else ("normal", "ties", "edges")


def _any(d: Draw, op: Op, name: str, kind: str, first: bool) -> Any:
    if name in _OPTIONS:
        return d.pick(name, _OPTIONS[name], costly=True)
    if kind.startswith("Optional["):
        kind = kind[len("Optional[") : -1]
        if name != "device" and not d.pick(f"{name}.given", (True, False), costly=True):
            return None
    match kind:
        case "Tensor":
            return _operand(d, op, name, first)
        case "List[Tensor]":
            return [d.tensor(f"{name}[{i}]", shape, like=name) for i, shape in enumerate(_list_shapes(d))]
        case "number" | "float":
            return d.number(name, costly=name in op.static)
        case "List[number]":
            return [d.number(name, costly=name in op.static) * (1 + i % 2) for i in range(len(_list_shapes(d)))]
        case "bool":
            return d.pick(name, (False, True), costly=name != "keepdim")
        case "ScalarType":
            return d.pick("result's dtype", (d.dtype(), *DTYPES), costly=True, usually=0.5)
        case "Device":
            return d.device
    return _integers(d, name, listed=kind.startswith("List"))


def _operand(d: Draw, op: Op, name: str, first: bool) -> Any:
    shape, dtype = d.shape(), torch.bool if name in ("mask", "condition") else None
    kinds = ["whole"] if first else ["whole", "row", "column", "0-d", "0-d on the host"]
    if name == "value" or op.family.startswith("_foreach"):
        kinds = ["0-d", "0-d on the host"]
    if not first and torch._C._should_allow_numbers_as_tensors(op.overload._schema.name.removeprefix("aten::")):
        kinds.append("number")
    match d.pick(f"{name}.kind", kinds, costly=True, usually=0.5):
        case "number":
            return d.number(name)
        case "0-d on the host":
            return d.tensor(name, (), dtype).cpu()
        case kind:
            parts = {"whole": shape, "row": shape[-1:], "column": (*shape[:-1], 1)[: len(shape)], "0-d": ()}
            return d.tensor(name, parts[kind], dtype)


def _list_shapes(d: Draw) -> list[tuple[int, ...]]:
    """Past 32 tensors there is a second launch."""
    count = d.pick("tensors", (3, 1, 3, 5 if d.device == "cpu" else 35), costly=True)
    return [(d.size("rows", 16), d.size("columns") + i % 2) for i in range(count)]


def _integers(d: Draw, name: str, listed: bool) -> Any:
    shape = d.shape()
    match name:
        case "dim" | "dims" if listed:
            chosen = d.pick("dims", range(1, 2 ** len(shape) + (not shape)), costly=True)
            return [dim for dim in range(len(shape)) if chosen >> dim & 1]
        case "dim":
            return d.dim(shape)
        case "k":
            return min(d.size("k", 64), shape[d.dim(shape)] if shape else 1)
        case "diagonal":
            return d.pick(name, (0, 1, -1, 5))
        case "pad":
            return d.pick(name, ([1, 2], [0, 8], [2, -1], [0, 0, 1, 0]), costly=True)
        case "repeats":
            return [d.pick(f"repeats {dim}", (1, 2), costly=True) for dim in range(len(shape) + 1)]
        case "size":
            return list(shape)
    raise LookupError(f"the fuzzer cannot make the argument {name!r}; add a rule to fuzzing/rules")
