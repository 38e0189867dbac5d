"""Loads the pickles of earlier releases. A pickle names a class by its private module, which may since have moved."""

from __future__ import annotations

import sys
from functools import partial
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

from tilewright.imports import after_import

# Each old module, and one that holds its names today. A folder maps to None.
_MOVED = {
    **dict.fromkeys(["functional", "integrations", "templates", "templates.gemm"]),
    **dict.fromkeys(["crosscompile", "switch"], "tilewright"),
    **dict.fromkeys(["functional.kernel_op", "functional.matmul", "functional.pointwise"], "tilewright"),
    **dict.fromkeys(["functional.experts", "functional.packed", "functional.parallel_experts"], "tilewright.moe"),
    **dict.fromkeys(["functional.route", "functional.sort"], "tilewright.moe"),
    "reporting": "tilewright.runtime.report",
    "integrations.gpt_oss": "tilewright.models.checkpoints.gpt_oss",
    "integrations.patching": "tilewright.models.patch",
    "integrations.patching.loss": "tilewright.models.patch.loss",
    "templates.gemm.config": "tilewright.kernels.gemm.config",
}
# `weights_only=True` compares names, so a user who allows one of these classes has not allowed its old name.
# Only plain data is listed: kernels use a Routing's tensors as addresses.
_PLAIN_DATA = {"functional.packed": ("MXFP4", "BlockFP8"), "templates.gemm.config": ("GemmConfig",)}


class _OldModules(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, old = name.partition(".")
        return ModuleSpec(name, self, is_package=True) if package == "tilewright" and old in _MOVED else None

    def exec_module(self, module: ModuleType) -> None:
        if new := _MOVED[module.__name__.partition(".")[2]]:
            vars(module)["__getattr__"] = partial(getattr, import_module(new))


def _allow_old_names(old: str, module: ModuleType) -> None:
    from torch.serialization import add_safe_globals

    add_safe_globals([(getattr(module, name), f"tilewright.{old}.{name}") for name in _PLAIN_DATA[old]])


def install() -> None:
    sys.meta_path.insert(0, _OldModules())  # an updated checkout may keep the old folders, which would be found first
    for old in _PLAIN_DATA:
        after_import(str(_MOVED[old]), partial(_allow_old_names, old))
