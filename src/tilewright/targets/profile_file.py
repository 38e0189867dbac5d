"""A chip described in TOML: a built-in target, and the fields in which it differs."""

from __future__ import annotations

import difflib
import re
import tomllib
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from tilewright.files import read_text
from tilewright.targets.profiles import NAMED, RECENT_NAMES
from tilewright.targets.target import Target
from tilewright.targets.vendors import UNKNOWN, VENDORS

_FORMAT, _VERSION = "tilewright target", 1
_MOST_BYTES = 64 * 1024
_MOST_KEY_PARTS = 32
# Each string may be left open, so that no text is scanned twice.
_STRINGS = (r'"{3}(?:\\.|.)*?(?:"{3,5}|\Z)', r"'{3}.*?(?:'{3,5}|\Z)", r'"(?:\\.|[^"\n])*"?', r"'[^'\n]*'?")
_STRING_OR_COMMENT = re.compile("|".join([*_STRINGS, r"#[^\n]*"]), re.DOTALL)
_INT32_MAX = 2**31 - 1
_DTYPES = {
    **dict.fromkeys(("fp64", "float64"), (torch.float64,)),
    **dict.fromkeys(("fp16", "float16"), (torch.float16,)),
    **dict.fromkeys(("bf16", "bfloat16"), (torch.bfloat16,)),
    **{f"int{bits}": (getattr(torch, f"int{bits}"), getattr(torch, f"uint{bits}")) for bits in (8, 16, 64)},
}

BUILT_IN = NAMED | VENDORS
RESERVED_NAMES = BUILT_IN.keys() - RECENT_NAMES


class Profile(NamedTuple):
    target: Target
    stated: frozenset[str] = frozenset()  # the file's keys, which outrank what a device reports


def plain(name: str) -> str:
    """The form in which names are compared: "RTX 5090" is "rtx5090"."""
    return "".join(filter(str.isalnum, name.lower()))


def read_profile(path: Path) -> Profile:
    """Whatever is wrong is a ValueError that names the file, the key and its line."""
    try:
        return _profile(read_text(path, _MOST_BYTES))
    except OSError as error:
        raise ValueError(f"cannot read the target profile {path}: {error.strerror}") from error
    except tomllib.TOMLDecodeError as error:
        raise ValueError(f"target profile {path}: not valid TOML: {error}") from error
    except RecursionError as error:
        raise ValueError(f"target profile {path}: it is nested too deeply") from error
    except ValueError as error:
        raise ValueError(f"target profile {path}: {error}") from error


def _profile(text: str) -> Profile:
    # tomllib takes time and memory that are quadratic in the parts of a dotted key.
    if any([line.count(".") > _MOST_KEY_PARTS for line in _STRING_OR_COMMENT.sub("", text).split("\n")]):
        raise ValueError("a dotted key is nested too deeply")
    given: dict[str, Any] = {}
    for key, value in tomllib.loads(text).items():
        if key.lower() in given:
            raise ValueError(f"{key.lower()[:40]} is given twice")
        given[key.lower()] = value
    if str(given.pop("format", "")).lower() != _FORMAT:
        raise ValueError(f'it lacks format = "{_FORMAT}"')
    for key in ("version", "name"):
        if key not in given:
            raise ValueError(f"{key} is missing")
    # Before the keys, since a later version may have others.
    if (version := _integer("version", given.pop("version"))) > _VERSION:
        raise ValueError(f"it has version {version}, and this Tilewright reads up to version {_VERSION}")
    fields = {key: _field(key, value, text) for key, value in given.items()}
    return Profile(_target(**fields), frozenset(fields))


def _field(key: str, value: Any, text: str) -> Any:
    try:
        if key not in _READERS:
            raise ValueError(f"there is no key {key[:40]!r}; {_suggestion(key[:40], _READERS)}")
        return _READERS[key](key, value)
    except ValueError as error:
        # The TOML parser keeps no positions.
        keys = [re.split(r"[=.]", line)[0].strip(" \t[]\"'").lower() for line in text.split("\n")]
        raise ValueError(f"line {keys.index(key) + 1}: {error}" if key in keys else error) from error


