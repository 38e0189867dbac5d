"""Every planner obeys the profile. Kernels run through the interpreter, even where there is a GPU."""

import random
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import declared_cases
import pytest
import target_matrix
import torch
import torch.nn.functional as F
from support import standing_in
from support.calls import POINTWISE, calls, invoke, out_count, outcome, tensor_arguments
from support.delta_net import assert_near, assert_near_exact, convolution, delta_rule

import tilewright as tw
from tilewright.aot import dry_run
from tilewright.compiler.variant import Variant
from tilewright.core import Decline, Planner, Policy
from tilewright.operators.causal_conv import causal_conv1d_update
from tilewright.operators.sample import Sample
from tilewright.runtime.device import Device
from tilewright.targets import NAMED, VENDORS, interpreting

# 12 programs at most, one warp, no int64 and no fp64.
TIGHT = tw.target(Path(__file__).parent / "samples" / "profile-v1.toml")
TWO_PROGRAMS = replace(VENDORS["ascend"], max_grid=(2, 1, 1))
TARGETS = [*dict.fromkeys(NAMED.values()), *VENDORS.values(), TIGHT]
each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.name)


def ids_for(x):
    """An int32 for each row. A fill would pass its value as an int64."""
    return torch.tensor([row * 7 % len(x) for row in range(len(x))], dtype=torch.int32, device=x.device)


# Functions of a matrix. These are served at any size, by kernels that loop.
LOOPING = {
    "add": lambda x: x + x[0],
    "transpose": lambda x: x.t().contiguous(),
    "cast": lambda x: x.half(),
    "strided": lambda x: x[:, ::2].exp(),
    "sum": lambda x: x.sum(),
    "outer mean": lambda x: x.mean(0),
    "amax": lambda x: x.amax(1),
    "var": lambda x: x.var(1),
    "softmax": lambda x: x.softmax(1),
    "layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "mm": lambda x: x[:40] @ x[:48].t(),
    "foreach": lambda x: torch._foreach_mul([x, x[0]], 0.5),
    "foreach_norm": lambda x: torch._foreach_norm([x[0]] * 13),
    "cat": lambda x: torch.cat([x, x], 1),
    "tril": lambda x: x.tril(),
    "pad": lambda x: F.pad(x, (1, 2)),
    "cumsum": lambda x: x.cumsum(1),
    "index_select": lambda x: x.index_select(0, ids_for(x)),
    "index_add": lambda x: x.index_add(0, ids_for(x), x),
}
# These loop too, and need int64.
WITH_INT64 = {
    "argmax": lambda x: x.argmax(1),
    "nll_loss": lambda x: F.nll_loss(x.view(-1, 4), x.view(-1, 4).argmax(1)),
    "topk": lambda x: x.topk(3),
    "topk by threshold": lambda x: x.view(2, -1).topk(20),
    "sort": lambda x: x.sort(stable=True),
    "long sort": lambda x: x.view(2, -1).half().sort(stable=True),
    "long cumsum": lambda x: (x > 0).view(-1).cumsum(0),
    "embedding gradient": lambda x: torch.ops.aten.embedding_dense_backward(x, x.argmax(1) % 5, 5, -1, False),
}
# These need float64.
OTHERS = {
    "double": lambda x: x.double(),
}
_TILED_AS_POINTWISE = (
    "pointwise",
    "tilewright_cat",
    "tilewright_triangle",
    "tilewright_gather",
    "tilewright_foreach_p",
)


def assert_within(target, launch):
    assert all(size <= most for size, most in zip(launch.grid, target.max_grid)), launch
    assert launch.num_warps <= target.max_warps, launch
    assert not target.missing_dtypes & {argument.dtype for argument in Variant(launch).arguments}, launch
    assert launch.constants.get("INDEX") not in target.missing_dtypes, launch
    if target.pointwise.max_tile and launch.kernel.__name__.startswith(_TILED_AS_POINTWISE):
        assert launch.constants["ROWS"] * launch.constants["COLUMNS"] <= target.pointwise.max_tile, launch


class WatchedDevice(Device):
    def __init__(self, target):
        super().__init__(interpreting(target))
        self.launches = []

    def launcher(self, launch):
        self.launches.append(launch)
        return super().launcher(launch)


def run_under(target, function):
    """The report and the launches of a call, which must give PyTorch's result within the target's limits."""
    expected = function()
    tw.report(reset=True)
    with standing_in(WatchedDevice(target), ("cpu", -1)) as device, tw.enabled("all", device="cpu"):
        actual = function()
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3, equal_nan=True)
    for launch in device.launches:
        assert_within(target, launch)
    return tw.report(), device.launches


