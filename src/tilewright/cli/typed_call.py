"""A PyTorch call from the words of a command line.

A word such as `1024` or `0,1` may be a shape, a number or a list. The first reading that PyTorch accepts is taken.
"""

from __future__ import annotations

import difflib
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import islice, product, takewhile
from typing import Any

import torch
import torch.nn.functional as F

from tilewright.aot import dry_run
from tilewright.compat import aten_overload_names
from tilewright.core import REGISTRY, Policy
from tilewright.core.dtype_names import dtype_named, find_dtype
from tilewright.core.dtypes import short_name
from tilewright.runtime.formats.workload import Call
from tilewright.targets import Target

_MOST_READINGS = 256
_PREFIX = re.compile(r"^(torch\.)?(ops\.)?(aten(\.|::)|nn\.functional\.|f\.|tensor\.)?")
_TIMES = "x\N{MULTIPLICATION SIGN}*"
_INTEGERS = re.compile(
    rf"[\[(]?(?P<sizes>(-?\d+([{_TIMES},]-?\d+)*,?)?)[\])]?(?P<transposed>[.^]?m?t(\(\))?|')?(:(?P<dtype>[\w.]+))?"
)
_CONSTANTS = {"true": True, "false": False, "none": None}


def trace(
    name: str, words: Sequence[str], dtype: torch.dtype, target: Target, policy: Policy
) -> tuple[str, list[Call]]:
    """The call as it was understood, and the overloads that it reaches."""
    name = _PREFIX.sub("", name.lower())
    functions = _functions(name)
    errors = []
    for args, kwargs in islice(_readings(words, dtype), _MOST_READINGS):
        shown = ", ".join([*map(_show, args), *(f"{key}={_show(value)}" for key, value in kwargs.items())])
        for function in functions:
            try:
                with warnings.catch_warnings(action="ignore"):
                    return f"{name}({shown})", dry_run.calls_of(partial(function, *args, **kwargs), target, policy)
            except Exception as error:  # PyTorch's checks raise many kinds
                errors.append((_is_about_types(error), f"PyTorch refuses {name}({shown}): {str(error).strip()}"))
    raise ValueError(min(errors, key=lambda error: error[0])[1])


def assignments(words: Sequence[str], flag: str, example: str) -> dict[str, Any]:
    if wrong := [word.strip() for word in words if "=" not in word]:
        raise ValueError(f"{flag} takes name=value, such as {example}, and not {wrong[0]!r}")
    return {name.strip(): constant(value.strip()) for name, value in (word.split("=", 1) for word in words)}


def constant(word: str) -> Any:
    """A boolean, None or a number, or else the word itself."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(word)
    return _CONSTANTS.get(word.lower(), word)


def _is_about_types(error: Exception) -> bool:
    """Such an error says only that the reading is wrong, and any other says what is wrong with the call."""
    return isinstance(error, TypeError | AttributeError) or "Declaration: " in str(error)


def _functions(name: str) -> list[Callable[..., Any]]:
    """A name may have several signatures: `embedding` takes its weight first in torch and last in F."""
    stem, _, overload = name.partition(".")
    operators = {op.partition(".")[0] for op in aten_overload_names()}
    layers = {key for key, value in vars(F).items() if getattr(value, "__module__", "") == F.__name__ and key[0] != "_"}
    if stem in operators and overload:
        packet = getattr(torch.ops.aten, stem)
        forms = {form.lower(): form for form in packet.overloads()}
        if overload not in forms:
            raise ValueError(f"{stem} has no overload {overload!r}; choose from {', '.join(forms.values())}")
        return [getattr(packet, forms[overload])]
    if name in operators | layers:
        found = [getattr(home, name, None) for home in (F, torch, torch.Tensor, torch.ops.aten)]
        return [function for function in found if callable(function)]
    if (flat := name.replace(".", "_")) in operators:  # linalg.vector_norm
        return [getattr(torch.ops.aten, flat)]
    near = difflib.get_close_matches(stem, {op.family for op in REGISTRY.values()} | layers | {"linear", "matmul"})
    hint = f"Did you mean {' or '.join(map(repr, near))}?" if near else "tilewright.ops() lists those that are served."
    raise ValueError(f"PyTorch has no operator {name!r}. {hint}")


def _readings(words: Sequence[str], dtype: torch.dtype) -> Iterator[tuple[list[Any], dict[str, Any]]]:
    positional, named = [], {}
    # Spaces around a separator split a shape over several words.
    line = re.sub(rf"(?<=\d) ([{_TIMES}]) (?=\d)", r"\1", " ".join(words), flags=re.IGNORECASE)
    line = re.sub(r"[\[(][^\[\]()]*[\])]", lambda group: group[0].replace(" ", ""), line)
    for word in line.split():
        if word.startswith("--"):
            raise ValueError(f"there is no option {word}; an operator's own arguments are written as name=value")
        key, equals, value = word.partition("=")
        if equals:
            named[key] = sorted(_meanings(value, dtype), key=lambda meaning: isinstance(meaning, torch.Tensor))
        else:
            positional.append(_meanings(word, dtype))
    for values in product(*positional, *named.values()):
        args, kwargs = list(values[: len(positional)]), dict(zip(named, values[len(positional) :]))
        yield args, kwargs
        if tensors := _leading_tensors(args):
            yield [tensors, *args[len(tensors) :]], kwargs


def _leading_tensors(args: list[Any]) -> list[torch.Tensor]:
    """For cat and stack, which take a list. A bare number after matrices is their dimension, and not one of them."""
    return list(takewhile(lambda x: isinstance(x, torch.Tensor) and x.dim() == args[0].dim(), args))


def _meanings(word: str, dtype: torch.dtype) -> list[Any]:
    """What a word may mean, with the likeliest meaning first."""
    match = _INTEGERS.fullmatch(word.lower())
    if not match or not (match["sizes"] or word.startswith(("[", "("))):
        value = constant(word)
        if isinstance(value, str) and not word.replace(".", "_").isidentifier():
            raise ValueError(f"cannot read {word!r}; write a shape as 8x64, 64x8.T or 8x64:fp32")
        return [find_dtype(word) or value]
    sizes = [int(size) for size in re.findall(r"-?\d+", match["sizes"])]
    if any([abs(size) >= 2**63 for size in sizes]):
        raise ValueError(f"{word} has a number that passes 2**63")
    meanings: list[Any] = []
    if min(sizes, default=0) >= 0:
        tensor = torch.empty(sizes, dtype=dtype_named(match["dtype"]) if match["dtype"] else dtype, device="meta")
        meanings.append(tensor.mT if match["transposed"] and len(sizes) > 1 else tensor)
    if not match["transposed"] and not match["dtype"]:
        if word.lstrip("-").isdigit():
            # A vector of one element broadcasts to anything, and would take the place of dim=1.
            meanings.insert(0 if sizes[0] <= 1 else 1, sizes[0])
        # Nobody means an empty tensor by 0,1, and torch 2.11 would take it for a list of dimensions.
        meanings.insert(0 if len(sizes) > 1 and 0 in sizes and "," in word else len(meanings), sizes)
    if not meanings:
        raise ValueError(f"{word} has a negative size")
    return meanings


def _show(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        stored, marker = (value, "") if value.is_contiguous() else (value.mT, ".T")
        return f"{short_name(value.dtype)}{list(stored.shape)}{marker}"
    return f"[{', '.join(map(_show, value))}]" if isinstance(value, list) else repr(value)
