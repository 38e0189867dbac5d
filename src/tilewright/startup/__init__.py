"""TILEWRIGHT_ENABLE, which turns the switch on as the package is imported.

This folder goes on workers' PYTHONPATH, so it must hold no other module than `sitecustomize`.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tilewright.models.on_load import patch_on_load

_VARIABLE = "TILEWRIGHT_ENABLE"
_OFF = ("", "0", "false", "no", "off")
_WORDS: dict[str, dict[str, Any]] = {
    **{word: {} for word in ("1", "true", "yes", "on")},
    "fast": {"mode": "fast"},
    "all": {"mode": "all"},
    "batch_invariant": {"batch_invariant": True},
    "no_wait": {"wait": False},
    "patch": {"patch": True},
}


def enable_if_asked() -> None:
    """Only then does it import torch."""
    value = os.environ.get(_VARIABLE, "")
    if value.lower().strip() in _OFF:
        return
    try:
        arguments = _arguments(value)
        from tilewright.runtime.switch import enable

        if arguments.pop("patch", False):
            patch_on_load()
        enable(**arguments)
    except (ValueError, RuntimeError) as error:
        raise type(error)(f"{_VARIABLE}={value!r}: {error}") from error


def forget() -> None:
    """Undoes the variable, here and for child processes."""
    if os.environ.pop(_VARIABLE, "").lower().strip() not in _OFF:
        from tilewright.runtime.switch import disable

        disable()


def enable_in_workers(
    mode: str, include: Sequence[str], exclude: Sequence[str], device: str | None, patch: bool = False
) -> None:
    """For the Python processes that this one starts from now on, whether or not they import Tilewright."""
    given = {"include": ",".join(include), "exclude": ",".join(exclude), "device": device}
    os.environ[_VARIABLE] = " ".join([mode, *["patch"] * patch, *(f"{name}={x}" for name, x in given.items() if x)])
    folders = [str(Path(__file__).parent), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, folders))


def _arguments(value: str) -> dict[str, Any]:
    arguments: dict[str, Any] = {}
    for word in value.split():
        name, _, given = word.lower().partition("=")
        if word.lower() in _WORDS:
            arguments |= _WORDS[word.lower()]
        elif name in ("mode", "device") and given:
            arguments[name] = given
        elif name in ("include", "exclude") and given:
            arguments.setdefault(name, []).extend(word.partition("=")[2].split(","))  # "add.Tensor" keeps its case
        else:
            raise ValueError(
                f"{word!r} is none of 0, 1, fast, all, batch_invariant, no_wait, patch, include=A,B, "
                "exclude=A,B and device=TYPE"
            )
    return arguments
