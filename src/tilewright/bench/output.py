"""Benchmark rows as a table, as JSON and as a chart."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from statistics import geometric_mean

from rich import box
from rich.table import Table

from tilewright import files
from tilewright.bench.runner import FailedRow, Row

JSON_VERSION = 1


def table(title: str, rows: Sequence[Row], *, with_geomean: bool = True) -> Table:
    peers = list(dict.fromkeys(peer for row in rows for peer in row.peers_us))
    result = Table("workload", title=title, title_justify="left", box=box.SIMPLE_HEAD)
    of_peers = [*(f"{peer} µs" for peer in peers), "over the best"] if peers else []
    for heading in ("stock µs", "ours µs", "speedup", "of ceiling", *of_peers):
        result.add_column(heading, justify="right")
    for row in rows:
        result.add_row(
            row.name,
            f"{row.stock_us:,.1f}",
            f"{row.ours_us:,.1f}",
            f"{row.speedup:.2f}x" if row.served else "not served",
            "" if row.ceiling_share is None else f"{row.ceiling_share:.0%}",
            *(_peer_time(row, peer) for peer in peers),
            *([f"{row.ranked_rivals[0][1] / row.ours_us:.2f}x"] if peers and row.served else []),
        )
    speedups = [row.speedup for row in rows if row.served]
    if with_geomean and len(speedups) > 1:
        result.add_row(f"geomean of {len(speedups)} served", "", "", f"{geometric_mean(speedups):.2f}x", style="bold")
    return result


def line(row: Row) -> str:
    speedup = f"{row.speedup:.2f}x" if row.served else "not served"
    best, best_us = row.ranked_rivals[0]
    over_best = f"; {best_us / row.ours_us:.2f}x over {best}" if row.served and best != "stock" else ""
    return f"{speedup} {row.name} ({row.stock_us:,.1f} / {row.ours_us:,.1f} µs){over_best}"


def _peer_time(row: Row, peer: str) -> str:
    if peer not in row.peers_us:
        return ""
    return "failed" if row.peers_us[peer] is None else f"{row.peers_us[peer]:,.1f}"


def figures_table(rows: Sequence[Row]) -> Table:
    result = Table("workload", "figure", box=box.SIMPLE_HEAD)
    for heading in ("baseline", "ours", "ours / baseline"):
        result.add_column(heading, justify="right")
    for row in rows:
        for name, (baseline, ours) in row.figures.items():
            shown = [f"{figure:,.1f}" if figure >= 100 else f"{figure:.4g}" for figure in (baseline, ours)]
            result.add_row(row.name, name, *shown, f"{ours / baseline:.2f}" if baseline else "")
    return result


def write_json(path: Path, setting: dict[str, object], rows: Sequence[Row], failures: Sequence[FailedRow] = ()) -> None:
    document = {"version": JSON_VERSION, **setting, "rows": [asdict(row) | {"speedup": row.speedup} for row in rows]}
    document["failures"] = [asdict(failure) for failure in failures]
    files.write_atomically(path, json.dumps(document, indent=1) + "\n")


def write_chart(path: Path, title: str, rows: Sequence[Row]) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.served]
    figure = Figure(figsize=(7.5, 1.2 + 0.3 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for group in dict.fromkeys(row.group for row in rows):
        places, speedups = zip(*((i, row.speedup) for i, row in enumerate(rows) if row.group == group), strict=True)
        axes.bar_label(axes.barh(places, speedups, label=group), fmt="%.2f", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(rows)), [row.name for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.1, y=0.02)
    axes.set(xlabel="times faster than stock PyTorch", title=title)
    axes.spines[["top", "right"]].set_visible(False)
    if rows:
        axes.legend(loc="lower right", frameon=False)
    figure.savefig(path, dpi=130)


def write_sweep(path: Path, title: str, rows: Sequence[Row]) -> None:
    """A line for each series of rows named "operator, dtype: width"."""
    from matplotlib.figure import Figure

    series: dict[str, dict[int, float]] = {}
    for row in rows:
        name, width = row.name.split(": ")
        series.setdefault(name, {})[int(width)] = row.speedup
    figure = Figure(figsize=(8.5, 4.5), layout="constrained")
    axes = figure.subplots()
    for number, (name, points) in enumerate(series.items()):
        axes.plot(
            list(points), list(points.values()), ".--" if number % 2 else ".-", color=f"C{number // 2}", label=name
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.set(xlabel="row width", ylabel="times faster than stock PyTorch", title=title)
    figure.legend(loc="outside right center", frameon=False)
    figure.savefig(path, dpi=130)
