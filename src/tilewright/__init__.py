"""PyTorch's operators, written once in Triton.

The names in `__all__` are the public surface. Every submodule but `gemm`, `moe`, `nn` and `testing` is private.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

from tilewright import moved as _moved
from tilewright import startup as _startup
from tilewright.models import registration as _registration

if TYPE_CHECKING:
    from tilewright import gemm as gemm
    from tilewright import moe as moe
    from tilewright import nn as nn
    from tilewright.aot.crosscompile import compile as compile
    from tilewright.core import InapplicableConstraint as InapplicableConstraint
    from tilewright.custom.kernel_op.decorator import kernel_op as kernel_op
    from tilewright.custom.pointwise import pointwise as pointwise
    from tilewright.models.checkpoints.loading import load as load
    from tilewright.models.patch import patch as patch
    from tilewright.models.warm import warm as warm
    from tilewright.operators.matmul import matmul as matmul
    from tilewright.runtime.report import report as report
    from tilewright.runtime.switch import disable as disable
    from tilewright.runtime.switch import enable as enable
    from tilewright.runtime.switch import enabled as enabled
    from tilewright.runtime.switch import ops as ops
    from tilewright.targets.lookup import target as target
    from tilewright.verification import verify as verify

__version__ = "0.1.0"

# Loaded on first use, so that importing the package costs nothing and touches no GPU.
_HOMES = {
    "InapplicableConstraint": "core",
    "compile": "aot.crosscompile",
    "disable": "runtime.switch",
    "enable": "runtime.switch",
    "enabled": "runtime.switch",
    "kernel_op": "custom.kernel_op.decorator",
    "load": "models.checkpoints.loading",
    "matmul": "operators.matmul",
    "ops": "runtime.switch",
    "patch": "models.patch",
    "pointwise": "custom.pointwise",
    "report": "runtime.report",
    "target": "targets.lookup",
    "verify": "verification",
    "warm": "models.warm",
}
__all__ = sorted([*_HOMES, "gemm", "moe", "nn"])


def __getattr__(name: str) -> Any:
    if name not in _HOMES and name not in ("gemm", "moe", "nn", "testing"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tilewright.setting_up import setting_up

    with setting_up():
        module = import_module(f"{__name__}.{_HOMES.get(name, name)}")
    globals()[name] = getattr(module, name) if name in _HOMES else module
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


_moved.install()
_registration.register_with_transformers()
_startup.enable_if_asked()
