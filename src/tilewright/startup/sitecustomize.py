"""Python runs this as it starts, in the processes that a script of `tilewright run` spawns.

Those that import torch get Tilewright with it, which then reads TILEWRIGHT_ENABLE. The rest pay nothing.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import find_spec, module_from_spec
from os.path import abspath, dirname

_FOLDER = dirname(abspath(__file__))


def _run(spec: "ModuleSpec | None") -> dict:
    if spec is None or spec.loader is None:
        return {}
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return vars(module)


def _import_tilewright(torch: object) -> None:
    if find_spec("tilewright"):  # the process may belong to another environment
        import_module("tilewright")


sys.path[:] = [folder for folder in sys.path if abspath(folder) != _FOLDER]
# By its path, since importing the package would import torch before the script has set its environment.
_run(PathFinder.find_spec("imports", [dirname(_FOLDER)]))["after_import"]("torch", _import_tilewright)
_run(PathFinder.find_spec("sitecustomize"))  # the one that this file hides
