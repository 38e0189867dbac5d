"""A MkDocs hook that appends each command's help, as Typer writes it in Markdown, to docs/reference/commands.md."""

from __future__ import annotations

import subprocess
import sys
from typing import Any

_WRITE_HELP = [sys.executable, "-m", "typer", "tilewright.cli.main", "utils", "docs", "--name", "tilewright"]


def on_page_markdown(markdown: str, page: Any, **_: Any) -> str:
    if page.file.src_uri != "reference/commands.md":
        return markdown
    text = subprocess.run(_WRITE_HELP, stdout=subprocess.PIPE, text=True, check=True).stdout
    return markdown + text[text.index("\n## ") :]  # the page has its own title
