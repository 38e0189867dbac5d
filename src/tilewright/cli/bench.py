"""`tilewright bench`."""

from __future__ import annotations

import traceback
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console

from tilewright.bench import (
    attention,
    endurance,
    expert_peers,
    experts,
    layers,
    models,
    output,
    overheads,
    products,
    runner,
)
from tilewright.bench.model_trials import Bench
from tilewright.bench.runner import Failure, Row
from tilewright.bench.workloads import Data
from tilewright.cli.info import versions
from tilewright.core.policy import Mode

_PEER_MODULES = {
    peer: module for known in (runner.PEERS, expert_peers.PEERS, models.PEERS) for peer, (module, _) in known.items()
}
_FAMILIES: dict[str, Collection[str]] = {experts.ALL_GROUPS: experts.GROUPS, models.ALL_GROUPS: models.GROUPS}


def run_benchmarks(
    groups: Sequence[str], mode: Mode, peers: Sequence[str], json: Path | None, chart: Path | None
) -> None:
    known = [*runner.GROUPS, *products.GROUPS, overheads.GROUP]
    groups = groups or [group for group in known if group not in ("widths", "products")]
    groups = [part for group in groups for part in _FAMILIES.get(group, [group])]
    known += [name for family, parts in _FAMILIES.items() for name in (family, *parts)]
    _check_request(groups, [*known, attention.GROUP, layers.GROUP, endurance.GROUP], peers, json, chart)

    console, card = Console(), torch.cuda.get_device_name()
    bandwidth, flops = runner.ceilings()
    console.print(f"{card}: copy {bandwidth / 1e12:.2f} TB/s, bf16 GEMM {flops / 1e12:.0f} TFLOP/s", highlight=False)
    ceilings = {"bytes_per_second": bandwidth, "flops_per_second": flops}
    rows: list[Row] = []
    failures: list[Failure] = []
    for group in groups:
        measured, failed = _run_group(console, group, mode, peers)
        rows, failures = rows + measured, failures + failed
        if json:  # after each group, so that a run that is cut short keeps its figures
            output.write_json(json, {"card": card, "mode": mode, "versions": versions(), "ceilings": ceilings}, rows)
    if chart:
        draw = output.write_sweep if list(groups) == ["widths"] else output.write_chart
        draw(chart, card, [row for row in rows if row.group != overheads.GROUP])
    if failures:
        raise RuntimeError(f"these failed: {'; '.join(f'{failure.group}, {failure.name}' for failure in failures)}")


def _run_group(console: Console, group: str, mode: Mode, peers: Sequence[str]) -> tuple[list[Row], list[Failure]]:
    results: list[Row | Failure] = []
    try:
        with console.status(f"timing {group}"):
            for result in _measure(group, mode, peers):
                results.append(result)
    except Exception:
        results.append(Failure(group, "its remaining rows", traceback.format_exc()))
    rows = [result for result in results if isinstance(result, Row)]
    failures = [result for result in results if isinstance(result, Failure)]
    if rows:
        console.print(
            output.table(group, rows, with_geomean=group not in (overheads.GROUP, endurance.GROUP, *models.GROUPS))
        )
    if any(row.figures for row in rows):
        console.print(output.figures_table(rows))
    for failure in failures:
        console.print(f"{failure.name} failed:\n{failure.error}", markup=False, highlight=False, soft_wrap=True)
    return rows, failures


def _measure(group: str, mode: Mode, peers: Sequence[str]) -> Iterable[Row | Failure]:
    if group == overheads.GROUP:
        return overheads.measure(mode)
    if group == endurance.GROUP:
        return endurance.measure(mode)
    if group in products.GROUPS:
        return products.GROUPS[group](group)
    if group in experts.GROUPS:
        return experts.measure(group, peers)
    if group == attention.GROUP:
        return attention.measure(Data("cuda"))
    if group == layers.GROUP:
        return layers.measure(Data("cuda"))
    if group in models.GROUPS:
        return models.measure(Bench(group, mode, peers))
    measure = partial(runner.measure, group, mode=mode, peers=[peer for peer in peers if peer in runner.PEERS])
    return (runner.attempt(group, workload.name, partial(measure, workload)) for workload in runner.GROUPS[group][0])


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
    needs |= {f"the {group} group": "transformers" for group in groups if group in models.GROUPS}
    for option, module in needs.items():
        if find_spec(module) is None:
            raise ValueError(f"{option} needs {module}, which is not installed")
    if not torch.cuda.is_available():
        raise RuntimeError("bench needs a GPU, and PyTorch sees none; `tilewright demo` runs without one")


def _require_known(kind: str, names: Sequence[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            raise ValueError(f"there is no {kind} {name!r}; choose from {', '.join(known)}")
