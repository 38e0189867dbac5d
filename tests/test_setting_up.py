"""The shortcuts that shorten a first request change nothing else."""

import gc
import inspect
import subprocess
import sys

import pytest
from triton.runtime.jit import JITCallable

from tilewright.imports import import_submodules
from tilewright.kernels.pointwise.formula import Formula
from tilewright.setting_up import setting_up, source_lines

pytestmark = pytest.mark.quick


def test_each_kernels_source_is_what_inspect_gives():
    for package in ("kernels", "aten", "operators"):
        import_submodules(f"tilewright.{package}")
    values = [
        x for name in list(sys.modules) if name.startswith("tilewright.") for x in vars(sys.modules[name]).values()
    ]
    functions = [x.jit if isinstance(x, Formula) else x for x in values]
    ours = {x.fn for x in functions if isinstance(x, JITCallable)}
    assert len(ours) > 400
    assert [x for x in ours if source_lines(x) != inspect.getsourcelines(x)] == []


@pytest.mark.parametrize("collects", [True, False])
def test_the_collector_and_inspect_are_left_as_they_were(collects):
    stock = inspect.getsourcelines
    gc.enable() if collects else gc.disable()
    try:
        with pytest.raises(KeyError), setting_up(), setting_up():
            raise KeyError
        assert (gc.isenabled(), inspect.getsourcelines) == (collects, stock)
    finally:
        gc.enable()


def test_patching_imports_only_what_the_model_needs_and_keeps_frozen_objects_frozen():
    script = """
import gc, sys, torch, tilewright as tw
gc.freeze()
assert tw.patch(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.GELU(), torch.nn.LayerNorm(8))).changed
assert gc.isenabled() and gc.get_freeze_count() > 10_000
assert not {"tilewright.operators.delta_rule", "tilewright.operators.moe.route"} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
