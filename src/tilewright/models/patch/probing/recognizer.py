"""Remembers what each probe found, for as long as that holds."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.nn.utils.parametrize import is_parametrized

from tilewright.models.patch.probing.dependencies import Dependencies, out_of_hub_wrapper
from tilewright.models.patch.probing.probe import Mismatch, Probe
from tilewright.runtime.switch import off_on_cpu

Form = TypeVar("Form")

CHANGED = "it, or something that it uses, changed after the patch"
_PARAMETRIZED = "it has a parametrization, such as an adapter on its weight"
# For one function and class. A setting that changes on every step would otherwise be probed for ever.
_MAX_FINDINGS = 64
_dependencies: list[Dependencies] = []  # by number, which is all that torch.compile can pass to a constant function


class _Finding:
    def __init__(self, dependencies: Dependencies, form: Any) -> None:
        self.dependencies, self.form, self.number = dependencies, form, len(_dependencies)
        self.holds = dependencies.hold_for
        self.settings = [(path.split("."), value) for path, value in dependencies.settings.items()]
        _dependencies.append(dependencies)

    def holds_when_compiled(self, module: nn.Module | None) -> bool:
        """torch.compile follows these reads, and compiles again if one changes."""
        for path, expected in self.settings:
            value = module
            for name in path:
                value = getattr(value, name, None)
            if value != expected:
                return False
        return _code_is_unchanged(self.number)


@torch.compiler.assume_constant_result
def _code_is_unchanged(number: int) -> bool:
    return _dependencies[number].code_is_unchanged()


def in_isolation(function: Callable[..., Form], *args: Any) -> Form:
    """A new thread has none of the caller's modes, autocast, default device or checkpointing hooks."""
    with off_on_cpu(), ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *args).result()


class Recognizer(Generic[Form]):
    """Finds one kind of form, such as a norm's. `find_form` returns it, or raises Mismatch."""

    def __init__(self, find_form: Callable[[Probe], Form], takes_children: bool = False) -> None:
        self._find_form, self._takes_children = find_form, takes_children
        self._findings: dict[Any, dict[type, list[_Finding]]] = {}  # by function, and by the class of module

    def learn(self, function: Any, module: nn.Module | None = None) -> Form | str:
        """Returns the form of `function(module, ...)`, or why it has none."""
        self._findings.setdefault(function, {}).setdefault(type(module), [])
        return self.form(function, module)

    def form(self, function: Any, module: nn.Module | None = None) -> Form | str:
        """As `learn`, but quick, and for a function that `patch` has seen. It probes again after a change."""
        findings = self._findings.get(function, {}).get(type(module))
        if findings is None:  # a parametrization gives its module another class
            return _PARAMETRIZED if module is not None and is_parametrized(module) else CHANGED
        if is_dynamo_compiling():
            for finding in findings:
                if finding.holds_when_compiled(module):
                    return finding.form
            return CHANGED
        for finding in findings:
            if finding.holds(module):
                return finding.form
        if len(findings) >= _MAX_FINDINGS:
            return CHANGED
        findings.append(in_isolation(self._probe, function, module))
        return findings[-1].form

    def _probe(self, function: Any, module: nn.Module | None) -> _Finding:
        dependencies = Dependencies(function, module)
        try:
            if dependencies.obstacle:
                raise Mismatch(dependencies.obstacle)
            if dependencies.children and not self._takes_children:
                raise Mismatch(f"it calls its `{dependencies.children[0]}`")
            form: Form | str = self._find_form(Probe(out_of_hub_wrapper(function), module, dependencies))
        except Mismatch as mismatch:
            form = str(mismatch)
        except Exception as error:  # the user's code may raise anything
            form = f"it does not take a probe's inputs ({type(error).__name__}: {str(error)[:80]})"
        return _Finding(dependencies, form)
