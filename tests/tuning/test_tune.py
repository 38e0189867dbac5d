import itertools
from pathlib import Path

import pytest
import torch
from support import DEVICE, INDEX, ON_GPU, DryDevice, current_device, ours, randn, standing_in
from support.commands import fails, succeeds

from tilewright.kernels.gemm import GemmConfig, Layout, Problem, as_pins, rank
from tilewright.runtime.ambient import current_pins, pinned
from tilewright.tuning import timing
from tilewright.tuning.scratch_product import ScratchProduct

PROBLEM = Problem(8, 32, 64, torch.bfloat16, torch.bfloat16)
TUNE = ("--device", DEVICE, "--candidates", 2)


@pytest.fixture
def shapes(tmp_path):
    (path := tmp_path / "shapes.csv").write_text("M,N,K\n8,32,64\n7,32,64\n")
    return path


@pytest.fixture
def configs(store):
    return [candidate.config for candidate in rank(PROBLEM, current_device().target).candidates[:2]]


def _set_times(monkeypatch, times, stock):
    by_pins = {as_pins(config, {}): time for config, time in times.items()} | {(): stock}
    for clock in ("gpu_time", "host_time", "wall_time"):
        monkeypatch.setattr(timing, clock, lambda call: by_pins[current_pins()])


def _winners(store):
    entries, skipped = store.read()
    assert not skipped
    return [entry.winner for entry in entries]


@pytest.mark.parametrize(("stock", "beats_stock"), [(7.0, True), (5.0, False)])
def test_the_quickest_is_stored_and_then_launched(store, restart, shapes, configs, monkeypatch, stock, beats_stock):
    _set_times(monkeypatch, {configs[0]: 9.0, configs[1]: 6.0}, stock)
    assert "1.50x the planner's pick" in succeeds("tune", shapes, *TUNE)
    assert _winners(store) == [(PROBLEM, configs[1], 6.0, stock, beats_stock)]

    restart()
    x, w = randn(6, 64, dtype=torch.bfloat16), randn(32, 64, dtype=torch.bfloat16)
    device = DryDevice(current_device().target)
    device.winners = current_device().winners
    with standing_in(device), ours(include="mm"):
        x @ w.T
        with pinned(as_pins(configs[1], {})):
            x @ w.T
    half = len(device.launches) // 2
    assert half and device.launches[:half] == device.launches[half:]


def test_a_second_run_skips_what_is_stored_unless_asked(store, restart, shapes):
    assert "Stored 1" in succeeds("tune", shapes, *TUNE)
    restart()
    assert "Already tuned: 1 of 1" in succeeds("tune", shapes, *TUNE)
    assert "Stored 1" in succeeds("tune", shapes, *TUNE, "--again") and len(_winners(store)) == 1


def _break(monkeypatch, faults):
    run = ScratchProduct.run
    monkeypatch.setattr(
        ScratchProduct,
        "run",
        lambda self: faults.get(GemmConfig(**dict(current_pins())), lambda product, run: run(product))(self, run),
    )


def _one_element_off(product, run):
    run(product)
    product._out[0, -1, -1] += 0.25


def _does_not_compile(product, run):
    raise RuntimeError("out of registers")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (_one_element_off, "its result is wrong"),
        (lambda product, run: None, "its result is wrong"),
        (_does_not_compile, "it did not run: out of registers"),
    ],
    ids=["wrong", "writes nothing", "fails"],
)
def test_a_bad_candidate_is_rejected_however_quick(store, shapes, configs, monkeypatch, fault, reason):
    _set_times(monkeypatch, {configs[0]: 9.0, configs[1]: 1.0}, 5.0)
    _break(monkeypatch, {configs[1]: fault})
    assert f"rejected {configs[1]}: {reason}" in succeeds("tune", shapes, *TUNE)
    assert _winners(store)[0].config == configs[0]


def test_nothing_is_stored_if_every_candidate_is_wrong(store, shapes, configs, monkeypatch):
    _break(monkeypatch, dict.fromkeys(configs, _one_element_off))
    assert "every candidate was rejected" in fails("tune", shapes, *TUNE) and not _winners(store)


def test_a_workload_is_tuned_without_the_ops_that_made_it(store):
    succeeds("tune", Path(__file__).parent / "samples/workload-v1.json", *TUNE)
    assert sorted(winner.problem.gated for winner in _winners(store)) == [False, True]


_KINDS = [
    *(PROBLEM._replace(x=x, w=w) for x, w in itertools.product(Layout, repeat=2)),
    PROBLEM._replace(m=1),
    Problem(3, 17, 33, torch.float64, torch.float64, 2, Layout.UNALIGNED, Layout.UNALIGNED, out_aligned=False),
    Problem(8, 32, 64, torch.float32, torch.float32, out_aligned=False, low_precision=True),
    Problem(8, 24, 64, torch.float16, torch.float32, w=Layout.LINE_MAJOR, gated=True),
    Problem(16, 32, 64, torch.float8_e4m3fn, torch.bfloat16, low_precision=True),
]


@pytest.mark.parametrize("problem", _KINDS, ids=str)
def test_scratch_tensors_stand_for_every_kind_of_product(problem):
    target = current_device().target
    if problem.dtype.itemsize == 1 and problem.dtype not in target.gemm.fp8_dtypes:
        pytest.skip("this card has no such fp8")
    assert ScratchProduct(problem, target, torch.device(DEVICE, max(INDEX, 0))).is_right()


def test_a_product_that_is_too_large_does_not_stop_the_others(store, shapes):
    shapes.write_text("2000000000,2000000000,2000000000\n8,32,64\n")
    assert "not tuned" in fails("tune", shapes, *TUNE) and _winners(store)[0].problem == PROBLEM


def test_a_store_that_cannot_be_written_is_refused_before_any_timing(store, shapes):
    store.folder.write_text("a file in the folder's place")
    output = fails("tune", shapes, *TUNE)
    assert "TILEWRIGHT_CACHE_DIR" in output and "8x32x64" not in output


@pytest.mark.skipif(ON_GPU, reason="there is one")
def test_tune_needs_a_gpu_unless_told_to_interpret(shapes):
    assert "needs a GPU" in fails("tune", shapes)
