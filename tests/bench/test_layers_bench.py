import torch
from support import DEVICE, ON_GPU
from support.layers import own_calls

from tilewright.bench import runner
from tilewright.bench.operators import layers
from tilewright.tuning import timing


def test_every_layer_checks_out_when_small(monkeypatch, slow):
    if not ON_GPU:
        monkeypatch.setattr(timing, "gpu_time", lambda call, repeats, spin_cycles: 1.0)
        monkeypatch.setattr(runner, "peak_bytes", lambda call: 2**20)
    monkeypatch.setattr(torch, "compile", lambda function, dynamic: function)
    monkeypatch.setattr(layers, "_TOKENS", (1, 2))
    calls = own_calls()
    rows = list(layers.measure(runner.Bench("layers", device=DEVICE, tiny=True)))
    assert len(rows) == 20 and all(row.speedup > 0 and row.ours_peak_bytes for row in rows)
    assert [row.notes for row in rows if row.notes] == []
    assert all(set(row.peers_us) == {"compile", *["F.rms_norm"] * ("rms_norm" in row.name)} for row in rows)
    assert own_calls() - calls >= len(rows)
