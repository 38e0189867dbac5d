from functools import partial

import pytest
import torch
from rich.console import Console
from support import DEVICE

from tilewright.aot import build
from tilewright.bench import runner
from tilewright.bench.operators import drawn
from tilewright.cli import bench as command
from tilewright.targets import SM90
from tilewright.tuning import timing


def _names(seed):
    return [case.name for case in drawn.cases(seed)]


def test_a_seed_repeats_its_cases_and_shares_few_with_another():
    assert _names(0) == _names(0) and len(set(_names(0))) == 100
    assert len(set(_names(0)) & set(_names(1))) < 5


@pytest.mark.parametrize("seed", range(3))
def test_full_sized_cases_are_valid_and_fit_a_card(seed):
    for case in drawn.cases(seed):
        inputs = [operand.make("meta") for operand in case.operands]
        assert [x.shape for x in inputs] == [operand.shape for operand in case.operands]
        assert sum(x.nbytes for x in (*inputs, case.function(*inputs))) < 2**34, case.name


def test_each_layout_differs_from_the_contiguous_one():
    def layout(name):
        x = drawn.Operand((3, 8), torch.float32, name).make(DEVICE)
        return x.stride(), x.storage_offset()

    assert list(map(layout, ["transposed", "sliced", "offset"])) == [((1, 3), 0), ((16, 1), 0), ((8, 1), 1)]


def test_the_group_checks_out_when_tiny(monkeypatch):
    monkeypatch.setattr(timing, "gpu_time", lambda call, repeats: 1.0)
    monkeypatch.setattr(runner.gc, "collect", lambda: 0)
    rows = list(drawn.measure(runner.Bench("drawn", "all", device=DEVICE, tiny=True)))
    assert [row for row in rows if isinstance(row, runner.FailedRow)] == []
    assert len(rows) == 100 and sum(row.served for row in rows) >= 90


def test_the_command_prints_each_chosen_case_and_lists_the_losses(monkeypatch):
    first, second = (case.name for case in drawn.cases(5, tiny=True)[:2])
    times = iter([10.0, 5.0, *[10.0, 20.0] * 10])  # stock's, then ours
    monkeypatch.setattr(timing, "gpu_time", lambda call, repeats: next(times))
    monkeypatch.setattr(command, "Bench", partial(runner.Bench, device=DEVICE, tiny=True))
    console = Console(record=True)
    command._run_group(console, "drawn", "all", [], seed=5, only=[first, second])
    win, loss = f"2.00x {first} (10.0 / 5.0 µs)", f"0.50x {second} (10.0 / 20.0 µs)"
    assert console.export_text().splitlines() == [win, loss, "", "2 of 2 served, geomean 1.00x, 1 under 0.97x", loss]


def test_nearly_every_case_has_its_kernels_compiled_ahead(monkeypatch):
    asked = {}

    def record(variants, target, jobs):
        asked.update(variants)
        raise RuntimeError("compiling them would take minutes")

    monkeypatch.setattr(build, "compile_all", record)
    drawn.compile_ahead(drawn.cases(0), SM90, "fast")
    assert len(asked) > 70
