"""The scoreboard as a Markdown table and as a chart. Neither needs a GPU."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tilewright.bench.results import Results
from tilewright.bench.rivals import SLOWER
from tilewright.bench.runner import Row
from tilewright.bench.scoreboard.entries import ENTRIES
from tilewright.bench.scoreboard.names import GROUP, UNSLOTH_PLACES

START, END = "<!-- scoreboard -->", "<!-- end of scoreboard -->"
_TIMES = "\N{MULTIPLICATION SIGN}"
_WIN, _LOSS, _FAINT = "#2a6fb0", "#c8442c", "#666666"


def markdown(results: Results) -> str:
    """Every job is in it. One that has no figures is listed below the table, and so is a rival that has none."""
    versions = ", ".join(f"{name} {number}" for name, number in results.setting.get("versions", {}).items())
    lines = [
        f"On one {results.setting['card']}{f', with {versions}' if versions else ''}. Times are in milliseconds.",
        "",
        "| Job | Time for a | Ours | Best rival | Its time | Speedup | Other rivals |",
        "|---|---|--:|---|--:|--:|---|",
    ]
    for row in _rows(results):
        (best, best_us), *others = row.ranked_rivals
        speedup = f"{best_us / row.ours_us:.2f}{_TIMES}" + (", a loss" if best_us < row.ours_us else "")
        rest = "; ".join([*(f"{rival} {_ms(us)}" for rival, us in others), *(f"{x} not timed" for x in _untimed(row))])
        cells = row.name, ENTRIES[row.name].unit, _ms(row.ours_us), best, _ms(best_us), f"**{speedup}**", rest
        lines.append(f"| {' | '.join(cells)} |")
    notes = [f"- {note.rstrip('.')}." for note in _notes(results)]
    return "\n".join([*lines, *([""] if notes else []), *notes]) + "\n"


def with_table(page: str, results: Results) -> str:
    before, start, rest = page.partition(START)
    _, end, after = rest.partition(END)
    if not (start and end):
        raise ValueError(f"the page needs a line {START}, and a later line {END}")
    return f"{before}{START}\n\n{markdown(results)}\n{END}{after}"


def write_chart(path: Path, results: Results) -> None:
    """Bars start at 1 on a log scale, so a loss points left, and is as long as the same gain."""
    from matplotlib.figure import Figure

    rows = _rows(results)
    speedups = [row.ranked_rivals[0][1] / row.ours_us for row in rows]
    figure = Figure(figsize=(8.5, 1.2 + 0.5 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for place, (row, speedup) in enumerate(zip(rows, speedups)):
        color, (rival, us) = _WIN if speedup >= 1 else _LOSS, row.ranked_rivals[0]
        axes.barh(place, speedup - 1, left=1, height=0.6, color=color)
        end = (max(speedup, 1), place)
        label = f"{speedup:.2f}{_TIMES}{'*' if _untimed(row) else ''}"
        axes.annotate(label, end, (5, 0), textcoords="offset points", va="center", color=color, weight=700)
        times = f"{_ms(row.ours_us)} ms a {ENTRIES[row.name].unit}; {rival}: {_ms(us)}"
        for text, rise, size, shade in ((row.name, 6, 10, "black"), (times, -7, 8, _FAINT)):
            style: dict[str, Any] = {"ha": "right", "va": "center", "size": size, "color": shade}
            axes.annotate(text, (0, place), (-6, rise), ("axes fraction", "data"), "offset points", **style)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.set_xlim(min([1, *speedups]) / 1.1, max([2, *speedups]) * 1.5)
    axes.xaxis.set_major_formatter("{x:g}" + _TIMES)
    axes.set(yticks=[], ylim=(max(len(rows), 1) - 0.5, -0.5), xlabel="speedup over the best rival")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(f"Tilewright against the quickest rival timed, on one {results.setting['card']}")
    if any(map(_untimed, rows)):
        figure.supxlabel("* One or more rivals were not timed.", x=0.99, ha="right", size=8, color=_FAINT)
    figure.savefig(path, dpi=130)


def _rows(results: Results) -> list[Row]:
    return [row for name in ENTRIES if (row := results.find(GROUP, name))]


def _remarks(row: Row) -> dict[str, str]:
    """The row's notes, and one for each way of Unsloth's that its script has not added."""
    apart = [places[row.name] for places in UNSLOTH_PLACES.values() if row.name in places]
    return {rival: "not run" for rival in apart if rival not in row.peers_us} | row.notes


def _untimed(row: Row) -> list[str]:
    """The rivals that might have been the best."""
    return [x for x, note in _remarks(row).items() if not (row.peers_us.get(x) or note.startswith(SLOWER))]


def _notes(results: Results) -> Iterator[str]:
    failures = {failure.name: failure for failure in results.failures if failure.group == GROUP}
    jobs_by_note: dict[tuple[str, str], list[str]] = {}
    for name in ENTRIES:
        if name in failures:
            yield f"{name}: the last run failed with `{failures[name].error.strip().splitlines()[-1]:.200}`"
        if row := results.find(GROUP, name):
            for remark in _remarks(row).items():
                jobs_by_note.setdefault(remark, []).append(name)
        elif name not in failures:
            yield f"{name}: not run"
    for (rival, note), names in jobs_by_note.items():
        yield f"{rival} ({'; '.join(names)}): {note}"


def _ms(us: float) -> str:
    return f"{us / 1e3:,.0f}" if us >= 99_950 else f"{us / 1e3:#.3g}"
