"""Records to JSON and back. A field that a file lacks takes its default, so files outlive new fields.

Whatever is wrong with the data is a ValueError.
"""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable, Mapping
from enum import Enum
from functools import cache
from typing import Any, get_args, get_type_hints

import torch

from tilewright.core.dtype_names import dtype_named
from tilewright.core.dtypes import FLOATS, FP8, short_name
from tilewright.core.policy import Pins
from tilewright.kernels.gemm import GemmConfig, Problem, as_pins
from tilewright.kernels.hints import INT32_REACH

_KINDS = {dict: "an object", list: "a list", str: "a string", int: "an integer", float: "a number", bool: "a boolean"}
_REQUIRED: Any = object()
_LONGEST_STRING = 4096
_SMALL_DOCUMENT_VALUES = 2**20
_field_types = cache(get_type_hints)


def parse(text: str, format_name: str, newest_version: int) -> dict[str, Any]:
    _require_plausible(text)
    try:
        document = json.loads(text, object_pairs_hook=_object)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {error.lineno}: not valid JSON: {error.msg}") from error
    except RecursionError as error:
        raise ValueError("it is nested too deeply") from error
    if not isinstance(document, dict) or str(document.get("format")).lower() != format_name:
        raise ValueError(f'it lacks "format": "{format_name}"')
    if not 1 <= (version := field(document, "version", int)) <= newest_version:
        raise ValueError(f"it has version {version}, and this Tilewright reads up to version {newest_version}")
    return document


def _require_plausible(text: str) -> None:
    """An empty list is 3 bytes of text and 64 of memory, so a limit on a file's size does not bound its parsing.

    Our densest record is a tensor: an object and two lists in 40 bytes or more, with up to 128 sizes and strides.
    """
    objects = text.count("{")
    containers, records = objects + text.count("["), min(objects, text.count(":"))
    excess = max(containers - min(len(text) // 12, 8 * records), text.count(",") - 140 * records)
    if excess > _SMALL_DOCUMENT_VALUES:
        raise ValueError("it has far more values than its records could hold")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    record = {key.lower(): value for key, value in pairs}
    if len(record) < len(pairs):
        ((key, _),) = Counter(key.lower() for key, _ in pairs).most_common(1)
        raise ValueError(f"an object has {key[:40]!r} twice")
    return record


def require_known(record: Any, names: Iterable[str], what: str) -> None:
    """A misspelt field would otherwise take its default."""
    if unknown := checked(record, dict, what).keys() - names:
        raise ValueError(f"{what} has no field {min(unknown)[:40]!r} in this version of Tilewright")


def field(record: Any, name: str, kind: Any, default: Any = _REQUIRED) -> Any:
    if name in checked(record, dict, f"what holds {name}"):
        return checked(record[name], kind, name)
    if default is _REQUIRED:
        raise ValueError(f"{name} is missing")
    return default


def checked(value: Any, kind: Any, name: str) -> Any:
    """`kind` is a JSON type, `torch.dtype` or an Enum, perhaps with `| None`."""
    kind, *others = get_args(kind) or (kind,)
    if value is None and type(None) in others:
        return None
    if kind is torch.dtype:
        return dtype_named(checked(value, str, name))
    if issubclass(kind, Enum):
        return kind(checked(value, str, name).lower())
    if type(value) is not kind and (type(value), kind) != (int, float):
        raise ValueError(f"{name} must be {_KINDS[kind]}, not {value!r:.40}")
    if kind is str and len(value) > _LONGEST_STRING:
        raise ValueError(f"{name} has {len(value):,} characters, and the limit is {_LONGEST_STRING:,}")
    return value


def encode(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: short_name(value) if isinstance(value, torch.dtype) else value for name, value in fields.items()}


def decode_problem(record: Any) -> Problem:
    kinds, defaults = _field_types(Problem), Problem._field_defaults
    require_known(record, kinds, "a product")
    problem = Problem(*(field(record, name, kind, defaults.get(name, _REQUIRED)) for name, kind in kinds.items()))
    for name, least in [("m", 1), ("n", 1 + problem.gated), ("k", 0), ("batch", 1)]:
        if not least <= getattr(problem, name) <= INT32_REACH:
            raise ValueError(f"{name} must be from {least} to {INT32_REACH:,}")
    for dtype in (problem.dtype, problem.out_dtype):
        if dtype not in FLOATS | FP8:
            raise ValueError(f"there is no product of {short_name(dtype)}")
    return problem


def decode_pins(record: dict[str, Any]) -> Pins:
    try:
        return as_pins(None, {checked(name, str, "a pin's name"): value for name, value in record.items()})
    except TypeError as error:
        raise ValueError(error) from error


def decode_config(record: dict[str, Any]) -> GemmConfig:
    try:
        return GemmConfig(**dict(decode_pins(record)))
    except TypeError as error:
        raise ValueError("the config lacks a block size") from error
