"""The benchmark of packed models, at sizes that the interpreter can run."""

import itertools

import pytest
import torch
from support import DEVICE

from tilewright.bench import runner
from tilewright.bench.models import quantised
from tilewright.tuning import timing

pytest.importorskip("transformers")


@pytest.fixture(autouse=True)
def untimed(monkeypatch):
    falling = itertools.count(1e6, -1.0)  # a step's time is the difference of two calls
    monkeypatch.setattr(timing, "wall_time", lambda calls: [calls[0](), next(falling)][1])


def rows(*only):
    with torch.compiler.set_stance("force_eager"):  # bitsandbytes' kernels for the CPU use torch.compile
        return list(quantised.measure(runner.Bench("quantised", device=DEVICE, tiny=True, only=only)))


def assert_measured(found, count):
    assert [row.error for row in found if isinstance(row, runner.FailedRow)] == []
    assert len(found) == count and all(row.stock_us > 0 and row.ours_us > 0 for row in found)


def test_every_format_generates_when_tiny(slow):
    assert_measured(found := rows("batch"), 8)
    assert all(packed < 0.6 * plain for row in found for plain, packed in row.figures.values())


def test_both_qlora_steps_check_out_when_tiny(slow):
    pytest.importorskip("bitsandbytes")
    assert_measured(rows("QLoRA"), 2)


def test_wrong_packed_weights_are_never_timed(monkeypatch, slow):
    real = quantised.PackedLinear
    monkeypatch.setattr(quantised, "PackedLinear", lambda w, *rest: real(w._replace(values=~w.values), *rest))
    (row,) = rows("int4, batch 1")
    assert "WrongResult" in row.error
