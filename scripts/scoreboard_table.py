"""Rewrites the scoreboard's table in a page, and draws its chart, from a file of results. It needs no GPU."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from tilewright.bench import scoreboard, scoreboard_output
from tilewright.bench.results import Results


def rewrite(file: Path, page: Path, chart: Path) -> None:
    results = Results.read(file)
    if not any(results.find(scoreboard.GROUP, name) for name in scoreboard.ENTRIES):
        raise ValueError(f"{file} has no job of the scoreboard")
    text = scoreboard_output.with_table(page.read_text(encoding="utf-8"), results)
    scoreboard_output.write_chart(chart, results)
    page.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from `tilewright bench scoreboard --json`")
    parser.add_argument("page", type=Path, help=f"with lines {scoreboard_output.START} and {scoreboard_output.END}")
    parser.add_argument("chart", type=Path, help="a .png, .svg or .pdf file")
    options = parser.parse_args()
    try:
        rewrite(options.results, options.page, options.chart)
    except (ValueError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
