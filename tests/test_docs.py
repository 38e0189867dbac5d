import re
import runpy
from pathlib import Path

import pytest

import tilewright as tw

DOCS = Path(__file__).parent.parent / "docs"
EXAMPLES = {
    f"{page}-{number}": example
    for page in ("usage", "gemm", "experts", "attention", "layers", "models", "compiling", "kernels", "distributed")
    for number, example in enumerate(re.findall(r"```python\n(.*?)```", (DOCS / f"{page}.md").read_text(), re.DOTALL))
}


@pytest.mark.parametrize("example", EXAMPLES.values(), ids=EXAMPLES)
def test_the_manuals_examples_run(example, tmp_path):
    script = tmp_path / "example.py"
    script.write_text(example)
    names = runpy.run_path(str(script))
    assert names["kernel"].binary if "tw.compile(" in example else tw.report().ran
