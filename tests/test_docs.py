import re
import runpy
from pathlib import Path

import pytest

import tilewright as tw

EXAMPLES = re.findall(r"```python\n(.*?)```", (Path(__file__).parent.parent / "docs/usage.md").read_text(), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=["report", "formula"])
def test_the_manuals_examples_run(example, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(example)
    runpy.run_path(str(script))
    assert tw.report().ran
