"""Describes the public surface of whichever Tilewright is imported, as JSON data."""

import inspect
from importlib import import_module

import torch
import typer

MODULES = ["tilewright", "tilewright.gemm", "tilewright.moe", "tilewright.nn", "tilewright.testing"]


def public_objects():
    modules = map(import_module, MODULES)
    return {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}


def signatures():
    """The parameters of each public name and of a public class's methods. None stands for any other attribute."""
    objects = public_objects()
    for name, value in list(objects.items()):
        if inspect.isclass(value) and not issubclass(value, Exception):
            objects |= {f"{name}.{x}": getattr(value, x) for x in vars(value) if not x.startswith("_")}
    return {name: _parameters(value) for name, value in objects.items()}


def _parameters(value):
    is_record = inspect.isclass(value) and not issubclass(value, Exception)
    if not (is_record or inspect.isfunction(value) or inspect.ismethod(value)):
        return None
    prefixes = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}
    described = {"positional": [], "keyword": []}
    for x in inspect.signature(value).parameters.values():
        text = prefixes.get(x.kind) or x.name + ("" if x.default is x.empty else f"={x.default!r}")
        described["keyword" if x.kind in (x.KEYWORD_ONLY, x.VAR_KEYWORD) else "positional"].append(text)
    return described


def commands():
    """Each command's arguments and flags, with their defaults."""
    from tilewright.cli.main import app

    def text(x):
        return " ".join([*x.opts, "required" if x.required else f"default={x.default}"])

    return {name: list(map(text, command.params)) for name, command in typer.main.get_command(app).commands.items()}


def schemas():
    public_objects()  # importing a name defines its operators
    return {x.name: x for x in torch._C._jit_get_all_schemas() if x.name.startswith("tilewright")}