@each_target
def test_a_share_of_the_operators(target):
    seeded, x = random.Random(target.name), torch.randn(18, 40)
    for name in seeded.sample(sorted(LOOPING), 2):
        report, launches = run_under(target, lambda name=name: LOOPING[name](x))
        assert launches and report.ran and not report.declined, (name, report)
    for name in seeded.sample(sorted(WITH_INT64 | OTHERS), 1):
        report, _ = run_under(target, lambda name=name: (WITH_INT64 | OTHERS)[name](x))
        assert all("target's limit" in why or " has no " in why for each in report.reasons.values() for why in each)
    ran = 0
    for name in seeded.sample([name for name in POINTWISE if not out_count(name)], 5):
        arguments = seeded.choice(calls(name, [torch.rand(4, 36) + 0.1 for _ in tensor_arguments(name)]))
        if not isinstance(outcome(invoke(name, arguments)), Exception):
            ran += name in run_under(target, lambda name=name, given=arguments: invoke(name, given)())[0].ran
    assert ran >= 3


@pytest.mark.parametrize("name", LOOPING)
def test_twelve_programs_of_one_warp_do_the_work_of_more(name):
    x = torch.randn((53, 40) if name in ("var", "amax") else (210, 260))  # the interpreter is slow to merge their lanes
    report, launches = run_under(TIGHT, lambda: LOOPING[name](x))
    assert launches and report.ran and not report.declined, report


@pytest.mark.parametrize("name", WITH_INT64)
def test_two_programs_do_the_work_of_more(name):
    x = torch.randn((18, 1000) if name in ("topk by threshold", "long sort", "long cumsum") else (18, 128))
    report, launches = run_under(TWO_PROGRAMS, lambda: WITH_INT64[name](x))
    assert launches and report.ran and not report.declined, report


@pytest.mark.parametrize("case", target_matrix.ATEN)
def test_no_kernel_of_pytorchs_operators_is_declined_for_the_grid(case):
    calls = target_matrix.calls_of(case, TWO_PROGRAMS)
    assert calls and not [call.op for call in calls if "grid" in (dry_run.plan(call, TWO_PROGRAMS).declined or "")]


@pytest.mark.parametrize("case", declared_cases.CASES)
def test_our_own_operators_are_planned_on_two_programs(case):
    target = replace(TWO_PROGRAMS, has_tma=case == "persistent product")
    calls = target_matrix.calls_of(case, target)
    assert calls and not [(call.op, reason) for call in calls if (reason := dry_run.plan(call, target).declined)]


@pytest.fixture
def two_programs():
    with standing_in(WatchedDevice(TWO_PROGRAMS), ("cpu", -1)) as device:
        yield device


def kernels_that_looped(device):
    """The names of those that were given more tiles than programs."""
    tiles = [(launch, dict(zip(launch.kernel.arg_names, launch.args)).get("tiles")) for launch in device.launches]
    return {launch.kernel.__name__ for launch, count in tiles if isinstance(count, int) and count > launch.grid[0]}


def test_a_causal_convolution_on_two_programs(two_programs):
    x, weight, state = torch.randn(3, 5, 8).mT, torch.randn(8, 2), torch.randn(3, 8, 2)
    given = {"x": x, "weight": weight, "bias": torch.randn(8), "initial_state": state}
    assert_near_exact(tw.nn.causal_conv1d, convolution, given, torch.float32)
    exact = convolution(x.double(), weight.double(), initial_state=state.double())
    assert_near(causal_conv1d_update(x, state, weight), exact, torch.float32)
    assert torch.equal(state, x[:, :, -2:])
    assert kernels_that_looped(two_programs) >= {
        "tilewright_causal_conv",
        "tilewright_causal_conv_backward",
        "tilewright_causal_conv_update",
    }


def delta_rule_inputs(batch, length):
    given = {name: torch.randn(batch, length, 1, 16) for name in "qkv"}
    gates = {"g": -torch.rand(batch, length, 1), "beta": torch.rand(batch, length, 1)}
    return given | gates | {"initial_state": torch.randn(3, 1, 16, 16), "normalize_qk": True}


@pytest.mark.parametrize(
    ("shape", "bounds", "kernels"),
    [
        # The first program meets an empty chunk before a full one.
        ((1, 9), [0, 0, 4, 9], ["spans", "prepare", "scan", "scan_backward", "pair_gradients", "gradients"]),
        ((3, 2), None, ["recurrent"]),
    ],
    ids=["packed", "recurrent"],
)
def test_the_delta_rule_on_two_programs(shape, bounds, kernels, two_programs):
    given = delta_rule_inputs(*shape) | {"cu_seqlens": bounds and torch.tensor(bounds)}
    assert_near_exact(partial(tw.nn.gated_delta_rule, output_final_state=True), delta_rule, given, torch.float32)
    assert kernels_that_looped(two_programs) >= {f"tilewright_delta_rule_{name}" for name in kernels}


def test_the_last_document_is_checked_on_two_programs(two_programs):
    with pytest.raises(Exception, match="cu_seqlens must rise from 0 to the number of tokens"):
        tw.nn.gated_delta_rule(**delta_rule_inputs(1, 9), cu_seqlens=torch.tensor([0, 2, 4, 8]))


