import pytest
import torch
from rich.console import Console
from support import DEVICE, ON_GPU

import tilewright as tw
from tilewright.bench import output, runner
from tilewright.bench.operators import experts
from tilewright.tuning import timing

SMALL = experts.LayerSizes("small", 64, 32, 4, 2, tokens=9)


@pytest.fixture
def untimed(monkeypatch):
    monkeypatch.setattr(timing, "gpu_time", lambda call, repeats=1, spin_cycles=0: 1.0)
    monkeypatch.setattr(timing, "host_time", lambda call: 2.0)
    monkeypatch.setattr(runner, "ceilings", lambda: (1e12, 1e14))
    if not ON_GPU:
        monkeypatch.setattr(runner, "peak_bytes", lambda call: 2**20)
        monkeypatch.setattr(experts, "_held_bytes", lambda function, inputs: 2**20)


def measure_small(monkeypatch, group, peers=()):
    layers, rows_of = experts.SUITES[group]
    monkeypatch.setitem(experts.SUITES, group, ([SMALL._replace(skewed=layers[0].skewed)], rows_of))
    return list(experts.measure(runner.Bench(group, peers=peers, device=DEVICE)))


@pytest.mark.parametrize("group", experts.SUITES)
def test_each_group_checks_out_when_small(group, untimed, monkeypatch):
    rows = measure_small(monkeypatch, group)
    assert tw.report().ran
    console = Console(record=True, width=120)
    console.print(output.figures_table(rows))
    printed = console.export_text()
    assert rows and all(row.figures for row in rows)
    for name, (stock, ours) in (figure for row in rows for figure in row.figures.items()):
        assert name in printed
        assert not name.startswith("error") or 0 < ours <= 2 * stock < 0.05


def test_a_peer_is_timed_only_if_it_is_right(untimed, monkeypatch):
    def peer(function):
        return lambda inputs: lambda: function(*inputs)

    peers = {"right": peer(experts.stock), "wrong": peer(lambda x, *rest: x), "broken": peer(lambda: None)}
    monkeypatch.setattr(experts, "PEERS", peers)
    (row,) = measure_small(monkeypatch, "experts-forward", [*peers, "compile"])
    assert row.peers_us == {"right": 1.0, "wrong": None, "broken": None}


def test_skewed_routing_crowds_one_expert_and_starves_others():
    layer = experts.QWEN3._replace(hidden=8, intermediate=8, tokens=512, skewed=True)
    counts = torch.bincount(layer.inputs(DEVICE).ids.flatten(), minlength=layer.experts)
    assert counts[0] == layer.tokens and (counts == 0).sum() > layer.experts // 2
