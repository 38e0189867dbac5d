"""Rewrites the scoreboard's table in a page, and draws its chart, from a file of results. It needs no GPU."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from tilewright.bench.results import Results
from tilewright.bench.scoreboard import output
from tilewright.bench.scoreboard.entries import ENTRIES
from tilewright.bench.scoreboard.names import GROUP


def rewrite(file: Path, page: Path, chart: Path) -> None:
    results = Results.read(file)
    if not any(results.find(GROUP, name) for name in ENTRIES):
        raise ValueError(f"{file} has no job of the scoreboard")
    text = output.with_table(page.read_text(encoding="utf-8"), results)
    output.write_chart(chart, results)
    page.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="from `tilewright bench scoreboard --json`")
    parser.add_argument("page", type=Path, help=f"with lines {output.START} and {output.END}")
    parser.add_argument("chart", type=Path, help="a .png, .svg or .pdf file")
    options = parser.parse_args()
    try:
        rewrite(options.results, options.page, options.chart)
    except (ValueError, OSError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    main()
