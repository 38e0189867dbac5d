import subprocess
import sys

from support import DEVICE, DryDevice, current_device, standing_in

import tilewright as tw
from tilewright.bench import runner
from tilewright.bench.operators import overheads


def test_a_short_run_reaches_each_template_and_keeps_no_device_memory(monkeypatch):
    monkeypatch.setattr(overheads, "_WIDTHS", range(16, 416, 16))
    with standing_in(DryDevice(current_device().target)):
        row = overheads.long_run(runner.Bench("endurance", "all", device=DEVICE), rows=1)
    assert row.name == "1,000 calls over 100 shapes"
    # The run makes 250 calls of each, and the turns with stock make 50 more in all.
    assert tw.report().ran == {"add.Tensor": 270, "sum.dim_IntList": 255, "_softmax": 265, "mm": 260}
    before, after = row.figures["GPU bytes allocated: before, and after"]
    assert before == after


def test_the_import_cannot_initialise_cuda():
    """It does not so much as import torch or Triton, or open the driver."""
    script = "import sys, tilewright; print({'torch', 'triton', 'ctypes'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
