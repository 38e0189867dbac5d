"""Shortens the work that a program's first request waits for."""

from __future__ import annotations

import gc
import inspect
import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from types import FunctionType
from typing import Any

_getsourcelines = inspect.getsourcelines
_MANY_OBJECTS = 20_000


@contextmanager
def setting_up() -> Iterator[None]:
    """For code that imports our kernels, or makes many lasting objects. Of several threads, the first one restores.

    `triton.jit` asks `inspect` for each function's source, and `inspect` tokenizes all of it to find the end. New
    objects would also bring on a full garbage collection, which beside transformers takes longer than all our imports.
    """
    if replaces := inspect.getsourcelines is _getsourcelines:
        inspect.getsourcelines = source_lines
    if pauses := gc.isenabled():
        gc.disable()
    try:
        yield
    finally:
        if replaces:
            inspect.getsourcelines = _getsourcelines
        if pauses:
            if gc.get_count()[0] > _MANY_OBJECTS and not gc.get_freeze_count():
                gc.freeze()  # with the next line, this moves them to the oldest generation without visiting them
                gc.unfreeze()
            gc.enable()


def source_lines(object: Any) -> tuple[list[str], int]:
    """Gives what `inspect.getsourcelines` does. Our files are formatted, so a function ends with its indentation."""
    is_ours = type(object) is FunctionType and object.__globals__.get("__name__", "").startswith("tilewright.")
    if not is_ours or object.__code__.co_qualname != object.__code__.co_name or hasattr(object, "__wrapped__"):
        return _getsourcelines(object)
    code = object.__code__
    linecache.checkcache(code.co_filename)
    lines, first = linecache.getlines(code.co_filename, object.__globals__), code.co_firstlineno
    last = next((i for i in range(first - 1, len(lines)) if lines[i].startswith("def ")), None)
    if last is None:
        return _getsourcelines(object)
    for index in range(last + 1, len(lines)):
        if lines[index][0] in " )":
            last = index
        elif lines[index] != "\n":
            break
    return lines[first - 1 : last + 1], first
