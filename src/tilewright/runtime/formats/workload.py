"""A workload: distinct calls as planners see them, in JSON with a call on each line."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import torch

import tilewright.aten  # noqa: F401 (fills the registry)
from tilewright import files
from tilewright.core import REGISTRY, Number, Policy, Spec
from tilewright.core.dtypes import short_name
from tilewright.core.policy import Mode, require_mode
from tilewright.kernels.gemm import Problem
from tilewright.runtime.formats import records
from tilewright.runtime.formats.records import checked, field

FORMAT, _VERSION = "tilewright workload", 1
MOST_BYTES = 64 * 2**20
_MOST_DIMENSIONS = 64

_OVERLOADS = {name.lower(): name for name in REGISTRY}
_ENUMS = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.layout | torch.memory_format)
}


class Call(NamedTuple):
    op: str  # an Op's name. The process that reads it may not have that Op
    args: tuple[Any, ...]  # a planner's
    policy: Policy
    problems: tuple[Problem, ...] = ()

    def in_mode(self, mode: Mode) -> Call:
        return self._replace(policy=replace(self.policy, mode=mode))


def encode(call: Call) -> str:
    usual = vars(Policy())
    policy = {name: value for name, value in vars(call.policy).items() if name == "mode" or value != usual[name]}
    if call.policy.pins:
        policy["pins"] = dict(call.policy.pins)
    record = {"op": call.op, "args": _encode_argument(call.args), "policy": records.encode(policy)}
    if call.problems:
        record["products"] = [records.encode(problem._asdict()) for problem in call.problems]
    return json.dumps(record)


def document(encoded_calls: Iterable[str]) -> str:
    calls = ",\n".join(encoded_calls)
    return f'{{"format": "{FORMAT}", "version": {_VERSION}, "calls": [\n{calls}\n]}}\n'


def read(path: Path) -> list[Call]:
    try:
        return parse(files.read_text(path, MOST_BYTES))
    except ValueError as error:
        raise ValueError(f"{path} is not a workload: {error}") from error


def parse(text: str) -> list[Call]:
    given = field(records.parse(text, FORMAT, _VERSION), "calls", list)
    calls: list[Call] = []
    try:
        for record in given:
            calls.append(_decode(record))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{_place(text, len(calls), len(given))}: {error}") from error
    return calls


def _place(text: str, index: int, call_count: int) -> str:
    """The JSON parser keeps no positions, but each call has one "op"."""
    starts = [match.start() for match in re.finditer(r'"op"\s*:', text, re.IGNORECASE)]
    if len(starts) != call_count:
        return f"call {index + 1}"
    line = text.count("\n", 0, starts[index]) + 1
    return f"line {line}"


def _encode_argument(value: Any) -> Any:
    match value:
        case Spec():
            oddities = {name: False for name in ("aligned", "small_storage") if not getattr(value, name)}
            return {"tensor": short_name(value.dtype), "shape": value.shape, "strides": value.strides, **oddities}
        case Number():
            return {"number": short_name(value.dtype), **({} if value.wrapped else {"wrapped": False})}
        case tuple():
            return [_encode_argument(item) for item in value]
        case torch.dtype():
            return {"dtype": short_name(value)}
        case torch.layout() | torch.memory_format():
            return {"enum": str(value).removeprefix("torch.")}
        case float() if not math.isfinite(value):
            return {"float": str(value)}
    return value


def _decode(record: Any) -> Call:
    records.require_known(record, ("op", "args", "policy", "products"), "a call")
    name = field(record, "op", str)
    return Call(
        _OVERLOADS.get(name.lower(), name),
        _decode_argument(field(record, "args", list), count(), count()),
        _decode_policy(field(record, "policy", dict, {})),
        tuple(map(records.decode_problem, field(record, "products", list, []))),
    )


def _decode_argument(value: Any, tensor_slots: Iterator[int], number_slots: Iterator[int]) -> Any:
    match value:
        case list():
            return tuple([_decode_argument(item, tensor_slots, number_slots) for item in value])
        case {"tensor": _}:
            records.require_known(value, ("tensor", "shape", "strides", "aligned", "small_storage"), "a tensor")
            shape, strides = _sizes(value, "shape"), _sizes(value, "strides")
            if len(shape) != len(strides):
                raise ValueError("a tensor's shape and strides differ in length")
            flags = field(value, "aligned", bool, True), field(value, "small_storage", bool, True)
            return Spec(next(tensor_slots), field(value, "tensor", torch.dtype), shape, strides, *flags)
        case {"number": _}:
            records.require_known(value, ("number", "wrapped"), "a number")
            return Number(next(number_slots), field(value, "number", torch.dtype), field(value, "wrapped", bool, True))
        case {"dtype": _}:
            return field(value, "dtype", torch.dtype)
        case {"enum": str(name)} if name.lower() in _ENUMS:
            return _ENUMS[name.lower()]
        case {"float": str(text)}:
            return float(text)
        case dict():
            raise ValueError(f"{value!r:.60} is not an argument")
    return value


def _sizes(tensor: dict[str, Any], name: str) -> tuple[int, ...]:
    sizes = tuple([checked(size, int, f"an item of {name}") for size in field(tensor, name, list)])
    if not all([0 <= size < 2**63 for size in sizes]):
        raise ValueError(f"an item of {name} is negative or passes 2**63")
    if len(sizes) > _MOST_DIMENSIONS:
        raise ValueError(f"{name} has {len(sizes):,} items, and the limit is {_MOST_DIMENSIONS}")
    return sizes


def _decode_policy(record: dict[str, Any]) -> Policy:
    usual = vars(Policy())
    records.require_known(record, usual, "a policy")
    given = {name: field(record, name, type(usual[name])) for name in record if name != "pins"}
    given["mode"] = given.get("mode", usual["mode"]).lower()
    policy = Policy(**given, pins=records.decode_pins(field(record, "pins", dict, {})))
    require_mode(policy.mode)
    return policy
