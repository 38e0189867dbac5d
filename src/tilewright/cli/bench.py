"""`tilewright bench`."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Sequence
from functools import partial
from importlib.metadata import distributions
from importlib.util import find_spec
from pathlib import Path

import torch
from rich.console import Console

from tilewright.bench import output, runner
from tilewright.bench.catalogue import DEFAULT, FAMILIES, GROUPS, PEERS
from tilewright.bench.operators import drawn
from tilewright.bench.results import Results
from tilewright.bench.runner import Bench, FailedRow, Row
from tilewright.bench.scoreboard import output as scoreboard_output
from tilewright.cli.info import versions
from tilewright.core.policy import Mode

_PACKAGES = ("transformers", "peft", "liger-kernel", "flash-attn")  # a cumulative file also states their versions


def run_benchmarks(
    groups: Sequence[str],
    mode: Mode,
    peers: Sequence[str],
    json: Path | None,
    chart: Path | None,
    seed: int = 0,
    only: Sequence[str] = (),
) -> None:
    groups = [part for group in groups or DEFAULT for part in FAMILIES.get(group, [group])]
    _check_request(groups, peers, json, chart, only)

    console, card = Console(), torch.cuda.get_device_name()
    adds = any(GROUPS[group].cumulative for group in groups)
    setting = {"card": card, "mode": mode, "seed": seed, "versions": versions() | (_package_versions() if adds else {})}
    results = Results.resume(json, setting) if json and adds else Results(setting)
    bandwidth, flops = runner.ceilings()
    console.print(f"{card}: copy {bandwidth / 1e12:.2f} TB/s, bf16 GEMM {flops / 1e12:.0f} TFLOP/s", highlight=False)
    results.setting["ceilings"] = {"bytes_per_second": bandwidth, "flops_per_second": flops}

    def store(result: Row | FailedRow) -> None:
        results.add(result)
        if json:  # after each figure, so that a run that is cut short keeps them
            results.write(json)

    rows: list[Row] = []
    failures: list[FailedRow] = []
    for group in groups:
        measured, failed = _run_group(console, group, mode, peers, seed, only, store)
        rows, failures = rows + measured, failures + failed
    if only and not (rows or failures):
        raise ValueError(f"no row's name contains {' or '.join(map(repr, only))}")
    if "scoreboard" in groups:
        console.print(scoreboard_output.markdown(results), markup=False, highlight=False, soft_wrap=True)
    if chart and "scoreboard" in groups:
        scoreboard_output.write_chart(chart, results)
    elif chart:
        draw = output.write_sweep if list(groups) == ["widths"] else output.write_chart
        draw(chart, card, [row for row in rows if row.group != "overheads"])
    if failures:
        raise RuntimeError(f"these failed: {'; '.join(f'{failure.group}, {failure.name}' for failure in failures)}")


def _package_versions() -> dict[str, str]:
    return {name: found.version for name in _PACKAGES if (found := next(iter(distributions(name=name)), None))}


def _run_group(
    console: Console,
    group: str,
    mode: Mode,
    peers: Sequence[str],
    seed: int = 0,
    only: Sequence[str] = (),
    store: Callable[[Row | FailedRow], None] = lambda result: None,
) -> tuple[list[Row], list[FailedRow]]:
    results: list[Row | FailedRow] = []
    log = partial(console.print, markup=False, highlight=False, soft_wrap=True)
    try:
        with console.status(f"timing {group}"):
            for result in GROUPS[group].measure(Bench(group, mode, peers, seed=seed, only=only, log=log, store=store)):
                results.append(result)
                store(result)
                if GROUPS[group].selectable:
                    log(output.line(result) if isinstance(result, Row) else _last_line(result))
    except Exception:
        results.append(FailedRow(group, "its remaining rows", traceback.format_exc()))
        store(results[-1])
    rows = [result for result in results if isinstance(result, Row)]
    failures = [result for result in results if isinstance(result, FailedRow)]
    if rows and group == "drawn":
        log("\n".join(["", *drawn.summary(rows)]))
    elif rows and not GROUPS[group].cumulative:
        console.print(output.table(group, rows, with_geomean=GROUPS[group].geomean))
    if any(row.figures for row in rows):
        console.print(output.figures_table(rows))
    for failure in failures:
        log(f"{failure.name} failed:\n{failure.error}")
    return rows, failures


def _last_line(failure: FailedRow) -> str:
    return f"failed {failure.name}: {failure.error.strip().splitlines()[-1]}"


def _check_request(
    groups: Sequence[str], peers: Sequence[str], json: Path | None, chart: Path | None, only: Sequence[str]
) -> None:
    """Refuses a bad request before any time is spent."""
    for kind, names, known in (("group", groups, [*GROUPS, *FAMILIES]), ("peer", peers, [*PEERS])):
        if unknown := [name for name in names if name not in known]:
            raise ValueError(f"there is no {kind} {unknown[0]!r}; choose from {', '.join(known)}")
    selectable = [name for name, group in GROUPS.items() if group.selectable]
    if only and not set(groups) <= set(selectable):
        raise ValueError(f"--only chooses among the rows of {', '.join(selectable)}, and of no other group")
    for path in (json, chart):
        if path and not path.parent.is_dir():
            raise ValueError(f"cannot write {path}: there is no folder {path.parent}")
    if chart and chart.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise ValueError(f"--chart takes a .png, .svg or .pdf file, not {chart.name}")
    needs = [(f"--peer {peer}", PEERS[peer]) for peer in peers]
    needs += [("--chart", "matplotlib")] if chart else []
    needs += [(f"the {group} group", package) for group in groups for package in GROUPS[group].needs]
    for option, module in needs:
        if find_spec(module) is None:
            raise ValueError(f"{option} needs {module}, which is not installed")
    if not torch.cuda.is_available():
        raise RuntimeError("bench needs a GPU, and PyTorch sees none; `tilewright demo` runs without one")
