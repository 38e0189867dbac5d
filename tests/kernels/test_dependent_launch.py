"""A kernel that starts before the one ahead of it has ended must wait before it touches memory."""

import ast
import importlib
import pkgutil
import runpy
import sys
from functools import cache

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

import tilewright as tw
from tilewright.kernels.lang import dependent_launch

pytestmark = pytest.mark.quick
WAIT = "wait_for_predecessor(PDL)"
ACCESSES = ("load", "store", "atomic_", "gather", "scatter", "make_tensor_descriptor", "inline_asm")
WRITES = ("store", "atomic_", "scatter")
HELPERS, DECODE = dependent_launch.__name__, "tilewright.kernels.decode."


def our_kernels():
    for package in ("aten", "kernels", "operators"):
        for found in pkgutil.walk_packages([f"{tw.__path__[0]}/{package}"], f"tilewright.{package}."):
            for value in vars(importlib.import_module(found.name)).values():
                if isinstance(value, JITFunction) and value.__module__ == found.name and "PDL" in value.arg_names:
                    yield value


def may_touch_memory(node, function, accesses=ACCESSES):
    """A call of one of the function's own parameters or locals could do anything."""
    for callee in [call.func for call in ast.walk(node) if isinstance(call, ast.Call)]:
        name = getattr(callee, "attr", None) or getattr(callee, "id", "")
        if isinstance(callee, ast.Name) and name in function.fn.__code__.co_varnames:
            return True
        try:
            value = eval(ast.unparse(callee), dict(function.get_capture_scope()))
        except NameError:  # a tensor's or a descriptor's method
            value = None
        if touches_memory(value.fn, accesses) if isinstance(value, JITFunction) else name.startswith(accesses):
            return True
    return False


@cache
def touches_memory(source, accesses):
    function = triton.jit(source)
    return not source.__module__.startswith("triton.") and may_touch_memory(
        function.parse().body[0], function, accesses
    )


def waits_first(kernel):
    """The wait must be unconditional, and no program may return before it: its successor waits only for this grid."""
    for statement in kernel.parse().body[0].body:
        if ast.unparse(statement) == WAIT:
            return True
        if may_touch_memory(statement, kernel) or any(isinstance(node, ast.Return) for node in ast.walk(statement)):
            return False
    return False


def waits_before_writing(statements, kernel):
    """On every path. A loop over a program's tiles runs at least once."""
    for statement in statements:
        callee = getattr(getattr(statement, "value", None), "func", None)
        callee = kernel.get_capture_scope().get(getattr(callee, "id", None))
        if ast.unparse(statement) == WAIT:
            return True
        if isinstance(statement, ast.If | ast.For):
            paths = [statement.body] + [statement.orelse] * isinstance(statement, ast.If)
            if all(waits_before_writing(path, kernel) for path in paths):
                return True
        elif isinstance(callee, JITFunction) and callee.__module__.startswith(DECODE) and "PDL" in callee.arg_names:
            return waits_before_writing(callee.parse().body[0].body, callee)
        if may_touch_memory(statement, kernel, WRITES) or isinstance(statement, ast.Return):
            return False
    return False


@triton.jit
def peek(x):
    return tl.load(x)


@triton.jit
def waits_too_late(x, PDL: tl.constexpr):
    value = peek(x)
    wait_for_predecessor(PDL)  # noqa: F821
    tl.store(x, value)


@triton.jit
def writes_on_one_path_first(x, PDL: tl.constexpr):
    if peek(x) > 0:
        wait_for_predecessor(PDL)  # noqa: F821
    tl.store(x, 0)


def test_a_decode_steps_kernels_may_read_early_but_write_only_after_their_wait():
    kernels = [kernel for kernel in our_kernels() if kernel.__module__.startswith(DECODE)]
    verdicts = {x: waits_before_writing(x.parse().body[0].body, x) for x in (*kernels, writes_on_one_path_first)}
    assert len(kernels) >= 3 and [x for x, waits in verdicts.items() if not waits] == [writes_on_one_path_first]


def test_each_of_our_kernels_waits_before_its_first_access():
    kernels = [kernel for kernel in our_kernels() if not kernel.__module__.startswith((HELPERS, DECODE))]
    assert len(kernels) > 30 and not waits_first(waits_too_late)
    assert [kernel.__name__ for kernel in kernels if not waits_first(kernel)] == []


def test_the_wait_imports_on_a_triton_without_nvidias_back_end(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton.language.extra.cuda", None)
    names = runpy.run_path(dependent_launch.__file__)
    assert "gdc_wait" not in names and names["wait_for_predecessor"].cache_key


@triton.jit(repr=lambda given: f"guarded_{given.constants['BLOCK']}", debug=True)
def guarded(x, count, BLOCK: tl.constexpr):
    if tl.program_id(0) * BLOCK >= count:
        return
    tl.device_assert(tl.load(x) >= 0, "negative")
    tl.store(x + tl.arange(0, BLOCK), 1)


@triton.jit(noinline=True)
def never_inlined(x):
    tl.store(x, 1)


@triton.jit
def takes_nothing():
    pass


def test_a_users_kernel_gains_the_wait_and_keeps_its_name_and_assertions():
    @tw.kernel_op(mutates="x")
    def fill(x: torch.Tensor) -> None:
        guarded[(2,)](x, x.numel(), BLOCK=64)
        never_inlined[(1,)](x)
        takes_nothing[(1,)]()

    ptx = {kernel.name: kernel.stages["ptx"] for kernel in tw.compile(fill, torch.empty(64), target="sm90")}
    waits = {name: "griddepcontrol.wait" in text for name, text in ptx.items()}
    assert waits == {"guarded_64": True, "never_inlined": False, "takes_nothing": True}
    assert ptx["guarded_64"].index("griddepcontrol.wait") < ptx["guarded_64"].index("ld.global")
    assert "__assertfail" in ptx["guarded_64"] and "launch_dependents" not in ptx["guarded_64"]
