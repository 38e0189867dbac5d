import pytest
from support import DEVICE, ON_GPU
from support.layers import own_calls
from support.sorting import sorting_as_on_a_gpu

from tilewright.bench import runner
from tilewright.bench.operators import sampler
from tilewright.tuning import timing


def test_every_setting_agrees_with_transformers_when_small(monkeypatch, slow):
    pytest.importorskip("transformers")
    if not ON_GPU:
        monkeypatch.setattr(timing, "gpu_time", lambda call, repeats, spin_cycles: 1.0)
        monkeypatch.setattr(runner, "floor_us", lambda moved_bytes: 1.0)
    calls = own_calls()
    with sorting_as_on_a_gpu():
        rows = list(sampler.measure(runner.Bench("sampler", device=DEVICE, tiny=True)))
    assert [row for row in rows if not isinstance(row, runner.Row)] == []
    assert own_calls() - calls >= len(rows) == 18
