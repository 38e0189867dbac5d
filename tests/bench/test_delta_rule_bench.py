import pytest
from support import DEVICE, ON_GPU
from support.layers import own_calls

from tilewright.bench import runner
from tilewright.bench.operators import delta_rule
from tilewright.tuning import timing


def test_every_part_agrees_with_transformers_when_small(monkeypatch, slow):
    pytest.importorskip("transformers.models.qwen3_5")
    if not ON_GPU:
        monkeypatch.setattr(timing, "gpu_time", lambda call, repeats, spin_cycles: 1.0)
        monkeypatch.setattr(runner, "floor_us", lambda moved_bytes: 1.0)
    calls = own_calls()
    rows = list(delta_rule.measure(runner.Bench("delta-rule", device=DEVICE, tiny=True)))
    assert [row for row in rows if not isinstance(row, runner.Row)] == []
    assert own_calls() - calls >= len(rows) == 10
