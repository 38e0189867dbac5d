"""The README and the pages of docs/, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {path.name: path.read_text() for path in [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]}


def fragments(page, fence):
    return re.findall(rf"```{fence}\n(.*?)```", PAGES[page], re.DOTALL)


def fragment(page, fence):
    (found,) = fragments(page, fence)
    return found
