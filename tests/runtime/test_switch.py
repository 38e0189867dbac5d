import subprocess
import sys

import pytest
import torch
from support import DEVICE, ON_GPU, ours, randn, run_ours

import tilewright as tw
from tilewright.core import REGISTRY

pytestmark = pytest.mark.quick


def _ran(x):
    tw.report(reset=True)
    (x + x).neg().add_(1)
    return set(tw.report().ran)


def test_disable_restores_the_dispatcher_exactly():
    def tables():
        return [torch._C._dispatch_dump(op.overload.name()) for op in REGISTRY.values() if op.runs_on(DEVICE)]

    before = tables()
    tw.enable(device=DEVICE)
    tw.enable(device=DEVICE, mode="all")
    assert all("Tilewright" in table for table in tables())
    tw.disable()
    assert tables() == before
    assert not _ran(randn(4))


def test_enabled_nests_and_restores():
    x = randn(4)
    tw.enable(device=DEVICE, include="neg")
    with ours():
        with pytest.raises(KeyError), ours(exclude=["add"]):
            assert _ran(x) == {"neg"}
            raise KeyError
        assert _ran(x) == {"add.Tensor", "add_.Tensor", "neg"}
        tw.disable()
        assert not _ran(x)
    assert _ran(x) == {"neg"}


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["add"], {"add.Tensor", "add_.Tensor"}),
        (["add_"], {"add_.Tensor"}),
        (["add.Tensor", "neg.default"], {"add.Tensor", "neg"}),
        (["aten::neg", torch.ops.aten.add.Tensor], {"add.Tensor", "neg"}),
        (torch.ops.aten.add, {"add.Tensor", "add_.Tensor"}),
        ([], set()),
    ],
)
def test_include_and_exclude(names, expected):
    x = randn(4)
    with ours(include=names):
        assert _ran(x) == expected
    with ours(exclude=names):
        assert _ran(x) == {"add.Tensor", "add_.Tensor", "neg"} - expected


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"include": ["sillu"]}, ValueError, "Did you mean 'silu'"),
        ({"exclude": "add.tensor"}, ValueError, "Did you mean 'add.Tensor'"),
        ({"include": ["qqqq"]}, ValueError, r"tilewright.ops\(\)"),
        ({"mode": "quick"}, ValueError, "'fast' or 'all'"),
        ({"device": "meta"}, ValueError, "not available"),
    ],
)
def test_bad_settings_change_nothing(settings, error, message):
    tw.enable(device=DEVICE, include=["neg"])
    with pytest.raises(error, match=message):
        tw.enable(**{"device": DEVICE, **settings})
    assert _ran(randn(4)) == {"neg"}


def test_batch_invariance_overrules_the_fast_mode():
    x = randn(1, 8193, dtype=torch.bfloat16)
    for batch_invariant in (False, True):
        tw.report(reset=True)
        with ours(mode="fast", batch_invariant=batch_invariant):
            x.softmax(-1)
        assert ("_softmax" in tw.report().ran) is batch_invariant


@pytest.mark.skipif(ON_GPU, reason="needs a machine without an accelerator")
def test_without_an_accelerator_there_is_one_warning():
    with pytest.warns(RuntimeWarning, match="no accelerator") as warnings:
        tw.enable()
    assert len(warnings) == 1
    assert not _ran(randn(4))


def test_a_public_name_covers_the_backward_too():
    x = randn(2, 4).requires_grad_()
    with ours(include=["softmax", "layer_norm"]):
        torch.nn.functional.layer_norm(x.softmax(1), [4]).sum().backward()
    ran = set(tw.report().ran)
    assert ran == {"_softmax", "_softmax_backward_data", "native_layer_norm", "native_layer_norm_backward"}


def test_the_report_says_what_ran_and_why_not():
    x, z = randn(4), torch.view_as_complex(randn(4, 2))
    _, report = run_ours(lambda: [x * x, x * 2, z * z])
    assert (report.ran, report.declined) == ({"mul.Tensor": 2}, {"mul.Tensor": 1})
    assert report.reasons == {"mul.Tensor": {"complex64 is not served": 1}}
    assert str(report).splitlines()[2].split() == ["mul.Tensor", "2", "1", "complex64", "is", "not", "served", "(1)"]
    assert tw.report(reset=True) == report
    assert (tw.report().ran, tw.report().declined, tw.report().compiles) == ({}, {}, 0)


def test_import_is_light_and_the_switch_is_silent():
    script = f"""
import sys, torch, tilewright
assert not {{"triton", "rich", "typer", "matplotlib", "transformers"}} & set(sys.modules)
assert not torch.cuda.is_initialized()
tilewright.enable(device="{DEVICE}")
print((torch.ones(2, device="{DEVICE}") + 1).tolist(), sorted(tilewright.report().ran))
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout, result.stderr) == (0, "[2.0, 2.0] ['add.Tensor', 'ones']\n", "")
