"""Rewrites the lists at the end of docs/reference/operators.md from the registry. With --check, only compares."""

from __future__ import annotations

import sys
from pathlib import Path

import tilewright.aten  # noqa: F401 (fills the registry)
from tilewright.core import REGISTRY

PAGE = Path(__file__).parent.parent / "docs" / "reference" / "operators.md"
MARKER = "<!-- scripts/op_table.py writes the rest of this page. -->\n"
FORMS = ("functional", "in-place", "`out=`")


def lists() -> str:
    forms: dict[str, set[str]] = {}
    for op in REGISTRY.values():
        arguments = op.overload._schema.arguments
        form = 2 if any(argument.is_out for argument in arguments) else int(arguments[0].is_write)
        forms.setdefault(op.family, set()).add(FORMS[form])
    rows: dict[str, list[str]] = {}
    for family in sorted(forms):
        rows.setdefault(", ".join(sorted(forms[family], key=FORMS.index)), []).append(f"`{family}`")
    labels = sorted(rows, key=len, reverse=True)
    return "".join(f"\n### {label.capitalize()}\n\n{' '.join(rows[label])}\n" for label in labels)


if __name__ == "__main__":
    current = PAGE.read_text()
    wanted = current[: current.index(MARKER)] + MARKER + lists()
    if "--check" not in sys.argv:
        PAGE.write_text(wanted)
    elif current != wanted:
        sys.exit(f"{PAGE} does not match the registry; run python scripts/op_table.py")
