"""Compiles the conditions of a probe's finding into one function, since they are tested on every call."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from types import ModuleType
from typing import Any

Link = tuple[Any, str, Any]  # an object or a dict, one of its attributes or keys, and the value that this had

_GUARD = """
def guard(module=None):
    state = {{}} if module is None else module.__dict__
    parameters = state.get("_parameters")
    try:
        return {}
    except (AttributeError, KeyError):
        return False
"""


def guard(
    links: Iterable[Link], settings: Mapping[str, Any] | None = None, unset: Collection[str] = ()
) -> Callable[..., bool]:
    """The function takes a module, which must have `settings` at those dotted paths and no attribute in `unset`."""
    values: dict[str, Any] = {}

    def named(value: Any) -> str:
        values[name := f"_{len(values)}"] = value
        return name

    terms = ["True"]
    for path, expected in (settings or {}).items():
        # `nn.Module.__getattr__` takes ten times as long to find a parameter.
        name, dot, rest = path.partition(".")
        parameter = f"parameters[{name!r}] if {name!r} in parameters else getattr(module, {name!r})"
        terms.append(f"({parameter}){dot}{rest} == {named(expected)}")
    terms += [f"{name!r} not in state" for name in unset]
    for owner, name, value in links:
        if type(owner) is dict or (isinstance(owner, ModuleType) and name in vars(owner)):
            read = f"{named(owner if type(owner) is dict else vars(owner))}[{name!r}]"
        else:  # a subclass of dict may compute its items
            read = f"dict.get({named(owner)}, {name!r})" if isinstance(owner, dict) else f"{named(owner)}.{name}"
        terms.append(f"{read} is {named(value)}")
    exec(_GUARD.format(" and ".join(terms)), values)
    return values["guard"]
