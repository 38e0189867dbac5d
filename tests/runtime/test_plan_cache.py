import weakref
from dataclasses import replace

import pytest
import torch
from support import DEVICE, DryDevice, current_device, ours, randn, run_ours, served, standing_in, tensor, with_target
from support.compare import assert_agrees

import tilewright as tw
from tilewright.core import REGISTRY, Number, Planner, Policy, Spec
from tilewright.runtime import native, override
from tilewright.runtime.device import Device
from tilewright.targets import SM90

pytestmark = pytest.mark.quick


@pytest.fixture
def misses(monkeypatch):
    """One entry for each time that the native module called into Python."""
    calls = []
    monkeypatch.setattr(override, "Planner", lambda *args: calls.append(args) or Planner(*args))
    native.load().clear_plans()
    return calls


def test_hits_and_cached_declines_stay_out_of_python(misses):
    x, z = randn(7), torch.view_as_complex(randn(7, 2))
    results, report = run_ours(lambda: [(x * factor, z * z) for factor in (0.5, 0.25, -3.0)])
    assert (len(misses), report.ran, report.declined) == (2, {"mul.Tensor": 3}, {"mul.Tensor": 3})
    assert torch.equal(results[2][0], x * -3) and torch.equal(results[2][1], z * z)


def test_calls_that_differ_in_one_thing_do_not_share_a_plan():
    base = torch.arange(1, 66, dtype=torch.int32, device=DEVICE)
    x = base[:64].view(8, 8)
    others = [2, 2.0, True, tensor(2.0, torch.float64), torch.tensor(2.0, dtype=torch.float64), tensor([2])]
    others += [x, x.t(), base[1:].view(8, 8), x[:1], x[:, :1], x.view(torch.float32)]
    for other in others:
        assert_agrees(served(torch.mul, x, other), x * other)
    for mode in (None, "floor", "trunc"):
        assert_agrees(served(torch.div, -x, 2, rounding_mode=mode), torch.div(-x, 2, rounding_mode=mode))


def test_the_policy_is_part_of_the_key(misses):
    x = randn(3)
    for mode, deterministic in [("fast", False), ("all", False), ("all", True), ("fast", False)]:
        torch.use_deterministic_algorithms(deterministic)
        with ours(mode=mode, include="neg"):
            x.neg()
    assert [policy for _, policy, *_ in misses] == [Policy("fast"), Policy("all"), Policy("all", deterministic=True)]


def test_the_cache_is_bounded_and_keeps_what_is_in_use(misses):
    core, x = native.load(), randn(3)
    core.set_audit(False)
    with standing_in(DryDevice(SM90)), ours():
        for length in range(1000):
            x.new_zeros(length, 0), x.new_zeros(length, 0)
        assert core.plan_count() < 10  # a shape that never comes back takes no place
        for start in range(0, 2 * core.plan_capacity, 500):
            for length in [*range(start, start + 500)] * 2:
                x.new_zeros(length, 0), x.neg()
        assert core.plan_capacity // 2 <= core.plan_count() <= core.plan_capacity
    assert len(misses) < 10


def test_a_general_plan_is_filled_in_once_for_a_run_of_equal_calls():
    core, x = native.load(), randn(3)
    with standing_in(DryDevice(SM90)), ours():
        for length in range(2, 10):
            x.new_zeros(length, 0)
        _, before = core.general_counts()
        shapes = [x.new_zeros(length, 0).shape for length in range(10, 300) for _ in range(4)]
        assert core.general_counts()[1] - before == 290
    assert shapes == [(length, 0) for length in range(10, 300) for _ in range(4)]


def test_a_kernel_that_fails_to_compile_is_a_decline_with_one_warning():
    class Broken(Device):
        def _load(self, variant):
            raise RuntimeError("ptxas fell over")

    x = randn(6)
    with standing_in(Broken(SM90)), pytest.warns(RuntimeWarning, match="ptxas fell over") as warnings:
        results, report = run_ours(lambda: [x.cosh(), x.cosh(), x[1:].cosh()])
    assert len(warnings) == 1
    assert report.reasons == {"cosh": {"its kernel failed to compile": 3}}
    assert torch.equal(results[0], x.cosh())


@pytest.mark.filterwarnings("ignore:Tilewright")
def test_a_failed_compile_keeps_no_tensor_alive():
    class Broken(Device):
        def _load(self, variant):
            raise RuntimeError("ptxas fell over")

    def step():
        x = torch.empty(6, device=DEVICE)
        x.sinh()
        return weakref.ref(x)

    with standing_in(Broken(SM90)):
        tensor, report = run_ours(step)
        assert report.declined == {"sinh": 1} and tensor() is None


def test_a_dtype_that_the_target_lacks_is_declined():
    x = randn(3, dtype=torch.float64)
    with with_target(replace(current_device().target, name="chip", missing_dtypes=frozenset({torch.float64}))):
        result, report = run_ours(x.neg)
    assert report.reasons == {"neg": {"chip has no float64": 1}} and torch.equal(result, -x)


def test_a_plan_can_be_made_printed_and_compared_without_tensors():
    def plan(length):
        p = Planner(SM90, Policy(), tensor_count=1)
        x = Spec(0, torch.bfloat16, (length,), (1,))
        return p.finish(REGISTRY["mul.Scalar"].planner(p, x, Number(0, torch.float64)))

    assert "mul.Scalar" in tw.ops()
    assert plan(4096) == plan(4096) != plan(4097)
    allocate, launch, result = str(plan(4096)).splitlines()
    assert (allocate, result) == ("t1 = empty(bfloat16[4096], strides=(1,))", "return (t1)")
    assert launch.startswith("pointwise[") and "(t1, t0, float32(n0))" in launch and "FORMULA=mul" in launch
