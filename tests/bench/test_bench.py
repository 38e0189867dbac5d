import json
from functools import partial
from pkgutil import resolve_name

import pytest
import torch
from rich.console import Console
from support import DEVICE

from tilewright.bench import catalogue, output, runner
from tilewright.bench.operators import workloads

SMALL = runner.Data(DEVICE, shrink=128)  # over more rows, stock's CPU kernels lose bf16 weight gradients
WORKLOADS = [w for group, members in workloads.WORKLOADS.items() if group != "widths" for w in members]
ROWS = [
    runner.Row("pointwise", "add", 100.0, 50.0, ceiling_share=0.9, peers_us={"compile": 60.0}),
    runner.Row("pointwise", "mul", 80.0, 10.0, ceiling_share=0.5, peers_us={"compile": None}),
    runner.Row("pointwise", "sum", 10.0, 10.0, served=False, peers_us={"compile": 9.0}),
]


@pytest.mark.parametrize("workload", WORKLOADS, ids=lambda workload: workload.name)
def test_each_workload_checks_out_when_small(workload):
    _, served = runner.check(workload.name, partial(workload.function, *workload.inputs(SMALL)), "all", DEVICE)
    assert served


@pytest.mark.parametrize("wrong", [0.0, torch.nan])
def test_a_wrong_result_is_never_timed(wrong):
    results = iter([torch.ones(4), torch.tensor([1, 1, wrong, 1])])
    with pytest.raises(runner.WrongResult, match="add differs"):
        runner.check("add", lambda: next(results), "all", DEVICE)


def test_the_table_leaves_unserved_rows_out_of_the_geomean():
    console = Console(record=True, width=120)
    console.print(output.table("pointwise", ROWS))
    assert [line.split() for line in console.export_text().splitlines()[4:8]] == [
        ["add", "100.0", "50.0", "2.00x", "90%", "60.0", "1.20x"],
        ["mul", "80.0", "10.0", "8.00x", "50%", "failed", "8.00x"],
        ["sum", "10.0", "10.0", "not", "served", "9.0"],
        ["geomean", "of", "2", "served", "4.00x"],
    ]


def test_every_group_names_a_function():
    for group in catalogue.GROUPS.values():
        assert callable(resolve_name(f"tilewright.bench.{group.function}"))


def test_json_and_chart(tmp_path):
    output.write_json(tmp_path / "out.json", {"card": "X"}, ROWS)
    document = json.loads((tmp_path / "out.json").read_text())
    assert (document["version"], document["card"], document["rows"][1]["speedup"]) == (1, "X", 8)
    pytest.importorskip("matplotlib")
    output.write_chart(tmp_path / "out.png", "X", ROWS)
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    output.write_sweep(tmp_path / "sweep.svg", "X", [runner.Row("widths", w.name, 2.0, 1.0) for w in workloads.WIDTHS])
    assert "rms_norm, fp32" in (tmp_path / "sweep.svg").read_text()