def _target(base: Target = UNKNOWN, **fields: Any) -> Target:
    tiles = replace(base.pointwise, **{key: fields.pop(key) for key in ("tile_warps", "transposes") if key in fields})
    if "max_tile" in fields:
        tiles = tiles.within(fields.pop("max_tile"))
    if "max_grid" in fields:
        fields["grid_follows_cores"] = fields["max_grid"][0] == "cores"
    if base.vendor in ("nvidia", "amd"):
        for key in ("backend", "arch"):
            if fields.get(key, getattr(base, key)) != getattr(base, key):
                raise ValueError(f"{key} cannot change with base {base.name}, whose features depend on it; drop one")
    return base.changed(pointwise=tiles, **fields)


def _suggestion(word: str, choices: Iterable[str]) -> str:
    near = difflib.get_close_matches(word, list(choices), n=1)
    return f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(choices)}"


def _wrong(key: str, rule: str, value: Any) -> ValueError:
    return ValueError(f"{key} must be {rule}, not {value!r:.40}")


def _integer(key: str, value: Any, least: int = 1, most: int = _INT32_MAX) -> int:
    if type(value) is not int or not least <= value <= most:
        raise _wrong(key, f"an integer from {least} to {most:,}", value)
    return value


def _power_of_two(key: str, value: Any, least: int = 1, most: int = 32) -> int:
    if type(value) is not int or not least <= value <= most or value.bit_count() > 1:
        raise _wrong(key, f"a power of two from {least} to {most:,}", value)
    return value


def _boolean(key: str, value: Any) -> bool:
    if type(value) is not bool:
        raise _wrong(key, "true or false", value)
    return value


def _word(key: str, value: Any) -> str:
    if type(value) is not str or not re.fullmatch(r"[A-Za-z0-9][\w.-]{0,39}", value, re.ASCII):
        raise _wrong(key, "a word of up to 40 letters, digits, dots, dashes and underscores", value)
    return value.lower()


def _name(key: str, value: Any) -> str:
    if plain(name := _word(key, value)) in (*RESERVED_NAMES, "interpreter"):
        raise _wrong(key, "one that no built-in target has, since tuning results are stored under it", value)
    return name


def _backend(key: str, value: Any) -> str:
    if (backend := _word(key, value)) == "interpreter":
        raise _wrong(key, "a back end that compiles", value)
    return backend


def _arch(key: str, value: Any) -> int | str:
    return _integer(key, value, least=0) if type(value) is int else _word(key, value)


def _base(key: str, value: Any) -> Target:
    if (name := plain(str(value))) not in BUILT_IN:
        raise ValueError(f"{_wrong(key, 'a built-in target', value)}; {_suggestion(name, BUILT_IN)}")
    return BUILT_IN[name]


def _grid(key: str, value: Any) -> tuple[Any, ...]:
    if type(value) is not list or len(value) != 3:
        raise _wrong(key, 'three sizes, of which the first may be "cores"', value)
    first = "cores" if str(value[0]).lower() == "cores" else _integer(f"{key}[0]", value[0])
    return first, _integer(f"{key}[1]", value[1]), _integer(f"{key}[2]", value[2])


def _dtypes(key: str, value: Any) -> frozenset[torch.dtype]:
    if type(value) is not list:
        raise _wrong(key, "a list of dtypes", value)
    for name in value:
        if str(name).lower() not in _DTYPES:
            raise _wrong(f"each of {key}", f"one of {', '.join(_DTYPES)}", name)
    return frozenset(dtype for name in value for dtype in _DTYPES[name.lower()])


def _tile_warps(key: str, value: Any) -> tuple[tuple[int, int], ...]:
    if type(value) is not dict or "1" not in value or not all([re.fullmatch("[1-9][0-9]{0,9}", n) for n in value]):
        raise _wrong(key, "warps by a tile's least size, starting at 1, such as { 1 = 4, 2048 = 8 }", value)
    return tuple(sorted((int(size), _power_of_two(f"{key}.{size}", warps)) for size, warps in value.items()))


_READERS: dict[str, Callable[[str, Any], Any]] = {
    "name": _name,
    "base": _base,
    "backend": _backend,
    "arch": _arch,
    "device_type": _word,
    "cores": partial(_integer, most=65_536),
    "warp_size": partial(_power_of_two, least=0, most=128),
    "shared_bytes": partial(_integer, least=1024),
    "max_grid": _grid,
    "max_warps": _power_of_two,
    "max_tile": partial(_power_of_two, least=256, most=65_536),
    "tile_warps": _tile_warps,
    "transposes": _boolean,
    "missing_dtypes": _dtypes,
}