@pytest.mark.parametrize("top_k", [0, 5])
def test_sampling_on_two_programs(top_k, two_programs):
    logits, noise = torch.randn(3, 300) * 3, torch.empty(3, 300).exponential_()
    options = {"temperature": 0.7, "top_k": top_k, "tail": 0.287, "min_p": 0.0, "penalty": 9.0}
    call = Sample(logits, logits.topk(4).indices, noise, **options, seed=0, offset=0, threads=256)
    assert torch.equal(Sample.call(*Sample.call.arguments_of(call)), call.reference())
    assert kernels_that_looped(two_programs) == {
        "tilewright_mark_seen",
        "tilewright_summarize_groups",
        "tilewright_choose_token",
    }


# Functions of [20, 16, 16] that take no int64, with their gradients.
LAYERS = {
    "attention": lambda x: tw.nn.attention(x[None, :14], x[None, :7], x[None, 7:14], causal=True),
    "masked attention": lambda x: tw.nn.attention(x[None, :2], x[None, 2:4], x[None, 4:6], x[6] > 0),
    "rms_norm": lambda x: tw.nn.rms_norm(x, x[0, 0]),
    "rope": lambda x: tw.nn.rope(x[None], x[None, :4], x[:1].detach().cos(), x[:1].detach().sin())[0],
    "swiglu": lambda x: tw.nn.swiglu(x, x.flip(0)),
}


def assert_layer_is_right(target, name):
    x = torch.randn(20, 16, 16, requires_grad=True)

    def both_ways():
        return (y := LAYERS[name](x)), torch.autograd.grad(y, x, y.detach())

    expected = both_ways()
    with standing_in(WatchedDevice(target), ("cpu", -1)) as device:
        torch.testing.assert_close(both_ways(), expected, rtol=1e-3, atol=1e-3)
    assert device.launches
    for launch in device.launches:
        assert_within(target, launch)


@pytest.mark.parametrize("name", LAYERS)
def test_the_layers_under_the_tightest_profile(name):
    assert_layer_is_right(TIGHT, name)


@pytest.mark.parametrize("vendor", VENDORS)
def test_the_layers_under_each_vendor(vendor, request):
    if not request.config.getoption("--every-sample"):
        pytest.skip("slow: runs with --every-sample")
    for name in LAYERS:
        assert_layer_is_right(VENDORS[vendor], name)


def test_a_layer_that_needs_a_missing_dtype_names_it():
    x = torch.randn(4, 16)
    for call in [
        lambda: tw.nn.linear_cross_entropy(x, x, torch.arange(4)),
        lambda: tw.moe.route(x, 2),
    ]:
        with standing_in(WatchedDevice(TIGHT), ("cpu", -1)), pytest.raises(ValueError, match="acme-1 has no int64"):
            call()


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (WITH_INT64["argmax"], "acme-1 has no int64"),
        (OTHERS["double"], "acme-1 has no float64"),
        (lambda x: x.abs().to(torch.uint8), "acme-1 has no int64"),
    ],
)
def test_what_cannot_fit_is_declined_with_its_reason(function, reason):
    x = torch.randn(100, 260)
    report, _ = run_under(TIGHT, lambda: function(x))
    assert {why for reasons in report.reasons.values() for why in reasons} == {reason}


@each_target
def test_plans_for_large_tensors(target):
    lacks_int64 = torch.int64 in target.missing_dtypes
    for shape in [(4096, 4096), (64, 2**17 + 1)]:
        x = torch.empty(shape, dtype=torch.float16, device="meta")
        for name, function in (LOOPING | WITH_INT64 | OTHERS).items():
            for call in dry_run.calls_of(lambda function=function, x=x: function(x), target, Policy("all")):
                result = dry_run.plan(call, target)
                assert result.plan or name in OTHERS or (name in WITH_INT64 and lacks_int64), (name, result.declined)
                for launch in result.plan.launches if result.plan else ():
                    assert_within(target, launch)


def test_offsets_of_64_bits_are_declined_without_int64():
    (call,) = dry_run.calls_of(torch.empty(2**31, device="meta").neg, TIGHT, Policy("all"))
    assert dry_run.plan(call, TIGHT).declined == "acme-1 has no int64"


def test_every_axis_of_a_grid_is_held():
    p = Planner(TIGHT, Policy(), 0)
    p.launch(None, (1, 2))
    with pytest.raises(Decline, match="grid"):
        p.finish(None)


def test_a_product_that_no_tile_fits_is_declined():
    x = torch.randn(64, 64)
    report, _ = run_under(replace(TIGHT, shared_bytes=1024), lambda: x @ x)
    assert report.reasons == {"mm": {"no tile of a product fits acme-1": 1}}


def test_a_pin_past_the_warp_limit_is_refused():
    with pytest.raises(tw.InapplicableConstraint, match="more warps than enflame's 4"):
        tw.gemm.plan(512, 512, 512, torch.float16, target="enflame", num_warps=8)


def test_privateuse1():
    script = Path(__file__).parent / "privateuse1_backend.py"
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
