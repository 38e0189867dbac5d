"""The Markdown pages, by their path in the repository, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for path in sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
}


def fragments(page, fence):
    return re.findall(rf"```{fence}\n(.*?)```", PAGES[page], re.DOTALL)


def fragment(page, fence):
    (found,) = fragments(page, fence)
    return found
