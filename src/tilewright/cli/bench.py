"""`tilewright bench`."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console

from tilewright.bench import expert_peers, experts, layers, output, overheads, products, runner
from tilewright.bench.workloads import Data
from tilewright.cli.info import versions
from tilewright.core.policy import Mode

_PEER_MODULES = {peer: module for peer, (module, _) in (*runner.PEERS.items(), *expert_peers.PEERS.items())}


def run_benchmarks(
    groups: Sequence[str], mode: Mode, peers: Sequence[str], json: Path | None, chart: Path | None
) -> None:
    known = [*runner.GROUPS, *products.GROUPS, overheads.GROUP]
    groups = groups or [group for group in known if group not in ("widths", "products", "models")]
    groups = [part for group in groups for part in (experts.GROUPS if group == experts.ALL_GROUPS else [group])]
    _check_request(groups, [*known, experts.ALL_GROUPS, *experts.GROUPS, layers.GROUP], peers, json, chart)

    console, card = Console(), torch.cuda.get_device_name()
    bandwidth, flops = runner.ceilings()
    console.print(f"{card}: copy {bandwidth / 1e12:.2f} TB/s, bf16 GEMM {flops / 1e12:.0f} TFLOP/s", highlight=False)
    rows = []
    for group in groups:
        with console.status(f"timing {group}"):
            if group == overheads.GROUP:
                measured = list(overheads.measure(mode))
            elif group in products.GROUPS:
                measured = list(products.GROUPS[group](group))
            elif group in experts.GROUPS:
                measured = list(experts.measure(group, peers))
            elif group == layers.GROUP:
                measured = list(layers.measure(Data("cuda")))
            else:
                rivals = [peer for peer in peers if peer in runner.PEERS]
                measured = [runner.measure(group, workload, mode, rivals) for workload in runner.GROUPS[group][0]]
        console.print(output.table(group, measured, with_geomean=group != overheads.GROUP))
        if any(row.figures for row in measured):
            console.print(output.figures_table(measured))
        rows += measured

    if json:
        ceilings = {"bytes_per_second": bandwidth, "flops_per_second": flops}
        output.write_json(json, {"card": card, "mode": mode, "versions": versions(), "ceilings": ceilings}, rows)
    if chart:
        draw = output.write_sweep if list(groups) == ["widths"] else output.write_chart
        draw(chart, card, [row for row in rows if row.group != overheads.GROUP])


def _check_request(
    groups: Sequence[str], known: Sequence[str], peers: Sequence[str], json: Path | None, chart: Path | None
) -> None:
    """Before any time is spent."""
    _require_known("group", groups, known)
    _require_known("peer", peers, _PEER_MODULES)
    for path in (json, chart):
        if path and not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if chart and chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--chart takes a .png, .svg or .pdf file, not {chart.name}")
    needs = {f"--peer {peer}": _PEER_MODULES[peer] for peer in peers}
    needs |= {"--chart": "matplotlib"} if chart else {}
    needs |= {"the models group": "transformers"} if "models" in groups else {}
    for option, module in needs.items():
        if find_spec(module) is None:
            raise ValueError(f"{option} needs {module}, which is not installed")
    if not torch.cuda.is_available():
        raise RuntimeError("bench needs a GPU, and PyTorch sees none; `tilewright demo` runs without one")


def _require_known(kind: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"there is no {kind} {name!r}; choose from {', '.join(known)}")
