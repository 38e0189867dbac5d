"""Binds a call's arguments to a user's function. torch.compile can follow this, and cannot follow `inspect`."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any


class Parameters:
    def __init__(self, function: Callable[..., Any]) -> None:
        declared = inspect.signature(function).parameters
        self.names = list(declared)
        self._function_name = function.__name__
        self._positional = len([p for p in declared.values() if p.kind is not p.KEYWORD_ONLY])
        self._defaults = {name: p.default for name, p in declared.items() if p.default is not p.empty}

    def in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest, given = self.names[len(args) :], {**self._defaults, **kwargs}
        if len(args) > self._positional or any([k not in rest for k in kwargs]) or any([k not in given for k in rest]):
            raise TypeError(
                f"{self._function_name} takes ({', '.join(self.names)}), and got {len(args)} positional arguments "
                f"and the keywords {list(kwargs)}"
            )
        return (*args, *[given[name] for name in rest])

    def as_passed(self, values: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        count = self._positional
        return tuple(values[:count]), dict(zip(self.names[count:], values[count:]))
